"""The ramp speaks TLS to the remote, and ends the client's own with a leaf of the cluster's.

The client's handshake must settle on a protocol that the remote speaks too. Where that is known to be HTTP,
the remote is left to each request. Otherwise it is dialled first, and chooses from the client's offer.
"""

from functools import partial

from egress_proxy.certs.leaves import Leaf
from egress_proxy.connection.connection import Connection
from egress_proxy.connection.downstream.detect import Opening
from egress_proxy.connection.io.fibers import in_trio, take_turn
from egress_proxy.connection.io.handshake import handshake
from egress_proxy.connection.io.handshake_errors import client_failure
from egress_proxy.connection.io.tls import TlsSession
from egress_proxy.connection.plan import Plan
from egress_proxy.connection.stream import http
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.connection.upstream.pool import H2, HTTP1
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.routing.route import Wire

MAX_ALPN = 64  # protocols offered on to a remote; real clients name a handful

_HTTP = frozenset([H2, HTTP1, "http/1.0"])
_NO_LEAF = Outcome(Result.NO_CERTIFICATE, "no leaf within --connect-timeout")
_SLOW_CLIENT = Outcome(Result.TIMEOUT, "the client's handshake took longer than --hello-timeout")


async def carry(connection: Connection, plan: Plan) -> Outcome:
    opening, pool = connection.opening, connection.worker.pool
    if opening.wire is not Wire.TLS:
        return await connection.relay(plan, await dial(connection, plan, []), "opaque")
    leaf = connection.worker.leaves.held(plan.leaf) or await await_leaf(connection, plan)
    offer, agreed, unreachable = offer_of(opening), None, None
    is_http = plan.route.carries_http(plan.port, None, opening.alpn) and _HTTP.issuperset(offer)
    if is_http and H2 not in offer:
        agreed = HTTP1 if HTTP1 in offer else None
    elif is_http and HTTP1 not in offer:
        agreed = H2
    elif not (is_http and (agreed := pool.known_protocol(pool.failover.first(plan.targets)))):
        try:
            upstream = await dial(connection, plan, offer)
        except Refusal as refusal:
            if not is_http:
                raise
            agreed, unreachable = HTTP1, refusal.outcome
        else:
            agreed = upstream.alpn
            if not plan.route.carries_http(plan.port, agreed, opening.alpn):
                await accept(connection, leaf, agreed)
                return await connection.relay(plan, upstream, "opaque")
            if is_http:
                pool.learn_protocol(upstream.target, agreed)
    await accept(connection, leaf, agreed)
    return await http.carry(connection, H2 if agreed == H2 else HTTP1, unreachable)


def offer_of(opening: Opening) -> list[str]:
    """grpc-exp is HTTP/2 under another name, and always comes with h2."""
    return [name.decode() for name in opening.alpn[:MAX_ALPN] if name.isascii() and name != b"grpc-exp"]


async def dial(connection: Connection, plan: Plan, offer: list[str], postgresql: bool = False) -> Upstream:
    worker, record = connection.worker, connection.record
    on_connected = (
        None if plan.route.fallbacks else lambda remote: setattr(record, "remote_address", remote.address)
    )
    connect = partial(worker.connector.connect, alpn=offer, postgresql=postgresql, on_connected=on_connected)
    return connection.hold(
        await worker.failover.connect(connection.drawn(plan) if plan.splits else plan.targets, connect)
    )


async def await_leaf(connection: Connection, plan: Plan) -> Leaf:
    connection.fiber.set_deadline(connection.worker.connect_timeout, _NO_LEAF)
    leaf = await in_trio(connection.worker.leaves.get)(plan.leaf)
    await take_turn()
    return leaf


async def accept(connection: Connection, leaf: Leaf, protocol: str | None) -> None:
    """The handshake with the client."""
    opening = connection.opening
    hello, opening.wire = bytes(opening.data), Wire.RAW  # an alert in the clear would no longer be understood
    opening.data.clear()
    connection.fiber.set_deadline(connection.worker.hello_timeout, _SLOW_CLIENT)
    try:
        await handshake(connection.client, TlsSession(leaf.context(protocol)), hello)
    except OSError as error:
        raise Refusal(Result.CLIENT_REJECTED, *client_failure(error)) from None
    connection.fiber.clear_deadline()
