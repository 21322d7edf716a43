"""Secrets among the manifests."""

from datetime import datetime

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from egress_proxy.certs.client import parse_client_cert
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId
from egress_proxy.sources import feeds
from egress_proxy.sources.secrets import digest_secret
from tests.support.proxy import write_manifests
from tests.support.services import MARKER, reencrypt, secret
from tests.support.waiting import PATIENCE


async def test_one_edit_that_renames_a_secret_leaves_no_gap(tmp_path, nursery):
    def put(*change):
        facts.put(*change)
        problems.extend(filter(None, map(facts.problem, facts.table)))

    def write(name):
        alias = reencrypt("shop/pay", credentials=name)
        return write_manifests(tmp_path / "all.yaml", alias, secret(f"shop/{name}", Key=MARKER))

    facts, problems = Facts(["cluster.local"]), []
    [source] = feeds.from_files(write("first"), put)
    nursery.start_soon(source.run)
    await source.listed.wait()
    write("second")
    with trio.fail_after(PATIENCE):
        while list(facts.secrets) != [AliasId("shop", "second")]:
            await trio.sleep(0.05)
    assert not problems


def test_a_key_that_would_hold_up_every_tenant_is_refused():
    p, q = (1 << 16384) - 1, (1 << 16384) - 3
    numbers = rsa.RSAPrivateNumbers(p, q, 3, 3, 3, 3, rsa.RSAPublicNumbers(65537, p * q))
    key = numbers.private_key(unsafe_skip_rsa_key_validation=True)
    name, now = x509.Name([]), datetime.now()
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now)
    certificate = draft.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    data = {
        "tls.crt": certificate.public_bytes(pem.Encoding.PEM),
        "tls.key": key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()),
    }
    with pytest.raises(ValueError, match="more than 4096 bits"):
        parse_client_cert(data)


@pytest.mark.parametrize(
    "value", ["Bearer", "Bearer ", "bearer\n", "Basic Og==", "Bearer $TOKEN", "${API_KEY}", 'Token token=""']
)
def test_a_token_that_a_shell_left_out_is_refused(value):
    read = digest_secret(AliasId("shop", "token"), secret("shop/token", Authorization=value))
    assert read.credentials.cause.startswith("has no token in 'Authorization'")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("auth", "digest", "has a bad egress-proxy/auth"),
        ("host", "a.test", "has the unknown annotation 'egress-proxy/host'"),
        ("pass-cookies", "yes please", "has a bad egress-proxy/pass-cookies"),
        ("hosts", "a.test:99999", "has a bad egress-proxy/hosts"),
    ],
)
def test_an_annotation_that_would_be_ignored_is_refused(key, value, cause):
    (manifest := secret("shop/token", Key=MARKER))["metadata"]["annotations"][f"egress-proxy/{key}"] = value
    assert digest_secret(AliasId("shop", "token"), manifest).credentials.cause.startswith(cause)
