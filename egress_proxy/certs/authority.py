"""A CA that has been checked and can issue. It is stored as named files, in a folder or a Secret."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise, zip_longest

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from egress_proxy.certs import profiles, strict
from egress_proxy.certs.profiles import PrivateKey, PublicKey, Signer, key_pem, pem
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import BadInput, Refusal, Result

# The names that cert-manager and `kubectl create secret tls` use too.
ROOTS, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"
REISSUE = "have it issued again, or use `ca rotate`"

Files = Mapping[str, bytes]


def new_files(root: Signer) -> dict[str, bytes]:
    """A CA under `root`, without the root's key."""
    certificate, key = profiles.make_intermediate(root)
    return {ROOTS: pem(root.certificate), CERTIFICATE: pem(certificate), KEY: key_pem(key)}


@dataclass(frozen=True)
class Authority:
    roots: list[x509.Certificate]
    chain: list[x509.Certificate]  # the intermediate, then any others between it and its root
    key: PrivateKey

    @classmethod
    def load(cls, files: Files) -> "Authority":
        authority = cls.read(files)
        if authority.expires < datetime.now(UTC):
            raise BadInput(f"the CA expired on {authority.expires:%Y-%m-%d}")
        if fatal := next((flaw for flaw in authority.flaws() if flaw.fatal), None):
            raise BadInput(f"{fatal.cause}, so curl, Node and Python would reject every leaf; {REISSUE}")
        return authority

    @classmethod
    def read(cls, files: Files) -> "Authority":
        """Fit to sign or not, so that it can be replaced."""
        roots = certificates_in(files, ROOTS)
        chain = [
            certificate for certificate in certificates_in(files, CERTIFICATE) if certificate not in roots
        ]
        if not chain:
            raise BadInput(f"{CERTIFICATE} is a root; it must be a name-constrained intermediate under one")
        authority = cls(roots, chain, key_in(files, KEY))
        authority._check()
        return authority

    def _check(self) -> None:
        intermediate = self.chain[0]
        if intermediate.public_key() != self.key.public_key():
            raise BadInput(f"{KEY} is not the key of {CERTIFICATE}")
        linked = all(issued_by(lower, upper) for lower, upper in pairwise(self.chain))
        if not linked or not any(issued_by(self.chain[-1], root) for root in self.roots):
            raise BadInput(f"{CERTIFICATE} was not issued by a root in {ROOTS}")
        if not any(
            isinstance(e.value, x509.BasicConstraints) and e.value.ca for e in intermediate.extensions
        ):
            raise BadInput(f"{CERTIFICATE} is not a CA certificate")
        if not self.zones or not all("svc" in zone.split(".") for zone in self.zones):
            raise BadInput(f"{CERTIFICATE} needs name constraints that permit only svc and svc.DOMAIN")

    def flaws(self) -> Iterator[strict.Flaw]:
        """Each cause names its file and its certificate. One that `load` returned has no fatal flaw."""
        path = [*self.chain, self.root]
        for below, (certificate, issuer) in enumerate(zip_longest(path, path[1:])):
            title = f"{CERTIFICATE if issuer else ROOTS} ({certificate.subject.rfc4514_string()})"
            for flaw in strict.flaws(certificate, issuer, below):
                yield flaw._replace(cause=f"{title} {flaw.cause}")

    @property
    def zones(self) -> list[str]:
        return _dns_constraints(self.chain[0])[0]

    @property
    def root(self) -> x509.Certificate:
        """The root that today's leaves lead to."""
        return next(root for root in self.roots if issued_by(self.chain[-1], root))

    @property
    def expires(self) -> datetime:
        return min(certificate.not_valid_after_utc for certificate in (*self.chain, self.root))

    def permits(self, name: str) -> bool:
        return all(
            (not permitted or _within(name, permitted)) and not _within(name, excluded)
            for permitted, excluded in map(_dns_constraints, (*self.chain, self.root))
        )

    def names_for(self, alias: AliasId, domains: Sequence[str]) -> list[str]:
        """One name outside the constraints would spoil the whole leaf, so such names are left out."""
        return [name for name in alias.long_names(domains) if self.permits(name)]

    def issue(self, alias: AliasId, domains: Sequence[str], key: PublicKey, lifetime: timedelta) -> bytes:
        """A leaf for one alias, followed by the chain to serve with it."""
        if not (names := self.names_for(alias, domains)):
            raise Refusal(Result.NO_CERTIFICATE, f"the CA's name constraints exclude {alias}")
        if self.expires < datetime.now(UTC):
            raise Refusal(Result.NO_CERTIFICATE, f"the CA expired on {self.expires:%Y-%m-%d}")
        return pem(profiles.make_leaf(Signer(self.chain[0], self.key), key, names, lifetime), *self.chain)


def certificates_in(files: Files, name: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_content(files, name))
    except ValueError:
        raise BadInput(f"{name} is not a PEM certificate") from None


def key_in(files: Files, name: str) -> PrivateKey:
    try:
        key = load_pem_private_key(_content(files, name), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise BadInput(f"{name} is not an unencrypted PEM private key") from None
    if not isinstance(key, PrivateKey):
        raise BadInput(f"{name} must be an ECDSA or RSA key")
    return key


def issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _content(files: Files, name: str) -> bytes:
    if name not in files:
        raise BadInput(f"{name} is missing")
    return files[name]


def _dns_constraints(certificate: x509.Certificate) -> tuple[list[str], list[str]]:
    def zones(subtrees: Sequence[x509.GeneralName] | None) -> list[str]:
        return [tree.value.lower() for tree in subtrees or () if isinstance(tree, x509.DNSName)]

    for extension in certificate.extensions:
        if isinstance(constraints := extension.value, x509.NameConstraints):
            return zones(constraints.permitted_subtrees), zones(constraints.excluded_subtrees)
    return [], []


def _within(name: str, zones: list[str]) -> bool:
    return any(name == zone or name.endswith("." + zone.removeprefix(".")) for zone in zones)
