"""A connection's first steps: who is calling, what it opens with, and which kind of stream that makes it."""

from collections.abc import Awaitable
from functools import partial

import trio

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.downstream import refuse
from egress_proxy.connection.io.fibers import in_trio, take_turn
from egress_proxy.connection.routing.claims import respect_opaque_claim
from egress_proxy.connection.stream import http, passthrough, postgresql, real_name, reencrypt
from egress_proxy.connection.upstream.pool import H2, HTTP1
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.results import Outcome, Result
from egress_proxy.model.routing.route import Wire

HOLD = 5.0  # seconds to wait for a Pod to own an address; a kubelet takes one or two to publish it

_NO_OPENING = Outcome(Result.TIMEOUT, "no opening within --hello-timeout")
_IN_THE_CLEAR = {Wire.HTTP: HTTP1, Wire.H2C: H2}


async def serve(connection: Connection) -> Outcome | None:
    router, opening, port = connection.worker.router, connection.opening, connection.port
    if not connection.caller and router.facts.has_pods:
        await await_caller(connection)
    set_opening_deadline(connection)
    scope = connection.scope
    claimed = router.claimed(scope, port) if scope or not router.identifies else None
    has_tls = partial(postgresql.claimant_has_tls, connection) if claimed else None
    if not await opening.read(port, claimed, has_tls):
        return None
    if opening.wire is Wire.TLS:
        connection.record.sni = opening.name
    elif claimed is Protocol.OPAQUE:
        respect_opaque_claim(router, scope, port, opening)
    return await hand_over(connection)


def hand_over(connection: Connection) -> Awaitable[Outcome]:
    opening = connection.opening
    if protocol := _IN_THE_CLEAR.get(opening.wire):
        return http.carry(connection, protocol)  # there the first request says which alias
    plan = connection.plan_for(opening.name, opening.wire)
    if postgresql.is_spoken(opening, plan.route):
        return postgresql.carry(connection, plan)
    if plan.route.target.tls:
        return (real_name.carry if plan.route.real_name else reencrypt.carry)(connection, plan)
    return passthrough.carry(connection, plan)


def set_opening_deadline(connection: Connection) -> None:
    if not (over_limit := connection.permit.over_limit):
        connection.fiber.set_deadline(connection.worker.hello_timeout, _NO_OPENING)
    elif connection.permit.worth_telling:
        connection.fiber.set_deadline(refuse.LINGER, Outcome(Result.OVER_LIMIT, over_limit))
    else:
        raise connection.not_admitted()


async def await_caller(connection: Connection) -> None:
    if not connection.permit.over_limit:
        await _await_pod(connection)
        await take_turn()


@in_trio
async def _await_pod(connection: Connection) -> None:
    """Until then the connection is no tenant's."""
    client = connection.client
    with trio.move_on_after(HOLD):
        caller = await connection.worker.router.await_caller(client.address)
        client.tenant.connections.pop(connection, None)
        client.tenant = connection.fiber.tenant = client.poller.turns.tenant(caller.scope.namespace)
        client.tenant.connections[connection] = None
        connection.identify_as(caller)
