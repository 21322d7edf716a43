"""A TLS handshake on a socket, as client or as server."""

from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.tls import Session


async def handshake(sock: Socket, session: Session, data: bytes) -> bytes:
    """Returns the first bytes that the other end sent."""
    greeting = data
    while True:
        sock.early = session.handshake(data)
        if not sock.send(session.pending_output) and not session.error:
            await sock.send_all(b"")
        session.pending_output = b""
        if session.error:
            try:
                raise session.error
            finally:
                session.error = None  # its traceback holds this frame, and so the session
        if session.established:
            sock.tls = session
            return greeting
        if not (data := await sock.receive()):
            raise ConnectionAbortedError(0, "it closed the connection")
        greeting = greeting or data
