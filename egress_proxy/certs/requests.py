"""A certificate request: the ramp writes one, and the signer takes only a key and one name from it."""

from collections.abc import Sequence

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from egress_proxy.certs.profiles import PrivateKey, PublicKey
from egress_proxy.model.names import LABEL, AliasId, is_host_name, parse_long_name, quote
from egress_proxy.model.real_names import RealName, RealNames, Subject


def write_request(subject: Subject, key: PrivateKey) -> bytes:
    name = subject.host if isinstance(subject, RealName) else subject.long_names(())[0]
    names = x509.SubjectAlternativeName([x509.DNSName(name)])
    builder = x509.CertificateSigningRequestBuilder(x509.Name([])).add_extension(names, critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)


def read_request(text: bytes, domains: Sequence[str], real: RealNames) -> tuple[AliasId | str, PublicKey]:
    """The alias or the listed host. Raises ValueError, saying why it may not be signed."""
    try:
        request = x509.load_pem_x509_csr(text)
        key, extensions = request.public_key(), [extension.value for extension in request.extensions]
        signed = request.is_signature_valid
    except (
        UnsupportedAlgorithm,
        x509.DuplicateExtension,
        x509.UnsupportedGeneralNameType,
        x509.InvalidVersion,
    ):
        raise ValueError("the request is malformed") from None
    if not signed:
        raise ValueError("the request is not signed by its own key")
    if any(isinstance(each, x509.BasicConstraints) and each.ca for each in extensions):
        raise ValueError("it asks for a CA")
    names = [name for each in extensions if isinstance(each, x509.SubjectAlternativeName) for name in each]
    aliases = {_alias_in(name, domains, real) for name in names}
    if len(aliases) != 1:
        raise ValueError("it must name exactly one alias")
    if isinstance(key, ec.EllipticCurvePublicKey) and key.key_size >= 256:
        return aliases.pop(), key
    if isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048:
        return aliases.pop(), key
    raise ValueError("the key must be ECDSA of 256 bits or more, or RSA of 2048")


def _alias_in(name: x509.GeneralName, domains: Sequence[str], real: RealNames) -> AliasId | str:
    if isinstance(name, x509.DNSName) and is_host_name(name.value) and real.lists(name.value, domains):
        return name.value
    alias = parse_long_name(name.value, domains) if isinstance(name, x509.DNSName) else None
    if not alias or not all(map(LABEL.fullmatch, alias)):
        raise ValueError(f"{quote(name.value)} is not an alias's long name, nor a host that is listed")
    return alias
