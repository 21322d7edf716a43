"""PostgreSQL asks for TLS in its own words first, so the remote must be asked in the same."""

from dataclasses import replace

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.downstream import refuse
from egress_proxy.connection.downstream.detect import Opening
from egress_proxy.connection.io.messages import Messages
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.plan import Plan
from egress_proxy.connection.routing.claims import TlsProbe
from egress_proxy.connection.stream import reencrypt
from egress_proxy.connection.upstream.postgresql_login import LoginFailed, log_in
from egress_proxy.model import postgresql
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.routing.route import Route, Wire
from egress_proxy.model.secrets.credentials import Pair

MAX_START_UP = 10_000  # bytes, as PostgreSQL allows

_NO_START_UP = Outcome(Result.TIMEOUT, "no start-up message within --hello-timeout")
_NO_LOGIN = Outcome(Result.TIMEOUT, "PostgreSQL had not let the alias's user in within --connect-timeout")
_DIRECT = (postgresql.ALPN.encode(),)


def is_spoken(opening: Opening, route: Route) -> bool:
    if opening.asked_for_tls or opening.wire is Wire.POSTGRESQL or opening.alpn == _DIRECT:
        return True
    return route.protocol is Protocol.POSTGRESQL and opening.wire is Wire.TLS


async def carry(connection: Connection, plan: Plan) -> Outcome:
    worker, opening, leaf = connection.worker, connection.opening, None
    originates_tls, client_tls = plan.route.target.tls, opening.wire is Wire.TLS
    if originates_tls and client_tls:
        leaf = worker.leaves.held(plan.leaf) or await reencrypt.await_leaf(connection, plan)
    elif originates_tls and not postgresql.is_cancel(opening.data):
        # Over TLS the remote offers channel binding, which a client in the clear takes for an attack.
        raise Refusal(
            Result.BAD_OPENING, "a reencrypt alias serves PostgreSQL only over TLS", "set sslmode=require"
        )
    offer = reencrypt.offer_of(opening) if leaf else []
    if connection.probe and (asked := connection.probe.take(worker.failover.first(connection.drawn(plan)))):
        connection.hold(asked)
    asks = opening.asked_for_tls or originates_tls
    upstream = connection.upstream or await reencrypt.dial(connection, plan, offer, postgresql=asks)
    connection.fiber.clear_deadline()
    if leaf:  # direct TLS insists on its protocol's name, and servers before 17 do not know it
        await reencrypt.accept(
            connection, leaf, postgresql.ALPN if offer == [postgresql.ALPN] else upstream.alpn
        )
        if login := plan.route.login:
            await _stand_in(connection, upstream.socket, login)
    return await connection.relay(plan, upstream, "postgresql", postgresql_tls=client_tls and not leaf)


async def _stand_in(connection: Connection, socket: Socket, login: Pair) -> None:
    """Logs in as the alias's user, whoever the client says that it is, and asks it for no password."""
    client, remote, fiber = Messages(connection.client), Messages(socket), connection.fiber
    fiber.set_deadline(connection.worker.hello_timeout, _NO_START_UP)
    try:
        size = int.from_bytes(await client.read(4))
        if not 8 <= size <= MAX_START_UP:
            raise ValueError
        if postgresql.is_cancel(start_up := size.to_bytes(4) + await client.read(size - 4)):
            await remote.send(start_up)
        else:
            fiber.set_deadline(connection.worker.connect_timeout, _NO_LOGIN)
            notes = await log_in(remote, postgresql.as_user(start_up[4:], login[0]), login)
            await client.send(notes + postgresql.AUTHENTICATION_OK + remote.unread)
            await remote.send(client.unread)
    except LoginFailed as refusal:
        words = postgresql.error("The ramp could not log in with the alias's Secret.", refusal.sqlstate)
        await refuse.say(connection.client, words, may_upload=False)
        raise
    except (OSError, ValueError):
        raise Refusal(Result.BAD_OPENING, "the client sent no start-up message, or left") from None
    fiber.clear_deadline()


async def claimant_has_tls(connection: Connection) -> bool:
    worker = connection.worker
    claim = worker.router.sole_claim(connection.scope, connection.port)
    if not claim or connection.permit.over_limit:
        return True
    claim = replace(claim, target=worker.failover.first((claim.target, *claim.fallbacks)))
    connection.probe = TlsProbe(worker.connector, claim)
    return await connection.probe.answer()
