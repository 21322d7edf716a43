"""The connection to a real API server: which CAs it accepts, and how it waits out a 429."""

import ipaddress
import json
import socket
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
import trio
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from egress_proxy.certs.profiles import key_pem, pem
from egress_proxy.sources.cluster import api
from egress_proxy.sources.cluster.api import Api, ApiError
from egress_proxy.sources.cluster.services import SERVICES, digest_service
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.mirror import Mirror
from tests.support.api_relay import ApiRelay
from tests.support.control_plane import ControlPlane
from tests.support.services import core, service


class BareCa:
    """It has no key usage, like MicroK8s's, and no key identifier, like an old EKS cluster's."""

    def __init__(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.cert_pem = trustme.Blob(self._sign("CN=cluster", self._key, x509.BasicConstraints(True, None)))

    def issue_cert(self, address):
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
        return trustme.LeafCert(key_pem(key), self._sign("CN=server", key, names), [])

    def _sign(self, subject, key, extension):
        names = map(x509.Name.from_rfc4514_string, ("CN=cluster", subject))
        dates = (datetime.now(UTC) + timedelta(days=days) for days in (-1, 1))
        builder = x509.CertificateBuilder(*names, key.public_key(), x509.random_serial_number(), *dates)
        return pem(builder.add_extension(extension, critical=True).sign(self._key, hashes.SHA256()))


@pytest.fixture(scope="module")
def cluster(lab):
    return lab.add(ControlPlane(lab.folder, ca=BareCa())).start()


@pytest.fixture
def relay(lab, cluster, tmp_path):
    return lab.add(ApiRelay(cluster, tmp_path))


def version(cluster, folder, **changes):
    """Asks with these changes to the kubeconfig's cluster."""
    config = json.loads(cluster.kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= {key.replace("_", "-"): value for key, value in changes.items()}
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    return Api(path).request("GET", "/version", None, {})


def test_a_ca_with_no_key_usage_and_no_key_identifier_is_accepted(cluster, tmp_path):
    """Python refuses it by default since 3.13."""
    assert version(cluster, tmp_path)["major"] == "1"


def test_the_chain_is_verified(cluster, tmp_path):
    BareCa().cert_pem.write_to_path(other := tmp_path / "other.crt")  # of the same name
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        version(cluster, tmp_path, certificate_authority=str(other))


def test_the_name_is_verified(cluster, tmp_path):
    with pytest.raises(ApiError, match="mismatch"):
        version(cluster, tmp_path, tls_server_name="other.test")


def test_a_pooled_connection_is_reused_and_has_keepalive(cluster, monkeypatch):
    made, connect = [], socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda it, to: (made.append(it.dup()), connect(it, to)))
    client = Api(cluster.kubeconfig)
    for _ in range(2):
        client.request("GET", "/version", None, {})
    [pooled] = made
    with pooled:
        assert pooled.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert pooled.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30


async def test_a_throttled_list_goes_on_from_its_page_and_a_watch_from_its_place(
    cluster, relay, nursery, monkeypatch
):
    monkeypatch.setattr("egress_proxy.sources.cluster.watch.FIRST_PAGES", 1)
    monkeypatch.setattr("egress_proxy.sources.cluster.watch.GAP", 20)
    relay.throttles = lambda *request: relay.requests.count(request) == 1
    cluster.create(service("shop/first"))
    cluster.create(service("shop/second"))
    mirror = Mirror(lambda *_: None)
    nursery.start_soon((watch := Watch(Api(relay.kubeconfig), SERVICES, digest_service, mirror, page=2)).run)
    with trio.fail_after(20):
        await watch.listed.wait()
        cluster.create(service("shop/third"))
        while ("shop", "third") not in mirror.known:
            assert watch.up
            await trio.sleep(0.05)
    assert list(Counter(relay.requests).values()) == [2, 2, 2]  # two pages, and the watch


async def test_a_throttled_write_waits_as_long_as_it_is_told(cluster, relay, autojump_clock):
    autojump_clock.autojump_threshold = 0.3
    relay.throttles = lambda *_: len(relay.requests) <= 2
    manifest = core("ConfigMap", "default/written")
    await Api(relay.kubeconfig).call("POST", "/api/v1/namespaces/default/configmaps", manifest)
    assert cluster.get(manifest)
    assert 2 <= trio.current_time() <= 2.4


def test_endless_throttling_is_an_error_in_the_end(relay, monkeypatch):
    monkeypatch.setattr(api, "THROTTLED", 1)
    relay.throttles = lambda *_: True
    with pytest.raises(ApiError, match="429 Too many requests"):
        Api(relay.kubeconfig).request("GET", "/version", None, {})
    assert len(relay.requests) == 2


def test_a_kubeconfigs_as_is_obeyed(cluster, tmp_path):
    config = json.loads(cluster.kubeconfig.read_text())
    acting = {"as": "zoë", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"x.test/k": ["c", "d"]}}
    config["users"][0]["user"] |= acting
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    client = Api(path)
    review = client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}, {})
    assert review["status"]["userInfo"] == {
        "username": "zoë",
        "uid": "7",
        "groups": ["a", "b", "system:authenticated"],
        "extra": {"x.test/k": ["c", "d"]},
    }
    with pytest.raises(ApiError, match="403"):
        client.request("GET", SERVICES, None, {})
