"""What RFC 5280 asks of a CA's certificate, and which clients insist on each part."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

T = TypeVar("T", bound=x509.ExtensionType)

STRICT_CLIENTS = "Python 3.13 and later, and any other client that sets OpenSSL's X509_STRICT"


class Flaw(NamedTuple):
    cause: str
    fatal: bool  # OpenSSL rejects it even when it is not strict, and so do curl, Node and every Python


def flaws(certificate: x509.Certificate, issuer: x509.Certificate | None, below: int) -> Iterator[Flaw]:
    """A root has no `issuer`. `below` counts the CAs between this one and a leaf."""
    yield from _of_identifiers(certificate, issuer)
    constraints = _extension(certificate, x509.BasicConstraints)
    usage = _extension(certificate, x509.KeyUsage)
    purposes = _extension(certificate, x509.ExtendedKeyUsage)
    if not constraints:
        passes_for_a_root = not issuer and (usage is not None or certificate.version is x509.Version.v1)
        yield Flaw("has no basic constraints", fatal=not passes_for_a_root)
    elif not constraints.value.ca:
        yield Flaw("has basic constraints without CA:TRUE", fatal=True)
    elif constraints.value.path_length is not None and constraints.value.path_length < below:
        yield Flaw("has a path length that forbids the CA under it", fatal=True)
    elif not constraints.critical:
        yield Flaw("has basic constraints that are not marked critical", fatal=False)
    if not (usage and usage.value.key_cert_sign):
        yield Flaw("has no key usage with keyCertSign", fatal=usage is not None)
    if purposes and ExtendedKeyUsageOID.SERVER_AUTH not in purposes.value:
        yield Flaw("has an extended key usage without serverAuth", fatal=True)


def _of_identifiers(certificate: x509.Certificate, issuer: x509.Certificate | None) -> Iterator[Flaw]:
    subject_id = _extension(certificate, x509.SubjectKeyIdentifier)
    authority_id = _extension(certificate, x509.AuthorityKeyIdentifier)
    if not subject_id:
        yield Flaw("has no subject key identifier", fatal=False)
    if any(each and each.critical for each in (subject_id, authority_id)):
        yield Flaw("has a key identifier that is marked critical", fatal=True)
    if not issuer:
        return
    issuer_id = _extension(issuer, x509.SubjectKeyIdentifier)
    if not (authority_id and authority_id.value.key_identifier):
        yield Flaw("has no authority key identifier", fatal=False)
    elif issuer_id and issuer_id.value.digest != authority_id.value.key_identifier:
        yield Flaw("has an authority key identifier that is not its issuer's", fatal=True)


def _extension(certificate: x509.Certificate, kind: type[T]) -> x509.Extension[T] | None:
    return next((each for each in certificate.extensions if isinstance(each.value, kind)), None)
