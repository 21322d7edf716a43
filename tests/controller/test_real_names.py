"""The controller's part in interception: the roots, who is given them, and what the signer refuses."""

import pytest

from tests.support.authorities import certificates, published, secret, stored, trusting
from tests.support.clients import connect_tls, refusal
from tests.support.csrs import ask, decision
from tests.support.messages import get
from tests.support.services import RAMP, reencrypt, service
from tests.support.waiting import wait_for

HOST, IDLE, SECRET = "api.remote.test", "idle.remote.test", "egress-proxy-real-names"
LISTED = f"--intercept-hosts={HOST},{IDLE},*.cdn.remote.test"


@pytest.fixture(scope="module")
def vendor(cluster, remote):
    for name in "importer", "stranger", "ungranted":
        cluster.namespace(name)
    settings = {"target": HOST, "intercept": "true", "allow_namespaces": "importer, stranger"}
    exported = "vendor.shop.svc.cluster.local"
    made = [
        cluster.create(reencrypt("shop/vendor", {443: remote.port}, RAMP, **settings)),
        cluster.create(service("importer/vendor", None, RAMP, target=exported, intercept="true")),
        cluster.create(service("stranger/vendor", None, RAMP, target=exported)),
        cluster.create(service("ungranted/vendor", None, RAMP, target=exported, intercept="true")),
    ]
    yield made[0]
    for each in made:
        cluster.delete(each)


@pytest.fixture(scope="module")
def ramp(start_ramp):
    return start_ramp()


def condition(cluster, alias, reason):
    def reached():
        found = cluster.get(alias)["status"].get("conditions", [{}])[0]
        return found.get("reason") == reason and found["message"]

    return wait_for(reached, reason)


def root_count(cluster, namespace):
    return len(certificates(wait_for(lambda: published(cluster, namespace), "its ConfigMap")))


def served(cluster, ramp):
    wait_for(lambda: ramp.metric("aliases", state="bad") == 1, "the ramp to hear")  # the ungranted import
    with connect_tls(ramp, HOST, context=trusting(published(cluster, "shop"))) as client:
        return get(client, HOST).status


def test_it_is_not_ready_until_its_root_is_published(lab, cluster, vendor):
    with lab.control(cluster, LISTED, "--trust-selector=kubernetes.io/metadata.name!=shop"):
        wait_for(lambda: "trust selector" in condition(cluster, vendor, "RootNotPublished"), "the cause")


def test_two_controllers_make_one_root_and_only_consumers_get_it(lab, cluster, vendor, ramp):
    cluster.delete(secret(SECRET))
    with lab.control(cluster, LISTED, wait=False) as one, lab.control(cluster, LISTED) as other:
        assert "must restart" in condition(cluster, vendor, "Ready")
        assert served(cluster, ramp) == 200
        wait_for(lambda: root_count(cluster, "importer") == 2, "the import's root")
        assert [root_count(cluster, name) for name in ("stranger", "ungranted", "egress-system")] == [1] * 3
        writes = [line["made"] for each in (one, other) for line in each.events("real names' roots")]
        assert writes == [[HOST, IDLE]]
        assert other.metric("ca_expiry_timestamp_seconds", tier="real-name")
    assert set(stored(cluster)) == {"ca.crt", "tls.crt", "tls.key"}


def test_the_signer_gives_only_what_is_listed_and_intercepted(lab, cluster, vendor, ramp_account):
    cases = {
        (HOST,): "LiveAlias",
        ("other.remote.test",): "BadRequest",
        (f"below.{HOST}",): "BadRequest",
        ("*.cdn.remote.test",): "BadRequest",
        (HOST, "vendor.shop.svc"): "BadRequest",
        (IDLE,): "NotAnAlias",
        ("eu.cdn.remote.test",): "NotAnAlias",
    }
    with lab.control(cluster, LISTED):
        asked = {names: ask(cluster, ramp_account, *names) for names in cases}
        assert {names: decision(cluster, each)[0]["reason"] for names, each in asked.items()} == cases


def test_off_the_list_its_root_is_withdrawn_and_back_on_it_is_new(lab, cluster, vendor, ramp):
    before = stored(cluster, SECRET)
    with lab.control(cluster):
        assert "is not listed" in condition(cluster, vendor, "BadAlias")
        wait_for(lambda: root_count(cluster, "shop") == 1, "the root to go")
        wait_for(lambda: not cluster.get(secret(SECRET)).get("data"), "its key to go")
        wait_for(lambda: ramp.metric("aliases", state="bad") == 4, "the ramp to hear")
        (ramp.folder / "roots.pem").write_bytes(published(cluster, "shop"))
        assert refusal(ramp, HOST)["result"] == "bad_alias"
    with lab.control(cluster, LISTED):
        condition(cluster, vendor, "Ready")
        assert (served(cluster, ramp), stored(cluster, SECRET)[HOST] == before[HOST]) == (200, False)
        cluster.patch(vendor, {"metadata": {"annotations": {"egress-proxy/intercept": None}}})
        wait_for(
            lambda: root_count(cluster, "shop") == root_count(cluster, "importer") == 1, "the roots to go"
        )
