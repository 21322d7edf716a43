"""The roots, in the forms that runtimes read."""

import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12
from cryptography.utils import CryptographyDeprecationWarning

from egress_proxy.certs.authority import ROOTS, Authority
from egress_proxy.certs.profiles import pem
from egress_proxy.certs.real_names import HostCa

TRUST = "egress-proxy-ca"  # the ConfigMap that holds these files
BUNDLE, TRUSTSTORE = "bundle.crt", "truststore.p12"
REAL_NAME = "# Only for "  # begins the line above an intercepted host's root


@cache
def _public_roots() -> list[x509.Certificate]:
    with warnings.catch_warnings(action="ignore", category=CryptographyDeprecationWarning):  # odd serials
        return x509.load_pem_x509_certificates(Path(certifi.where()).read_bytes())


def labelled(ca: HostCa) -> bytes:
    return f"{REAL_NAME}{ca.host}\n".encode() + pem(ca.root)


def trust_files(authority: Authority, host_cas: Sequence[HostCa] = ()) -> dict[str, bytes]:
    """The root that signs comes first, which tells ramps when to replace their leaves."""
    ours = sorted(authority.roots, key=lambda root: root != authority.root)
    roots = pem(*ours) + b"".join(map(labelled, host_cas))
    everyone = [*ours, *(ca.root for ca in host_cas), *_public_roots()]
    entries = [pkcs12.PKCS12Certificate(root, b"root-%d" % number) for number, root in enumerate(everyone)]
    return {
        ROOTS: roots,
        BUNDLE: roots + pem(*_public_roots()),
        TRUSTSTORE: pkcs12.serialize_java_truststore(entries, NoEncryption()),
    }
