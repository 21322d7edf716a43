"""The port for HTTPS_PROXY. After CONNECT a client goes on as if it had dialled that port with that name."""

import re
from contextlib import suppress

import trio

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.http.codec.http1_heads import parse_connect
from egress_proxy.connection.io.fibers import in_trio
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.plan import Plan
from egress_proxy.connection.serve import await_caller, hand_over, set_opening_deadline
from egress_proxy.connection.stream import http
from egress_proxy.connection.upstream.pool import HTTP1
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.names import is_address, normalise, quote
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.routing.route import WEB_PORTS, Wire

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_HTTPS_URL = re.compile(
    rb"[!-~]++ (?i:https)://([-\w.]{1,254}|\[[0-9A-Fa-f:.]{2,45}\])(?::([0-9]{1,5}))?[/? ]"
).match
# An HTTP/2 server sends these unasked, but it is no greeting: the client's preface is on its way.
_H2_SETTINGS = re.compile(rb"\0\0.\x04\0{5}", re.DOTALL).match
_NO_TLS_RECORD = re.compile(rb"\x16[^\x03]").match  # such as a length, with its low byte first
_NOTHING_FOLLOWED = Outcome(Result.TIMEOUT, "nothing followed CONNECT within --hello-timeout")
_NOT_VETTED = Outcome(Result.TIMEOUT, "the remote was not ready within --connect-timeout")


async def serve_connect(connection: Connection) -> Outcome | None:
    worker, opening = connection.worker, connection.opening
    if not connection.caller and worker.router.facts.has_pods:
        await await_caller(connection)
    set_opening_deadline(connection)
    if not (head := await opening.read_head()):
        return None
    if url := _HTTPS_URL(head):  # as axios sends, and leaves the TLS to us
        host, connection.port = parse_connect(b"CONNECT %s:%s HTTP/1.1\n" % (url[1], url[2] or b"443"))
        connection.record.sni = host
        opening.wire = Wire.TLS
        return await http.carry(connection, HTTP1, https_url=True)
    del opening.data[: opening.data.index(head) + len(head)]
    host, connection.port = parse_connect(head)
    connection.record.sni = host

    plan = await _prepare(connection, host)
    opening.wire = Wire.RAW
    with suppress(OSError):  # the next read tells
        await connection.client.send_all(_ESTABLISHED)
    connection.fiber.set_deadline(worker.hello_timeout, _NOTHING_FOLLOWED)
    await _read_opening(connection, plan.route.protocol if plan else None)
    if opening.wire is Wire.TLS and opening.name and normalise(opening.name) != host:
        if not is_address(host):
            raise Refusal(Result.DENIED, f"the SNI inside the tunnel is {quote(opening.name)}, another host")
        host = connection.record.sni = opening.name  # gRPC resolves the name itself
    opening.name, connection.plan = host, None
    connection.record.alias = connection.record.remote = None
    targets = connection.plan_for(host, opening.wire).targets
    if (upstream := connection.upstream) and upstream.target not in targets:  # nothing has been relayed yet
        worker.connector.close(upstream)
        connection.upstream = connection.record.remote_address = None
    elif upstream:
        connection.hold(upstream)
    return await hand_over(connection)


async def _prepare(connection: Connection, host: str) -> Plan | None:
    """Whatever can be refused now is, since only now does the client read a status."""
    worker, port, scope = connection.worker, connection.port, connection.scope
    admitted = not connection.permit.over_limit and (scope or not worker.router.identifies)
    may_have_a_name = admitted and is_address(host)  # which will come in its SNI
    if may_have_a_name and port == 443:
        return None
    try:
        plan = connection.plan_for(host, Wire.TLS if port == 443 else Wire.HTTP)
    except Refusal:
        if may_have_a_name and worker.router.table.listing(port, scope.namespace if scope else None):
            return None
        raise
    if not plan.route.target.tls:
        connection.hold(
            await worker.failover.connect(
                connection.drawn(plan) if plan.splits else plan.targets, worker.connector.connect
            )
        )
    elif not plan.route.fallbacks:  # our own TLS must wait for the client's offer of protocols
        connection.fiber.set_deadline(worker.connect_timeout, _NOT_VETTED)
        await worker.connector.vet(plan.route.target)
    return plan


async def _read_opening(connection: Connection, listed: Protocol | None) -> None:
    opening, client = connection.opening, connection.client
    remote = connection.upstream.socket if connection.upstream else None
    if listed and listed.server_speaks_first:
        return
    spoken = listed or (Protocol.HTTP if connection.port in WEB_PORTS else Protocol.OPAQUE)
    if not opening.data:
        opening.data += await _first_words(client, None if spoken is Protocol.HTTP else remote)
    if not opening.data and remote and _H2_SETTINGS(remote.early):
        opening.data += await _first_words(client, None)
    if opening.data:
        # A hello is awaited to its end, or a slow one could hide its SNI.
        guess = listed is Protocol.OPAQUE or (
            spoken is Protocol.OPAQUE and bool(_NO_TLS_RECORD(opening.data))
        )
        await opening.classify(connection.port, spoken, guess, _ask_the_remote if remote else None)
    elif not remote:
        raise Refusal(Result.BAD_OPENING, "the client left after CONNECT")


async def _ask_the_remote() -> bool:
    """Whether PostgreSQL has TLS. The name is known already, so the question can pass through."""
    return False


@in_trio
async def _first_words(client: Socket, remote: Socket | None) -> bytes:
    """The client's; or none, if it leaves or the remote speaks first."""
    if remote and remote.early:
        return b""
    heard: dict[Socket, bytes] = {}
    errors: list[str] = []

    async def listen(sock: Socket) -> None:
        try:
            heard[sock] = await sock.receive()
        except OSError as error:  # the relay would now read a clean end
            errors.append(f"the {'remote' if sock is remote else 'client'} broke off: {error.strerror}")
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for sock in filter(None, [client, remote]):
            nursery.start_soon(listen, sock)
    if errors:
        raise Refusal(Result.RESET, errors[0])
    if remote:
        remote.early = heard.get(remote, b"")
    return heard.get(client, b"")
