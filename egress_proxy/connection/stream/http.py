"""The ramp reads the client's requests, and each one finds its own remote."""

from functools import partial

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.downstream.detect import LEFT
from egress_proxy.connection.http.codec.message import Request
from egress_proxy.connection.http.codec.syntax import host_in
from egress_proxy.connection.http.exchange import Chain
from egress_proxy.connection.http.http1 import Http1
from egress_proxy.connection.http.http2 import Http2
from egress_proxy.connection.http.session import UNPLANNED
from egress_proxy.connection.upstream.pool import H2, HTTP1
from egress_proxy.model.results import Outcome, Refusal, Result


async def carry(
    connection: Connection, protocol: str, unreachable: Outcome | None = None, https_url: bool = False
) -> Outcome:
    """`unreachable`: why a dial for this client has failed. `https_url`: it has come to the CONNECT port."""
    worker, client, opening, plan = connection.worker, connection.client, connection.opening, connection.plan
    chain = plan.chain if plan else UNPLANNED
    if opening.data:
        client.early = bytes(opening.data)
        opening.data.clear()
    chain_for = partial(_chain_for, connection, https_url)
    arguments = client, connection.record, worker.pool, worker.totals.remotes, chain, chain_for
    if protocol == H2:
        # A browser that is offered WebSockets over HTTP/2 does not try HTTP/1.1, so it hears only what is so.
        speaks_http1 = HTTP1.encode() in opening.alpn
        offered = not speaks_http1 or worker.pool.habits(chain.destination.targets[0]).extended_connect
        session: Http1 | Http2 = Http2(*arguments, speaks_http1=speaks_http1, extended_connect=offered)
    else:
        session = Http1(*arguments)
    connection.session, connection.flow = session, session.flow
    connection.record.protocol, session.unreachable = "http2" if protocol == H2 else "http", unreachable
    if connection.upstream:
        session.start_with(connection.upstream)
        connection.upstream = None
    if https_url:  # its next request could be for any host
        session.wind_down()
    if plan:
        connection.fiber.clear_deadline()
    outcome = await worker.relay.carry(session.flow)
    if session.chain is UNPLANNED and outcome.result in (Result.OK, Result.RESET):
        return Outcome(Result.BAD_OPENING, LEFT)
    return outcome


def _chain_for(connection: Connection, https_url: bool, request: Request) -> Chain:
    """For the first request in the clear, which names the alias, and for the first after each edit."""
    plans, record = connection.worker.plans, connection.record
    try:
        if connection.plan:
            return connection.follow(plans.successor(connection.plan)).chain
        connection.fiber.clear_deadline()
        name = host_in(request.host) if request.host else None
        return connection.plan_for(name, connection.opening.wire, https_url).chain
    except Refusal as refusal:
        record.alias = record.alias or refusal.alias
        return plans.refusing(refusal, record.alias, record.caller_namespace)
