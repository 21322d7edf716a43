"""The ConfigMap through which Pods trust the CA."""

import subprocess
from base64 import b64decode
from contextlib import contextmanager

import pytest
from cryptography.hazmat.primitives.serialization import pkcs12
from structlog.testing import capture_logs

from egress_proxy.certs.authority import Authority
from egress_proxy.controller import trust
from egress_proxy.sources.cluster.api import Api
from tests.support.authorities import certificates, published, stored, trust_map
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*serial number")  # of a few public roots


@pytest.fixture(scope="module", autouse=True)
def replicas(lab, cluster):
    """Two replicas, each of which salts its trust store differently."""
    both = [lab.control(cluster, "--trust-selector=trust in (yes,ja)", wait=False) for _ in range(2)]
    for replica in both:
        replica.wait_for_event("ready")
    return both


@pytest.fixture(scope="module")
def root(cluster, replicas):
    return stored(cluster)["ca.crt"]


@pytest.fixture
def select(cluster, root):
    def select(namespace):
        cluster.namespace(namespace, {"trust": "yes"})
        wait_for(lambda: published(cluster, namespace) == root, f"the root in {namespace}")
        return cluster.get(trust_map(namespace))

    return select


def test_it_holds_our_root_alone_and_with_the_public_ones(select, root):
    config_map = select("trusting")
    assert set(config_map["data"]) == {"ca.crt", "bundle.crt"}
    assert "PRIVATE" not in str(config_map["data"])
    bundle = certificates(config_map["data"]["bundle.crt"].encode())
    assert certificates(root)[0] in bundle
    assert any("ISRG Root X1" in each.subject.rfc4514_string() for each in bundle)
    store = pkcs12.load_pkcs12(b64decode(config_map["binaryData"]["truststore.p12"]), None)
    assert (store.key, {each.certificate for each in store.additional_certs}) == (None, set(bundle))


def test_openssl_finds_our_root_in_the_folder(select, root, tmp_path):
    """As git does, by GIT_SSL_CAPATH."""
    for name, content in select("hashed")["binaryData"].items():
        (tmp_path / name).write_bytes(b64decode(content))
    verify = "openssl", "verify", "-no-CAfile", "-no-CAstore", "-CApath", tmp_path
    assert subprocess.check_output(verify, input=root) == b"stdin: OK\n"


def test_the_ramps_namespace_gets_it_whatever_the_selector(cluster, root):
    wait_for(lambda: published(cluster, "egress-system") == root, "the root")


def test_it_leaves_a_namespace_that_stops_matching_and_touches_no_other(cluster, select):
    cluster.namespace("unselected")
    theirs = cluster.create(trust_map("independent") | {"data": {"ca.crt": "their own"}})
    settled = select("settled")
    select("leaving")
    cluster.namespace("leaving", {"trust": "no"})
    wait_for(lambda: not cluster.get(trust_map("leaving")), "its removal")
    select("leaving")
    assert cluster.get(trust_map("unselected")) is None
    assert cluster.get(theirs) == theirs
    version = cluster.get(settled)["metadata"]["resourceVersion"]
    assert version == settled["metadata"]["resourceVersion"]


DAMAGE = {
    "edited": {"data": {"ca.crt": "words"}},
    "thinned": {"data": {"bundle.crt": None}},
    "emptied": {"binaryData": {"truststore.p12": ""}},
    "deleted": None,
}


def test_damage_is_repaired(cluster, select):
    def content(config_map):
        return config_map and (config_map["data"], len(config_map["binaryData"]["truststore.p12"]))

    good = {name: select(name) for name in DAMAGE}
    for _ in range(3):  # until both replicas have had a turn
        for name, changes in DAMAGE.items():
            cluster.patch(good[name], changes) if changes else cluster.delete(good[name])
        for name, config_map in good.items():
            wait_for(
                lambda it=config_map: content(cluster.get(it)) == content(it), f"the {name} one's repair"
            )


@pytest.mark.parametrize("name", ["frozen", "frozen-and-edited"])
def test_an_immutable_one_is_replaced(cluster, select, root, name):
    before = select(name)
    cluster.patch(before, {"immutable": True} | (DAMAGE["edited"] if "edited" in name else {}))
    wait_for(lambda: (now := cluster.get(before)) and not now.get("immutable"), "a new one")
    assert published(cluster, name) == root


@contextmanager
def refusing(cluster, namespace):
    """A 403 for each new ConfigMap, as from a namespace that GKE Autopilot manages."""
    group, metadata = "/apis/admissionregistration.k8s.io/v1", {"name": namespace}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}
    check = {"expression": f"request.namespace != '{namespace}'", "reason": "Forbidden", "message": "managed"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    binding = {"policyName": namespace, "validationActions": ["Deny"]}
    cluster.expect("POST", f"{group}/validatingadmissionpolicies", {"metadata": metadata, "spec": policy})
    cluster.expect(
        "POST", f"{group}/validatingadmissionpolicybindings", {"metadata": metadata, "spec": binding}
    )
    trial = f"/api/v1/namespaces/{namespace}/configmaps?dryRun=All", {"metadata": metadata}
    wait_for(lambda: cluster.call("POST", *trial)[0] == 403, "the policy")
    yield
    cluster.expect("DELETE", f"{group}/validatingadmissionpolicybindings/{namespace}")


def test_an_immutable_one_stays_until_a_new_one_would_be_admitted(cluster, select, replicas):
    before = select("guarded")
    with refusing(cluster, "guarded"):
        frozen = cluster.patch(before, {"immutable": True})
        for replica in replicas:
            assert (
                "managed" in replica.wait_for_event("trust ConfigMap not written", object="guarded")["cause"]
            )
        assert cluster.get(before) == frozen
    wait_for(lambda: (now := cluster.get(before)) and not now.get("immutable"), "a new one")


async def test_a_refusal_is_logged_once_and_tried_ever_more_seldom(cluster, root):
    cluster.namespace("managed", {"managed": "yes"})
    publisher = trust.TrustPublisher(Api(cluster.kubeconfig), "managed", "managed")
    publisher.publish(Authority.load(stored(cluster)))
    with refusing(cluster, "managed"), capture_logs() as logged:
        pauses = [await publisher._publish("managed") for _ in range(13)]
    assert pauses == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 1800, 1800]
    assert [(line["event"], line["object"]) for line in logged] == [
        ("trust ConfigMap not written", "managed")
    ]
