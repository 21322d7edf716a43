"""A remote's roots, in the one spelling by which they are compared and loaded."""

from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding


@lru_cache(maxsize=256)
def tidy_roots(pem: bytes) -> bytes:
    """Empty if it cannot be read. Written out again, since OpenSSL is the stricter reader."""
    try:
        roots = x509.load_pem_x509_certificates(pem)
    except (ValueError, x509.InvalidVersion):
        return b""
    return b"".join(sorted({root.public_bytes(Encoding.PEM) for root in roots}))
