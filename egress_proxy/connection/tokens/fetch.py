"""Asks a token server, which is reached as any remote is."""

from time import monotonic

import h11

from egress_proxy.connection.io.fibers import in_fiber, move_on_after
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.tokens.grants import Grant, Token, failed, request_for, token_in
from egress_proxy.connection.upstream.connect import Connector
from egress_proxy.model.results import Refusal

MAX_ANSWER = 64 << 10  # bytes of a head, and of a body


class Fetcher:
    def __init__(self, connector: Connector, timeout: float) -> None:
        self._connector, self._timeout = connector, timeout

    async def fetch(self, grant: Grant, _rejected: bytes | None = None) -> Token:
        """From a Trio task. Raises Refusal."""
        poller = self._connector.dialer.poller
        return await in_fiber(poller, self._fetch(grant), poller.turns.tenant(grant.server.owner.namespace))

    async def _fetch(self, grant: Grant) -> Token:
        with move_on_after(self._timeout):
            try:
                upstream = await self._connector.connect(grant.server, ["http/1.1"])
            except Refusal as refusal:
                raise failed(grant, f"was not reached: {refusal.reason.cause}", refusal.reason.cure) from None
            try:
                asked_at = monotonic()
                return token_in(grant, *await _post(upstream.socket, grant), asked_at)
            except OSError:
                raise failed(grant, "closed the connection before it had answered") from None
            except h11.ProtocolError:  # none of its words are logged: they may repeat ours
                raise failed(grant, "gave no whole answer in HTTP") from None
            finally:
                self._connector.close(upstream, close_notify=True)
        raise failed(grant, "did not answer within --connect-timeout")


async def _post(remote: Socket, grant: Grant) -> tuple[int, bytes]:
    assert remote.tls
    http, request = h11.Connection(h11.CLIENT, MAX_ANSWER), request_for(grant.credentials)
    fields = {
        b"Host": grant.server.authority.encode(),
        b"User-Agent": b"egress-proxy",
        b"Accept": b"application/json",
        b"Content-Type": b"application/x-www-form-urlencoded",
        b"Content-Length": b"%d" % len(request.form),
        b"Connection": b"close",
    } | ({b"Authorization": request.authorization} if request.authorization else {})
    head = http.send(h11.Request(method="POST", target=request.path, headers=list(fields.items())))
    await remote.send_all(remote.tls.encrypt(head + request.form))
    status, body, data = 0, b"", remote.early
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Response):
            status = event.status_code
        elif isinstance(event, h11.Data):
            body += event.data
        elif event is h11.NEED_DATA:
            data = b"" if remote.tls.closed else data or await remote.receive()
            if (text := bytes(remote.tls.decrypt(data))) or not data:
                http.receive_data(text)
            data = b""
        if remote.tls.error or remote.received > 4 * MAX_ANSWER:
            raise h11.RemoteProtocolError("")
    return status, body
