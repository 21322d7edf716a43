"""Records a real ClientHello, and reshapes it as other clients and networks do."""

import ssl
import struct
import time
from contextlib import suppress


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = name is not None
    tls = context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name)
    with suppress(ssl.SSLWantReadError):
        tls.do_handshake()
    return outgoing.read()


def hello_for(name):
    """For a name, in bytes, that no TLS library would send."""
    size = len(name)
    return with_extensions(client_hello(None), {0: struct.pack("!HBH", size + 3, 0, size) + name})


def in_records(hello, size):
    """A one-record hello spread over records of `size` bytes. The handshake can still complete."""
    return _records(hello[5:], size)


def with_extensions(hello, extensions):
    """A one-record hello with `{type: data}` put ahead of its SNI. This one's handshake cannot complete."""
    body = hello[9:]
    at = 34  # past the version and the random
    for width in (1, 2, 1):  # the session id, the cipher suites, the compression methods
        at += width + int.from_bytes(body[at : at + width])
    block = b"".join(struct.pack("!HH", kind, len(data)) + data for kind, data in extensions.items())
    block += body[at + 2 :]
    body = body[:at] + len(block).to_bytes(2) + block
    return _records(b"\x01" + len(body).to_bytes(3) + body, 16384)


def trickle(sock, data, size=1):
    """Sends in pieces, paced so that each tends to be read alone."""
    for start in range(0, len(data), size):
        sock.sendall(data[start : start + size])
        time.sleep(0.0005)


def _records(message, size):
    pieces = (message[start : start + size] for start in range(0, len(message), size))
    return b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)
