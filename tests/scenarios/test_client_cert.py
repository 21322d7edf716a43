"""The ramp presents a client certificate, and never lends one alias's identity to another."""

import ssl
import subprocess

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.support.clients import connect_tls, curl, refusal
from tests.support.messages import get, read_message, request
from tests.support.programs import need
from tests.support.proxy import run, write_manifests
from tests.support.remotes import Remote
from tests.support.servers import free_port, start, start_nginx
from tests.support.services import reencrypt, secret, tls_secret
from tests.support.tenants import CALLERS, cut_off, opened
from tests.support.waiting import wait_for

VENDOR_CA = trustme.CA()
NGINX = """server {
  listen 127.0.0.1:%d ssl http2;
  ssl_protocols %s; ssl_session_cache shared:s%d:1m;
  ssl_verify_client on; ssl_client_certificate vendor.pem; keepalive_requests 1000000;
  return 200 "$ssl_client_s_dn $connection $ssl_session_reused";
}"""


def identity(name, holder, **options):
    return tls_secret(f"shop/{name}", VENDOR_CA.issue_cert(f"{holder}.test", common_name=holder, **options))


def vendor(lab, version="TLSv1.3"):
    VENDOR_CA.cert_pem.write_to_path(lab.folder / "vendor.pem")
    return start_nginx(lab, port := free_port(), NGINX % (port, version, port))


def seen(body):
    """Whose certificate nginx saw, on which connection, and whether that resumed a session."""
    subject, connection, reused = body.rsplit(" ", 2)
    return subject.split(",")[0].removeprefix("CN="), connection, reused == "r"


@pytest.mark.parametrize("version", ["TLSv1.2", "TLSv1.3"])
@pytest.mark.parametrize("pool", ["true", "false"])
def test_two_aliases_for_one_remote_share_no_session_and_no_connection(lab, version, pool):
    ports = {443: vendor(lab, version)}
    aliases = [reencrypt(f"shop/{name}", ports, client_cert=name, pool=pool) for name in "ab"]
    secrets = identity("a", "a"), identity("b", "b", key_type=trustme.KeyType.RSA)
    policy = write_manifests(lab.folder / "callers.yaml", CALLERS)
    with lab.serve(*aliases, reencrypt("shop/none", ports), *secrets, flags=["--policy", policy]) as proxy:
        calls = {"a": [], "b": []}
        for name in "ab" * 3:
            result = curl(proxy, f"https://{name}.shop.svc", "--http1.1")
            calls[name].append(seen(result.stdout))
            proxy.logged(result)
            assert "No required SSL certificate" in curl(proxy, "https://none.shop.svc").stdout
    for name, each in calls.items():
        holders, connections, resumed = zip(*each, strict=True)
        assert set(holders) == {name}
        assert len(set(connections)) == 1 if pool == "true" else resumed == (False, True, True)


def test_a_renewal_fails_no_request_and_moves_open_connections(lab):
    port = vendor(lab)
    alias = reencrypt("shop/pay", {443: port, 80: port}, client_cert="cert")
    with lab.serve(alias, identity("cert", "old")) as proxy:
        with opened(proxy, None, "pay.shop.svc") as client:
            opened(proxy, None, "pay.shop.svc").close()  # which leaves one in the pool
            write_manifests(proxy.folder / "aliases.yaml", alias, identity("cert", "new"))
            wait_for(lambda: seen(get(client, "pay.shop.svc").body.decode())[0] == "new")
        for version in "--http1.1", "--http2":
            assert seen(curl(proxy, "https://pay.shop.svc", version).stdout)[0] == "new"
        assert {line["result"] for line in proxy.access_log()} == {"ok"}


def test_an_opaque_stream_outlives_a_renewal_but_not_the_secret(lab):
    remote = lab.add(Remote())
    remote.context.verify_mode = ssl.CERT_REQUIRED
    VENDOR_CA.configure_trust(remote.context)
    alias = reencrypt("shop/mq", {443: remote.port}, app_protocol="amqp", client_cert="cert")
    with lab.serve(alias, identity("cert", "old")) as proxy:
        client, server = connect_tls(proxy, "mq.shop.svc"), remote.accept()
        write_manifests(proxy.folder / "aliases.yaml", alias, identity("cert", "new"))
        proxy.wait_for_event("aliases loaded", 2)
        client.send(b"still here")
        assert server.read(10) == b"still here"
        write_manifests(proxy.folder / "aliases.yaml", alias)
        assert cut_off(proxy, client)["result"] == "bad_alias"


