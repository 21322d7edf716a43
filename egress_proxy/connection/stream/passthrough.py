"""The client's bytes go to the remote as they are, and its TLS, if it has any, is not opened."""

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.plan import Plan
from egress_proxy.model.results import Outcome
from egress_proxy.model.routing.route import Wire


async def carry(connection: Connection, plan: Plan) -> Outcome:
    worker = connection.worker
    upstream = connection.upstream  # CONNECT has dialled already
    upstream = upstream or connection.hold(
        await worker.failover.connect(
            connection.drawn(plan) if plan.splits else plan.targets, worker.connector.connect
        )
    )
    connection.fiber.clear_deadline()
    return await connection.relay(plan, upstream, "tls" if plan.wire is Wire.TLS else "opaque")
