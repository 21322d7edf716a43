"""Who may use whose alias. Pods in `shop` call; the policy lets `bank` export to it, and not `vault`."""

import json
from itertools import product

import pytest

from tests.cluster.support.kube import Failed, apply, kubectl, manifest, named, wait_for, wait_for_reason
from tests.cluster.support.pods import Client, make_namespace
from tests.cluster.support.release import RAMP, pods, tls_port

# An alias named `open` lists shop in allow-namespaces; one named `closed` lists another namespace.
OWNED = ["vault/closed", "vault/open", "bank/closed", "bank/open"]
WAYS = ["dials", "imports", "neither"]


def imported(path):
    return f"shop/{path.replace('/', '-')}"


@pytest.fixture(scope="module", autouse=True)
def aliases(release, client):
    make_namespace("bank")
    make_namespace("vault")
    apply(
        *(release.alias(it, allow_namespaces="shop" if it.endswith("open") else "outside") for it in OWNED),
        *(release.alias(imported(it), target=release.name(it)) for it in OWNED),
    )
    client.reach(release.name(imported(OWNED[-1])))


@pytest.fixture(scope="module")
def served(release, client):
    """Tries each way to each alias at each ramp. Gives those that work, or None while the ramps differ."""
    ramps = [{"address": ramp["status"]["podIP"], "port": tls_port(ramp)} for ramp in pods(RAMP)]
    cases = list(product(OWNED, WAYS))

    def name(path, way):
        """A consumer that has not asked for the alias does not find it among its own."""
        return release.name({"dials": path, "imports": imported(path)}.get(way, f"shop/{path.split('/')[1]}"))

    def served():
        found = []
        for ramp in ramps:
            absent, *replies = client.each(
                [{"name": it, **ramp} for it in [release.name("bank/absent"), *(name(*it) for it in cases)]]
            )
            assert "UNRECOGNIZED_NAME" in absent["error"]
            assert [reply for reply in replies if reply["status"] != 200 and reply != absent] == []
            found.append({case for case, reply in zip(cases, replies, strict=True) if reply["status"] == 200})
        return found[0] if all(each == found[0] for each in found) else None

    return served


def test_owner_consumer_and_policy_must_all_agree(release, served):
    def expect(*paths):
        wanted = set(product(paths, ["dials", "imports"]))
        wait_for(lambda: served() == wanted, f"every ramp to serve just {wanted}")

    expect("bank/open")
    for path in OWNED:
        wait_for_reason(imported(path), "Ready" if path == "bank/open" else "NotGranted")
    with release.changed(policy=release.values["policy"] | {"crossNamespace": "granted"}):
        expect("bank/open", "vault/open")
        release.upgrade(policy=release.values["policy"] | {"crossNamespace": "never"})
        expect()
    expect("bank/open")


def test_two_namespaces_each_have_their_own_db(release, client, remote):
    ports = {"shop": remote.port, "bank": remote.other_port}
    apply(*(release.alias(f"{namespace}/db", {80: port, 443: port}) for namespace, port in ports.items()))
    teller = Client("bank/teller")
    for caller, own, other in (client, "shop", "bank"), (teller, "bank", "shop"):
        for reply in caller.reach("db", port=80, tls=False), caller.reach(release.name(f"{own}/db")):
            assert json.loads(reply["body"])["host"] == f"{remote.host}:{ports[own]}"
        assert "UNRECOGNIZED_NAME" in caller.get(release.name(f"{other}/db"))["error"]
    kubectl("delete", *named("pod", teller.path), "--wait=false")


def explain(name, pod):
    return kubectl("exec", *named("deployment", RAMP), "--", "egress-proxy", "explain", name, "--from", pod)


def test_explain_in_a_ramp_needs_no_flags(client, pay):
    *steps, _, result = explain(pay, client.path).splitlines()
    names = ["dns", "alias", "port", "caller", "policy", "addresses", "certificate", "trust"]
    assert [step.split()[:2] for step in steps] == [["ok", name] for name in names]
    assert f"{client.address} is shop/client" in steps[3]
    assert result == "result: ok"


def test_explain_names_the_missing_consent(client):
    with pytest.raises(Failed, match=r"result: denied\nTo mend: add shop to .*allow-namespaces"):
        explain("closed.bank.svc", client.path)


def test_only_a_pod_with_the_right_that_prometheus_has_reads_the_metrics(client):
    make_namespace("scrapers")
    rule = {"nonResourceURLs": ["/metrics"], "verbs": ["get"]}
    rbac = "rbac.authorization.k8s.io/v1"
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "scrapers"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "scrapers", "name": "default"}],
    }
    apply(
        manifest("ClusterRole", "scrapers", rbac, rules=[rule]),
        manifest("ClusterRoleBinding", "scrapers", rbac, **binding),
    )
    try:
        prometheus = Client("scrapers/prometheus", trust=False)
        for ramp in pods(RAMP):
            assert client.scrape(ramp)["status"] == 403
            assert "egress_proxy_aliases" in prometheus.scrape(ramp)["body"]
    finally:
        kubectl("delete", "clusterrole,clusterrolebinding", "scrapers")
