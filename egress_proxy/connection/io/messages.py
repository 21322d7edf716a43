"""Reads and writes whole messages inside TLS, for a dialogue of the ramp's own ahead of the relay."""

from egress_proxy.connection.io.socket import Socket


class Messages:
    def __init__(self, socket: Socket) -> None:
        assert socket.tls
        self.socket, self._tls = socket, socket.tls
        self.unread = b""  # plaintext past the last message

    async def read(self, size: int) -> bytes:
        """Raises OSError."""
        socket, tls = self.socket, self._tls
        while len(self.unread) < size:
            if tls.closed or tls.error or not (records := socket.early or await socket.receive()):
                raise ConnectionAbortedError(0, "it closed the connection")
            socket.early, self.unread = b"", self.unread + tls.decrypt(records)
        data, self.unread = self.unread[:size], self.unread[size:]
        return data

    async def send(self, data: bytes) -> None:
        """Raises OSError."""
        owed, self._tls.pending_output = self._tls.pending_output, b""
        await self.socket.send_all(owed + self._tls.encrypt(data))
