"""CAs as an operator holds them, and what a client makes of their leaves."""

import ssl
from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from egress_proxy.certs.profiles import key_pem, make_intermediate, make_root, pem
from tests.support.clients import connect_tls
from tests.support.messages import get
from tests.support.proxy import run
from tests.support.services import core

certificates = x509.load_pem_x509_certificates


def ca_files(root_days=3000, intermediate_days=3000):
    """The files of a CA made two years ago, whose tiers have so many days left; and its root's key."""
    root = make_root(["cluster.local"])
    certificate, key = make_intermediate(root)
    files = {
        "ca.crt": _redated(root.certificate, root.key, root_days),
        "tls.crt": _redated(certificate, root.key, intermediate_days),
        "tls.key": key_pem(key),
    }
    return files, key_pem(root.key)


def _redated(old, issuer_key, days):
    start, end = (datetime.now(UTC) + timedelta(days=offset) for offset in (-730, days))
    builder = x509.CertificateBuilder(
        old.issuer, old.subject, old.public_key(), old.serial_number, start, end
    )
    for extension in old.extensions:
        builder = builder.add_extension(extension.value, extension.critical)
    return pem(builder.sign(issuer_key, hashes.SHA256()))


def altered_ca(name, kind, value=None, critical=False):
    """The files of a CA, of which the certificate `name` has another extension of this kind, or none."""
    root = make_root(["cluster.local"])
    intermediate, key = make_intermediate(root)
    parts = {"ca.crt": root.certificate, "tls.crt": intermediate}
    old = parts[name]
    dates = old.not_valid_before_utc, old.not_valid_after_utc
    builder = x509.CertificateBuilder(old.issuer, old.subject, old.public_key(), old.serial_number, *dates)
    for extension in old.extensions:
        if not isinstance(extension.value, kind):
            builder = builder.add_extension(extension.value, extension.critical)
    parts[name] = (builder.add_extension(value, critical) if value else builder).sign(
        root.key, hashes.SHA256()
    )
    return {name: pem(part) for name, part in parts.items()} | {"tls.key": key_pem(key)}


def forge(name, files):
    """A key and chain for any name, made with the intermediate's own key."""
    issuer = x509.load_pem_x509_certificates(files["tls.crt"])[0]
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    leaf = (
        x509.CertificateBuilder(issuer.subject, x509.Name([]), key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(minutes=5))
        .not_valid_after(now + timedelta(hours=1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=True)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()), critical=False
        )
        .sign(serialization.load_pem_private_key(files["tls.key"], None), hashes.SHA256())
    )
    return (key_pem(key) + pem(leaf, issuer)).decode()


def secret(name, files=None):
    data = {key: b64encode(content).decode() for key, content in (files or {}).items()}
    return core("Secret", f"egress-control/{name}", data=data)


def stored(cluster, name="egress-proxy-ca"):
    """The files in a Secret of the controller's namespace."""
    return {key: b64decode(text) for key, text in cluster.get(secret(name))["data"].items()}


def trust_map(namespace):
    return core("ConfigMap", f"{namespace}/egress-proxy-ca")


def published(cluster, namespace):
    """The roots that a Pod of this namespace would mount."""
    return (cluster.get(trust_map(namespace)) or {}).get("data", {}).get("ca.crt", "").encode()


def ca(*arguments, fails=False):
    """Runs `egress-proxy ca`, and returns its complaint, if any."""
    result = run("ca", *arguments)
    assert (result.returncode != 0, "Traceback" in result.stderr) == (fails, False), result.stderr
    return result.stderr


def trusting(roots, strict=True):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=roots.decode())
    if strict:
        context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def served_leaf(proxy, name, roots):
    """The leaf of a whole exchange with `name`.shop, by a client that trusts only `roots`."""
    host = f"{name}.shop.svc.cluster.local"
    with connect_tls(proxy, host, context=trusting(roots)) as client:
        assert get(client, host).status == 200
        return x509.load_der_x509_certificate(client.tls.getpeercert(binary_form=True))
