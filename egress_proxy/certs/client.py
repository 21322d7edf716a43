"""Reads the certificate that the ramp presents to a remote."""

import re
import ssl
from collections.abc import Mapping

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import PublicKeyAlgorithmOID

from egress_proxy.certs.contexts import load_identity
from egress_proxy.model.secrets.secret import ClientCert

MAX_PEM = 64 << 10  # bytes; a chain of four with RSA keys takes under ten thousand
MAX_RSA_BITS = 4096  # all traffic waits for a signature, which takes eight times as long at twice the size

_KEY_HEADER = re.compile(rb"-----BEGIN (?:RSA )?PRIVATE KEY-----").search


def parse_client_cert(data: Mapping[str, bytes]) -> ClientCert:
    """Raises ValueError, in words that hold nothing of the key."""
    for name in "tls.crt", "tls.key":
        if not 0 < len(data.get(name, b"")) <= MAX_PEM:
            raise ValueError(
                f"has more than {MAX_PEM >> 10} KiB in {name}" if data.get(name) else f"has no {name}"
            )
    try:
        chain = x509.load_pem_x509_certificates(data["tls.crt"])
        public = chain[0].public_key()
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm):
        raise ValueError("has no PEM certificate in tls.crt, or a damaged one") from None
    try:
        # Only OpenSSL computes with it, and the check would hold up all traffic for a tenth of a second.
        key = pem.load_pem_private_key(data["tls.key"], None, unsafe_skip_rsa_key_validation=True)
    except TypeError:
        raise ValueError("has a tls.key under a passphrase; decrypt it with openssl pkey") from None
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError("has no PEM key in tls.key, or a damaged one") from None
    if key.public_key() != public:
        raise ValueError("has a tls.key that does not match the first certificate in tls.crt")
    if isinstance(key, rsa.RSAPrivateKey):
        _check_size(key.private_numbers())
    # Written out again, since OpenSSL is the stricter reader.
    if chain[0].public_key_algorithm_oid == PublicKeyAlgorithmOID.RSASSA_PSS:
        parts = [_first_key(data["tls.key"])]  # cryptography would write it as plain RSA
    else:
        parts = [key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())]
    client_cert = ClientCert(b"".join(parts + [each.public_bytes(pem.Encoding.PEM) for each in chain]))
    try:
        load_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), client_cert)
    except ssl.SSLError as error:
        raise ValueError(f"has a certificate that OpenSSL refuses: {error.reason}") from None
    return client_cert


def _first_key(text: bytes) -> bytes:
    """The block that cryptography read, in tidy PEM."""
    if not (header := _KEY_HEADER(text)):
        raise ValueError("its tls.key holds no PEM private key")
    body = b"".join(text[header.end() :].partition(b"-----")[0].split())
    lines = [body[at : at + 64] for at in range(0, len(body), 64)]
    return b"\n".join([header[0], *lines, header[0].replace(b"BEGIN", b"END"), b""])


def _check_size(key: rsa.RSAPrivateNumbers) -> None:
    """Bounds every number in the key, since nothing has checked that they belong together."""
    numbers = key.public_numbers.n, key.public_numbers.e, key.p, key.q, key.d, key.dmp1, key.dmq1, key.iqmp
    if max(numbers).bit_length() > MAX_RSA_BITS:
        raise ValueError(f"has an RSA key of more than {MAX_RSA_BITS} bits in tls.key")
