"""A leaf is replaced before it expires, and open connections do not notice."""

import random
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.support.clients import connect_tls, tls_context
from tests.support.messages import head, request
from tests.support.proxy import run
from tests.support.remotes import HttpRemote, Remote
from tests.support.services import reencrypt
from tests.support.waiting import wait_for


def shorten_intermediate(ca, seconds):
    """No leaf outlives its issuer, so this brings a leaf's half life within a test's reach."""
    old = x509.load_pem_x509_certificate((ca / "tls.crt").read_bytes())
    end = datetime.now(UTC) + timedelta(seconds=seconds)
    builder = x509.CertificateBuilder(
        old.issuer, old.subject, old.public_key(), old.serial_number, old.not_valid_before_utc, end
    )
    for extension in old.extensions:
        builder = builder.add_extension(extension.value, extension.critical)
    root_key = serialization.load_pem_private_key((ca / "offline/root.key").read_bytes(), None)
    new = builder.sign(root_key, hashes.SHA256())
    (ca / "tls.crt").write_bytes(new.public_bytes(serialization.Encoding.PEM))


def test_a_download_is_untouched_while_leaves_are_renewed(lab, tmp_path):
    body = random.Random(0).randbytes(60_000)
    source, site = lab.add(Remote()), lab.add(HttpRemote())
    ca = tmp_path / "ca"
    assert run("ca", "init", ca).returncode == 0
    context = tls_context(ca / "ca.crt")
    shorten_intermediate(ca, 16)
    aliases = reencrypt("shop/download", {443: source.port}), reencrypt("shop/other", {443: site.port})
    proxy = lab.serve(*aliases, flags=["--ca-dir", ca])

    def leaf():
        with connect_tls(proxy, "other.shop.svc", context=context) as client:
            return client.tls.getpeercert(binary_form=True)

    with connect_tls(proxy, "download.shop.svc", context=context) as client:
        client.send(request("download.shop.svc"))
        (server := source.accept()).read_head()
        server.send(head("HTTP/1.1 200 OK", f"Content-Length: {len(body)}") + body[:30_000])
        client.read_head()

        first = leaf()
        wait_for(lambda: leaf() != first, "a new leaf")

        server.send(body[30_000:])
        assert client.read(len(body)) == body
