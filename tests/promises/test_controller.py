"""Against a real API server: the releases' CA Secrets, and what the other processes offer."""

import http.client
import json
from base64 import b64decode
from contextlib import closing

import pytest
import trustme
import yaml

from tests.promises.released import RELEASES, STORED, lost, offered
from tests.promises.reports import lost_from
from tests.support.authorities import ca, certificates, published, served_leaf, stored, trusting
from tests.support.control_plane import ControlPlane
from tests.support.csrs import ASKING
from tests.support.proxy import Proxy
from tests.support.services import RAMP, core, reencrypt, service
from tests.support.tenants import pod, visit
from tests.support.waiting import PATIENCE, wait_for

NAMES = offered("cluster")
WEBHOOK_CA = trustme.CA()


def released_secret(stage, release=RELEASES[0]):
    return yaml.safe_load((STORED / release / f"test-only-ca/secret-{stage}.yaml").read_text())


def files_of(secret):
    return {name: b64decode(text) for name, text in secret["data"].items()}


@pytest.fixture(scope="module")
def cluster(lab, remote):
    (folder := lab.folder / "cluster").mkdir()
    cluster = lab.add(ControlPlane(folder)).start()
    ports = [{"name": f"port-{port}", "port": port} for port in (80, 443)]
    ports.append({"name": "connect", "port": 3128})
    cluster.create(core("Service", "egress-system/egress-proxy", spec={"ports": ports}))
    cluster.create(released_secret("made"))
    for name in "pay", *(f"rotated-{number}" for number in range(len(RELEASES))):
        cluster.create(
            reencrypt(f"shop/{name}", {443: remote.port, 80: remote.port}, RAMP, target="remote.test")
        )
    return cluster


@pytest.fixture(scope="module")
def controller(lab, cluster):
    flags = "--external-webhook", "--webhook-secret=kept", "--dns-configmap=kube-system/steering"
    return lab.control(cluster, *flags)


@pytest.fixture(scope="module")
def webhook(lab, cluster, controller):
    return lab.admit(cluster, WEBHOOK_CA)


@pytest.fixture(scope="module")
def ramp(lab, cluster, controller):
    """Under the stored policy, with leaves from the controller."""
    rules = [("", resource, "get list watch") for resource in ("services", "pods", "configmaps")]
    account = cluster.account("egress-system", "egress-proxy", *rules, ASKING)
    source = ["--kubeconfig", account.kubeconfig, "--policy", STORED / RELEASES[0] / "policy.yaml"]
    return lab.serve(source=source, own_ca=False)


def test_the_secret_signs_is_published_and_is_left_as_it_was(cluster, ramp):
    files = files_of(released_secret("made"))
    served_leaf(ramp, "pay", files["ca.crt"]).verify_directly_issued_by(certificates(files["tls.crt"])[0])
    assert wait_for(lambda: published(cluster, "shop"), "the root") == files["ca.crt"]
    assert files.items() <= stored(cluster).items()


def test_the_stored_policy_still_requires_links(cluster, ramp):
    cluster.run(pod("shop/linked", {"links": "pay"}), "127.8.0.1")
    cluster.run(pod("shop/unlinked"), "127.8.0.2")
    lines = [visit(ramp, source, "pay.shop.svc") for source in ("127.8.0.1", "127.8.0.2")]
    assert [(line["caller_pod"], line["result"]) for line in lines] == [
        ("linked", "ok"),
        ("unlinked", "denied"),
    ]


def review(webhook, manifest, annotations):
    """The webhook's answer about an object in shop."""
    address = webhook.wait_for_event("webhook listening")["address"]
    context = trusting(WEBHOOK_CA.cert_pem.bytes())
    manifest["metadata"]["annotations"] = annotations
    request = {"uid": "1", "operation": "CREATE", "namespace": "shop", "object": manifest}
    body = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    with closing(http.client.HTTPSConnection(address, context=context, timeout=PATIENCE)) as connection:
        connection.request("POST", NAMES["webhook routes"][manifest["kind"]], json.dumps(body))
        reply = connection.getresponse()
        assert reply.status == 200
        return json.load(reply)["response"]


def injected(webhook, annotations):
    """The variables that such a Pod gets."""
    answer = review(webhook, pod("shop/web"), annotations)
    assert (answer["allowed"], answer.get("warnings") or []) == (True, [])
    changes = [it for it in json.loads(b64decode(answer["patch"])) if it["path"].endswith("/env")]
    return {each["name"]: each["value"] for change in changes for each in change["value"]}


def test_the_pod_annotations_and_the_variables_that_they_give(webhook):
    assert lost(NAMES["injected variables"], injected(webhook, NAMES["admitted pod"])) == []
    assert injected(webhook, NAMES["skipped pod"]) == {}
    assert review(webhook, pod("shop/web"), NAMES["refused pod"])["allowed"] is False


def test_the_proxy_variables(webhook):
    variables = injected(webhook, NAMES["proxied pod"])
    assert (lost(NAMES["proxy variables"], variables), "SSL_CERT_FILE" in variables) == ([], False)
    for name in NAMES["lists of direct names"]:
        assert lost(NAMES["direct names"], variables[name].split(",")) == []


def test_a_new_service_that_is_bad_gets_a_warning(webhook):
    answer = review(webhook, service("shop/new"), {"egress-proxy/mode": "neither"})
    assert (answer["allowed"], "neither" in answer["warnings"][0]) == (True, True)


def test_the_steering_label_and_the_condition(cluster, controller):
    cluster.namespace("steered", NAMES["steered namespace"])
    alias = cluster.create(service("steered/plain"))
    conditions = wait_for(lambda: cluster.get(alias)["status"].get("conditions"), "the condition")
    assert NAMES["condition"] in [each["type"] for each in conditions]
    snippet = core("ConfigMap", "kube-system/steering")
    wait_for(lambda: "plain" in str((cluster.get(snippet) or {}).get("data")), "the alias in the snippet")


def test_routes_metrics_and_events(controller, webhook):
    assert lost_from(controller, "controller") + lost_from(webhook, "webhook") == []


def test_the_cluster_api_agents_routes_metrics_and_events(cluster, tmp_path):
    flags = [f"--kubeconfig={cluster.kubeconfig}", "--admin=127.0.0.1:0"]
    with Proxy(tmp_path, flags, command="cluster-api") as agent:
        wait_for(agent.ready, "/readyz")
        assert lost_from(agent, "cluster-api") == []


@pytest.mark.parametrize("release", RELEASES)
def test_a_rotation_that_a_release_began_can_be_finished(cluster, ramp, release):
    """Last, because it replaces the root."""

    def publishes(roots):
        wait_for(lambda: published(cluster, "shop") and certificates(published(cluster, "shop")) == roots)

    made, added = released_secret("made", release), released_secret("added", release)
    files = files_of(added)
    old, new = certificates(files["ca.crt"])
    cluster.patch(made, made)
    publishes([old])
    cluster.patch(added, added)
    publishes([old, new])
    for step in "switch", "drop":
        ca("rotate", step, "--kubeconfig", cluster.kubeconfig)
    publishes([new])
    leaf = served_leaf(ramp, f"rotated-{RELEASES.index(release)}", published(cluster, "shop"))
    leaf.verify_directly_issued_by(certificates(files["next.crt"])[0])
