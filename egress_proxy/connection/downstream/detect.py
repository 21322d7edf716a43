"""Reads a client's first bytes, far enough to learn what it speaks and whom it wants."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

from egress_proxy.connection.downstream.hello import HANDSHAKE, HelloReader, whole_hello
from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.http1_framing import END_OF_HEAD
from egress_proxy.connection.http.codec.http1_heads import parse_request
from egress_proxy.connection.http.codec.syntax import MAX_HEAD, head_too_large, host_in
from egress_proxy.connection.io.fibers import move_on_after
from egress_proxy.connection.io.socket import Socket
from egress_proxy.model import postgresql
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.route import WEB_PORTS, Wire

GUESS = 1.0  # seconds for a ClientHello or a request to be whole, on a port that may carry neither

HasTls = Callable[[], Awaitable[bool]]  # whether the PostgreSQL that a client is after has

LEFT = "the client left before it had finished its opening"
_END_OF_TEXT = re.compile(rb"[^ -~\x80-\xff\r\n]|[^\r\n][\r\n]")
_REQUEST_LINE = re.compile(rb"[\r\n]*+[!-~]+ .+ HTTP/[0-9]\.[0-9]\r?(\n|\Z)")


class Opening:
    """Filled in as bytes come, so that even a client that fails half-way is refused in its own protocol."""

    wire = Wire.RAW
    name: str | None = None
    alpn: tuple[bytes, ...] = ()
    asked_for_tls = False  # in PostgreSQL's way

    def __init__(self, client: Socket) -> None:
        self._client = client
        self.data = bytearray()  # what was read and is for the remote

    async def read(self, port: int, claimed: Protocol | None, has_tls: HasTls | None = None) -> bool:
        """False for a probe that left without a word. `claimed`: what a nameless client would speak."""
        if claimed and claimed.server_speaks_first:
            return True
        try:
            self.data += self._client.read() or await self._client.receive()
        except OSError:
            return False
        if not self.data:
            return False
        await self.classify(port, claimed, claimed is Protocol.OPAQUE, has_tls)
        return True

    async def classify(
        self, port: int, claimed: Protocol | None, guess: bool, has_tls: HasTls | None
    ) -> None:
        """Once there is some `data`. With `guess`, what only begins like TLS or HTTP is no error."""
        if self.data[0] == HANDSHAKE:
            await (self._guess(self._read_hello) if guess else self._read_hello())
        elif self.data[0] == 0 and await self._read_postgresql(claimed, has_tls):
            pass
        elif not await self._is_http(patient=claimed in (None, Protocol.HTTP)):
            if not claimed and port in WEB_PORTS:
                raise Refusal(Result.BAD_OPENING, "the client speaks neither TLS nor HTTP")
        elif self.data.startswith(h2.PREFACE[:14]):
            self.wire = Wire.H2C
        elif guess:
            await self._guess(self._read_request)
        else:
            self.wire = Wire.HTTP

    async def _guess(self, read: Callable[[], Awaitable[None]]) -> None:
        """An opaque message may begin as anything does. If it does not go on so, it is relayed as it is."""
        with move_on_after(GUESS), suppress(Refusal):
            return await read()
        self.wire = Wire.RAW

    async def _more(self) -> bytes:
        try:
            data = await self._client.receive()
        except OSError:
            data = b""
        if not data:
            raise Refusal(Result.BAD_OPENING, LEFT)
        self.data += data
        return data

    async def _read_hello(self) -> None:
        self.wire = Wire.TLS
        if not (hello := whole_hello(data := bytes(self.data))):
            hello = (reader := HelloReader()).feed(data)
            while not hello:
                hello = reader.feed(await self._more())
        self.name, self.alpn = hello

    async def _read_postgresql(self, claimed: Protocol | None, has_tls: HasTls | None) -> bool:
        """The name is in the ClientHello, so we agree to TLS before we know the remote."""
        patient = claimed in (None, Protocol.POSTGRESQL)
        while patient and len(self.data) < 8 and not any(self.data[:2]):
            await self._more()
        if self.data == postgresql.GSSENC_REQUEST:
            await self._answer(b"N")
            while len(self.data) < 8:
                await self._more()
        if self.data == postgresql.SSL_REQUEST and has_tls and not await has_tls():
            self.wire = Wire.POSTGRESQL  # the remote is left to say so itself
        elif self.data == postgresql.SSL_REQUEST:
            await self._answer(b"S")
            self.asked_for_tls = True
            await self._read_hello()
        elif (
            (patient and self.data[4:7] == b"\0\3\0")  # nothing else could be served, so the version will do
            or postgresql.is_start_up(self.data)
            or postgresql.is_cancel(self.data)
        ):
            self.wire = Wire.POSTGRESQL
        return self.wire is not Wire.RAW

    async def _answer(self, answer: bytes) -> None:
        self.data.clear()
        try:
            await self._client.send_all(answer)
        except OSError:
            raise Refusal(Result.BAD_OPENING, LEFT) from None

    async def _is_http(self, patient: bool) -> bool:
        """The first line tells. A client of another protocol may never finish one, so mind `patient`."""
        searched = 0
        while patient and not _END_OF_TEXT.search(self.data, max(searched - 1, 0)):
            if (searched := len(self.data)) > MAX_HEAD:
                self.wire = Wire.HTTP
                raise head_too_large()
            await self._more()
        return bool(_REQUEST_LINE.match(self.data))

    async def _read_request(self) -> None:
        host = parse_request(await self._read_head()).host
        self.name = host_in(host) if host else None

    async def read_head(self) -> bytes | None:
        """On the CONNECT port. None for a probe. The head stays in `data`, with what came behind it."""
        with suppress(OSError):
            self.data += self._client.read() or await self._client.receive()
        if not self.data:
            return None
        if self.data[0] == HANDSHAKE:
            self.wire = Wire.TLS
            raise Refusal(
                Result.BAD_OPENING, "TLS came to the CONNECT port", "write HTTPS_PROXY with http://"
            )
        return await self._read_head()

    async def _read_head(self) -> bytes:
        self.wire = Wire.HTTP
        start = searched = len(self.data) - len(self.data.lstrip(b"\r\n"))
        while not (end := END_OF_HEAD(self.data, searched, start + MAX_HEAD)):
            if len(self.data) > start + MAX_HEAD:
                raise head_too_large()
            searched = len(self.data) - 2
            await self._more()
        return bytes(self.data[start : end.end()])
