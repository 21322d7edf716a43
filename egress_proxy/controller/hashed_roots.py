"""Our roots under the names by which OpenSSL finds them in a folder, as `openssl rehash` would give them."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from cryptography import x509

from egress_proxy.certs.profiles import pem

_OID, _UTF8_STRING, _SEQUENCE, _SET = 0x06, 0x0C, 0x30, 0x31  # DER tags


def hashed_roots(roots: Iterable[x509.Certificate]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    seen = Counter[str]()
    for root in roots:
        name = _subject_hash(root.subject)
        files[f"{name}.{seen[name]}"] = pem(root)
        seen[name] += 1
    return files


def _subject_hash(subject: x509.Name) -> str:
    """X509_NAME_hash: of the name's parts, each in UTF-8 and lower case, with single spaces."""
    parts = [sorted(_canonical(each.oid, str(each.value)) for each in part) for part in subject.rdns]
    encoded = b"".join(_der(_SET, b"".join(part)) for part in parts)
    return hashlib.sha1(encoded, usedforsecurity=False).digest()[3::-1].hex()


def _canonical(oid: x509.ObjectIdentifier, value: str) -> bytes:
    encoded_oid = x509.RegisteredID(oid)
    tagged = x509.SubjectAlternativeName([encoded_oid]).public_bytes()  # the only public way to its bytes
    text = b" ".join(value.encode().lower().split())
    return _der(_SEQUENCE, _der(_OID, tagged[4:]) + _der(_UTF8_STRING, text))


def _der(tag: int, content: bytes) -> bytes:
    if len(content) < 0x80:
        return bytes([tag, len(content)]) + content
    length = len(content).to_bytes((len(content).bit_length() + 7) // 8)
    return bytes([tag, 0x80 | len(length)]) + length + content
