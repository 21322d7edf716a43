"""The messages with which PostgreSQL opens, ahead of TLS or in place of it."""

ALPN = "postgresql"
SSL_REQUEST = bytes.fromhex("0000000804d2162f")
GSSENC_REQUEST = bytes.fromhex("0000000804d21630")
_CANCEL = bytes.fromhex("04d2162e")


def is_cancel(data: bytes | bytearray) -> bool:
    return data[:2] == b"\0\0" and data[4:8] == _CANCEL


def is_start_up(data: bytes | bytearray) -> bool:
    """A length, version 3 of the protocol, and a user. Kafka's first request lacks only the last."""
    return data[:2] == b"\0\0" and data[4:7] == b"\0\3\0" and b"user\0" in data


def message(kind: bytes, body: bytes) -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


AUTHENTICATION_OK = message(b"R", bytes(4))


def error(sentence: str, sqlstate: str = "08004") -> bytes:  # the connection is rejected
    return message(b"E", f"SFATAL\0VFATAL\0C{sqlstate}\0Megress-proxy: {sentence}\0\0".encode())


def as_user(start_up: bytes, user: bytes) -> bytes:
    """The client's start-up message, less its length, for another user. Raises ValueError."""
    version, parts = start_up[:4], start_up[4:].split(b"\0")
    if version[:2] != b"\0\3" or parts[-2:] != [b"", b""] or len(parts) % 2 or not all(parts[:-2:2]):
        raise ValueError
    parameters = dict(zip(parts[:-2:2], parts[1:-2:2], strict=True)) | {b"user": user}
    return message(b"", version + b"".join(b"%s\0%s\0" % each for each in parameters.items()) + b"\0")
