"""AWS Signature Version 4, as a pure function. A property test holds it to botocore."""

import hmac
import re
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

ALGORITHM = b"AWS4-HMAC-SHA256"
S3 = b"s3", b"s3-object-lambda", b"s3-outposts"  # they sign a path as it is sent

Pairs = Iterable[tuple[bytes, bytes]]


class Scope(NamedTuple):
    day: bytes
    region: bytes
    service: bytes

    def __bytes__(self) -> bytes:
        return b"/".join([*self, b"aws4_request"])


def signing_key(secret: bytes, scope: Scope) -> bytes:
    key = b"AWS4" + secret
    for part in *scope, b"aws4_request":
        key = hmac.digest(key, part, "sha256")
    return key


def authorization(
    key_id: bytes,
    key: bytes,
    scope: Scope,
    moment: bytes,
    method: bytes,
    target: bytes,
    fields: Pairs,
    payload: bytes,
) -> bytes:
    """All `fields` are signed, and their names are in lower case. `payload` is the body's hash."""
    path, _, query = target.partition(b"?")
    headers: dict[bytes, list[bytes]] = {}
    for name, value in sorted(fields, key=lambda field: field[0]):
        headers.setdefault(name, []).append(b" ".join(value.split()))
    lines = b"".join([b"%s:%s\n" % (name, b",".join(values)) for name, values in headers.items()])
    signed = b";".join(headers)
    path = path if scope.service in S3 else _normal_path(path)
    canonical = b"\n".join([method.upper(), path, _canonical_query(query), lines, signed, payload])
    to_sign = b"\n".join([ALGORITHM, moment, bytes(scope), sha256(canonical).hexdigest().encode()])
    signature = hmac.digest(key, to_sign, "sha256").hex().encode()
    return b"%s Credential=%s/%s, SignedHeaders=%s, Signature=%s" % (
        ALGORITHM,
        key_id,
        scope,
        signed,
        signature,
    )


def _normal_path(path: bytes) -> bytes:
    """With no empty or dot segment, and encoded a second time."""
    segments: list[bytes] = []
    for segment in path.split(b"/"):
        if segment == b"..":
            del segments[-1:]
        elif segment not in (b"", b"."):
            segments.append(segment)
    return quote_from_bytes(
        b"/" + b"/".join(segments) + b"/" * (bool(segments) and path.endswith(b"/"))
    ).encode()


_IS_CANONICAL = re.compile(rb"[-\w.~]*").fullmatch


def _canonical_query(query: bytes) -> bytes:
    pairs = (parameter.partition(b"=") for parameter in query.split(b"&") if parameter)
    return b"&".join(map(b"=".join, sorted([(_encoded(name), _encoded(value)) for name, _, value in pairs])))


def _encoded(text: bytes) -> bytes:
    if _IS_CANONICAL(text):
        return text
    return quote_from_bytes(unquote_to_bytes(text.replace(b"+", b" ")), safe="").encode()
