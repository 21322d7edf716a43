"""PostgreSQL asks for TLS in its own words first, so the remote must be asked in the same."""

from dataclasses import replace

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.downstream.detect import Opening
from egress_proxy.connection.plan import Plan
from egress_proxy.connection.routing.claims import TlsProbe
from egress_proxy.connection.stream import reencrypt
from egress_proxy.model import postgresql
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.routing.route import Route, Wire

_DIRECT = (postgresql.ALPN.encode(),)


def is_spoken(opening: Opening, route: Route) -> bool:
    if opening.asked_for_tls or opening.wire is Wire.POSTGRESQL or opening.alpn == _DIRECT:
        return True
    return route.protocol is Protocol.POSTGRESQL and opening.wire is Wire.TLS


async def carry(connection: Connection, plan: Plan) -> Outcome:
    worker, opening, leaf = connection.worker, connection.opening, None
    originates_tls, client_tls = plan.route.target.tls, opening.wire is Wire.TLS
    if originates_tls and client_tls:
        leaf = worker.leaves.held(plan.route.alias) or await reencrypt.await_leaf(connection, plan)
    elif originates_tls and not postgresql.is_cancel(opening.data):
        # Over TLS the remote offers channel binding, which a client in the clear takes for an attack.
        raise Refusal(
            Result.BAD_OPENING, "a reencrypt alias serves PostgreSQL only over TLS", "set sslmode=require"
        )
    offer = reencrypt.offer_of(opening) if leaf else []
    if connection.probe and (asked := connection.probe.take(worker.failover.first(plan.targets))):
        connection.hold(asked)
    asks = opening.asked_for_tls or originates_tls
    upstream = connection.upstream or await reencrypt.dial(connection, plan, offer, postgresql=asks)
    connection.fiber.clear_deadline()
    if leaf:  # direct TLS insists on its protocol's name, and servers before 17 do not know it
        await reencrypt.accept(
            connection, leaf, postgresql.ALPN if offer == [postgresql.ALPN] else upstream.alpn
        )
    return await connection.relay(plan, upstream, "postgresql", postgresql_tls=client_tls and not leaf)


async def claimant_has_tls(connection: Connection) -> bool:
    worker = connection.worker
    claim = worker.router.sole_claim(connection.scope, connection.port)
    if not claim or connection.permit.over_limit:
        return True
    claim = replace(claim, target=worker.failover.first((claim.target, *claim.fallbacks)))
    connection.probe = TlsProbe(worker.connector, claim)
    return await connection.probe.answer()