@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
def test_a_certificate_that_the_remote_rejects_is_named_in_the_log(lab, version):
    VENDOR_CA.cert_pem.write_to_path(lab.folder / "vendor.pem")
    flags = [
        "-cert",
        "remote.pem",
        "-Verify",
        "2",
        "-verify_return_error",
        "-CAfile",
        "vendor.pem",
        "-www",
        "-quiet",
    ]
    start(lab, port := free_port(), "openssl", "s_server", "-accept", f"127.0.0.1:{port}", version, *flags)
    stranger = tls_secret("shop/cert", trustme.CA().issue_cert("stranger.test"))
    with lab.serve(reencrypt("shop/pay", {80: port}, client_cert="cert"), stranger) as proxy:
        line = proxy.logged(result := curl(proxy, "http://pay.shop.svc"))
    assert (line["result"], "egress-proxy/client-cert" in line["detail"]) == ("connect_failed", True), line
    assert "could not be reached" in result.stdout


def locked(certificate):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*form, serialization.BestAvailableEncryption(b"passphrase")).decode()


def test_a_secret_that_is_no_identity_says_why(lab, tmp_path):
    one, other = VENDOR_CA.issue_cert("one.test"), VENDOR_CA.issue_cert("other.test")
    crt, key = (tls_secret("shop/cert", one)["stringData"][name] for name in ("tls.crt", "tls.key"))
    cases = {
        "does not match": tls_secret("shop/s0", one, key_of=other),
        "has no tls.key": secret("shop/s1", tls_crt=crt),
        "no PEM certificate": secret("shop/s2", tls_crt=key, tls_key=crt),
        "passphrase": secret("shop/s3", tls_crt=crt, tls_key=locked(one)),
        "does not list remote.test": tls_secret("shop/s4", one, hosts="*.remote.test"),
    }
    aliases = [reencrypt(f"shop/s{number}", client_cert=f"s{number}") for number in range(len(cases))]
    with lab.serve(*aliases, *cases.values()) as proxy:
        for number, words in enumerate(cases):
            line = refusal(proxy, f"s{number}.shop.svc")
            assert (line["result"], words in line["detail"], "kubectl" in line["detail"]) == (
                "bad_alias",
                True,
                True,
            )
            assert words in proxy.wait_for_event("bad alias", alias=f"shop/s{number}")["cause"]

    windows = secret(
        "shop/cert", tls_crt="\ufeff" + crt.replace("\n", "\r\n"), tls_key=f"Bag Attributes\n{key}"
    )
    file = write_manifests(tmp_path / "all.yaml", reencrypt("shop/pay", client_cert="cert"), windows)
    assert run("check", file).returncode == 0


def test_it_is_presented_when_the_remote_asks_after_the_handshake(lab):
    remote = lab.add(Remote())
    remote.context.verify_mode, remote.context.post_handshake_auth = ssl.CERT_REQUIRED, True
    VENDOR_CA.configure_trust(remote.context)
    alias = reencrypt("shop/pay", {443: remote.port}, client_cert="cert")
    with lab.serve(alias, identity("cert", "late")) as proxy, connect_tls(proxy, "pay.shop.svc") as client:
        client.send(request("pay.shop.svc"))
        read_message(server := remote.accept())
        server.tls.verify_client_post_handshake()
        server.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        assert read_message(client).status == 100
        client.send(request("pay.shop.svc"))
        read_message(server)
        assert (("commonName", "late"),) in server.tls.getpeercert()["subject"]


def test_an_rsa_pss_key_is_presented(lab, tmp_path):
    make = "req -x509 -newkey rsa-pss -pkeyopt rsa_keygen_bits:2048 -nodes -subj /CN=pss -keyout key -out crt"
    subprocess.run([need("openssl"), *make.split()], cwd=tmp_path, capture_output=True, check=True)
    crt, key = ((tmp_path / name).read_text() for name in ("crt", "key"))
    remote = lab.add(Remote())
    remote.context.verify_mode = ssl.CERT_REQUIRED
    remote.context.load_verify_locations(cadata=crt)
    alias = reencrypt("shop/pay", {443: remote.port}, client_cert="cert")
    windows = secret("shop/cert", tls_crt=crt, tls_key=key.replace("\n", "\r\n"))
    with lab.serve(alias, windows) as proxy, connect_tls(proxy, "pay.shop.svc") as client:
        client.send(request("pay.shop.svc"))
        assert remote.accept().tls.getpeercert()["subject"] == ((("commonName", "pss"),),)
