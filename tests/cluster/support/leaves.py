"""Asks the signer for a leaf, as a ramp does."""

import json
from base64 import b64encode

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from tests.cluster.support.kube import get, manifest, wait_for


def ask(as_ramp, *names, ca=False, signer="egress-proxy.internal/aliases"):
    """The request's status, once it is decided."""
    builder = x509.CertificateSigningRequestBuilder(x509.Name([]))
    builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, names)), critical=True)
    if ca:
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    pem = builder.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256()).public_bytes(Encoding.PEM)
    usages = ["digital signature", "server auth"]
    spec = {"signerName": signer, "usages": usages, "request": b64encode(pem).decode()}
    request = manifest("CertificateSigningRequest", "", "certificates.k8s.io/v1", spec=spec)
    request["metadata"] = {"generateName": "egress-proxy-test-"}
    name = as_ramp("create", "-f-", "-ojsonpath={.metadata.name}", stdin=json.dumps(request))

    def decided():
        status = get("csr", name)["status"]
        refused = any(each["type"] != "Approved" for each in status.get("conditions", ()))
        return (refused or "certificate" in status) and status

    return wait_for(decided, "the signer")
