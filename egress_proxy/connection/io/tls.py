"""One TLS session with no socket: its handshake, its records, and its close_notify."""

import ssl
from typing import TYPE_CHECKING

from egress_proxy.connection.io import records
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.io.compiled.load import Records
from egress_proxy.connection.io.records import incoming, outgoing

if TYPE_CHECKING:
    _Typed = records.Records
else:
    _Typed = object


class Session(_Typed):
    """All but the records, which a subclass takes from C or from Python."""

    unsent = b""  # plaintext that waits for a renegotiation to end
    refused_renegotiation = False
    checked_until = 0.0  # its session may be resumed until then

    def __init__(
        self, context: ssl.SSLContext, server_name: str | None = None, session: ssl.SSLSession | None = None
    ) -> None:
        """With a `server_name` this end is the client."""
        name = server_name.encode() if server_name else None  # as text it would go through IDNA again
        self.ssl_object = context.wrap_bio(incoming, outgoing, name is None, name, session)
        self.established = self.needs_attention = self.closed = False
        self.error: ssl.SSLError | None = None
        self.pending_output = b""

    def handshake(self, data: Bytes) -> bytes:
        """Returns what followed the end of the handshake. See `pending_output` and `error` afterwards."""
        try:
            incoming.write(data)
            self.ssl_object.do_handshake()
            self.established = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self.error = error.with_traceback(None)  # its frames lead back here, which would be a cycle
        finally:
            self.pending_output, rest = outgoing.read(), incoming.read()
        if self.established:
            self.adopt(self.ssl_object)
        return rest

    def close_notify(self) -> bytes:
        """Half-closes: the peer's records can still be read."""
        try:
            self.ssl_object.unwrap()
        except ssl.SSLError:
            pass  # usually "want read": it would like to wait for the peer's close_notify
        finally:
            records = self.encrypt(b"")
        return records

    def note_reply(self) -> None:
        """In TLS 1.2, the only thing that OpenSSL answers by itself and survives is a HelloRequest."""
        if not self.error and not self.ssl_object.server_side and self.ssl_object.version() == "TLSv1.2":
            self.refused_renegotiation = bool(self.ssl_object.context.options & ssl.OP_NO_RENEGOTIATION)


class TlsSession(Session, Records):
    pass


class RenegotiatingSession(Session, records.Records):
    """Nothing can be written during a renegotiation. That is rare, so it is left to Python."""

    def encrypt(self, data: Bytes) -> bytes:
        self.unsent += data
        try:
            if self.unsent:
                self.ssl_object.write(self.unsent)
                self.unsent = b""
        except ssl.SSLWantReadError:
            pass
        finally:
            written = outgoing.read()
        return written

    def decrypt(self, data: Bytes) -> memoryview:
        plain = super().decrypt(data)
        if self.unsent and not self.error:
            self.pending_output += self.encrypt(b"")
            self.needs_attention = True
        return plain
