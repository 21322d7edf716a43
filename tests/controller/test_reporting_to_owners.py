"""The condition and the Events on a Service, and the snippet that steers it."""

import pytest
import trustme

from tests.support.coredns import CoreDns
from tests.support.proxy import write_manifests
from tests.support.services import RAMP, core, reencrypt, remote_cas, service
from tests.support.waiting import wait_for

POLICY = {"allowHosts": ["remote.test", "*.shaky.test", "127.0.0.9"]}
SNIPPET = core("ConfigMap", "kube-system/coredns-custom")


@pytest.fixture(scope="module")
def policies(lab):
    """One for each replica, as each Pod has its own copy."""
    return [write_manifests(lab.folder / f"policy-{number}.yaml", POLICY) for number in range(2)]


@pytest.fixture(scope="module", autouse=True)
def replicas(lab, cluster, policies):
    dns = "--dns-configmap=kube-system/coredns-custom"
    both = [lab.control(cluster, f"--policy={policy}", dns, wait=False) for policy in policies]
    for replica in both:
        replica.wait_for_event("ready")


@pytest.fixture(scope="module")
def ramp_address(cluster):
    return cluster.get(core("Service", "egress-system/egress-proxy"))["spec"]["clusterIP"]


def ramp_pointing(name, ports=None, target="remote.test", **annotations):
    return reencrypt(f"owner/{name}", ports, RAMP, target=target, **annotations)


def conditions(cluster, manifest):
    return {each["type"]: each for each in cluster.get(manifest)["status"].get("conditions", ())}


def reaches(cluster, manifest, reason):
    """Waits for the condition to have this reason or, with None, to be gone."""

    def current():
        return conditions(cluster, manifest).get("egress-proxy/Ready", {})

    wait_for(lambda: current().get("reason") == reason, f"{reason} on {manifest['metadata']['name']}")
    return current()


def events(cluster, created, count=0):
    path = f"/api/v1/events?fieldSelector=involvedObject.uid={created['metadata']['uid']}"
    wait_for(lambda: len(cluster.expect("GET", path)["items"]) >= count, "the Events")
    items = sorted(
        cluster.expect("GET", path)["items"], key=lambda it: int(it["metadata"]["resourceVersion"])
    )
    return [(each["type"], each["reason"]) for each in items]


def annotate(cluster, manifest, **values):
    annotations = {f"egress-proxy/{key}": value for key, value in values.items()}
    cluster.patch(manifest, {"metadata": {"annotations": annotations}})


def snippet(cluster):
    return (cluster.get(SNIPPET) or {}).get("data", {}).get("egress-proxy.override", "")


@pytest.mark.parametrize(
    ("manifest", "reason", "hint"),
    [
        (ramp_pointing("typo", host_heder="preserve"), "BadAlias", "host-header"),
        (ramp_pointing("rootless", remote_ca="absent"), "BadAlias", "egress-proxy-remote-ca"),
        (ramp_pointing("forbidden", target="other.test"), "HostDenied", "allowHosts"),
        (ramp_pointing("greedy", also_hosts="*.other.test"), "HostDenied", "*.other.test"),
        (ramp_pointing("fronted", server_name="other.test"), "HostDenied", "other.test"),
        (reencrypt("kube-system/excluded"), "NotPermitted", "name constraints"),
        (ramp_pointing("inward", target="127.0.0.9"), "AddressDenied", "allowRanges"),
        (ramp_pointing("odd-port", {8443: 443}), "PortNotExposed", "8443"),
        (reencrypt("owner/unsteered"), "DnsNotSteered", RAMP),
    ],
    ids=lambda value: value["metadata"]["name"] if isinstance(value, dict) else "",
)
def test_each_cause_is_a_condition_and_a_warning(cluster, manifest, reason, hint):
    created = cluster.create(manifest)
    condition = reaches(cluster, created, reason)
    assert condition["status"] == "False"
    assert hint in condition["message"]
    assert events(cluster, created, 1) == [("Warning", reason)]
    assert cluster.get(created)["spec"] == created["spec"]


def test_two_replicas_announce_each_change_once_and_keep_other_conditions(cluster):
    alias = cluster.create(ramp_pointing("changing", {443: 8443}))
    assert reaches(cluster, alias, "Ready")["status"] == "True"
    ours = conditions(cluster, alias)["egress-proxy/Ready"]
    status = {"status": {"conditions": [ours, ours | {"type": "example.com/Other"}]}}
    cluster.expect("PATCH", "/api/v1/namespaces/owner/services/changing/status", status)
    annotate(cluster, alias, mode="reencrpyt")
    reaches(cluster, alias, "BadAlias")
    annotate(cluster, alias, mode=None, target=None)
    reaches(cluster, alias, None)
    assert list(conditions(cluster, alias)) == ["example.com/Other"]
    assert events(cluster, alias, 2) == [("Normal", "Ready"), ("Warning", "BadAlias")]


def test_the_condition_goes_when_the_type_changes(cluster):
    alias = cluster.create(ramp_pointing("retyped", {443: 443}))
    reaches(cluster, alias, "Ready")
    cluster.patch(alias, {"spec": {"type": "ClusterIP"}})
    reaches(cluster, alias, None)


def test_mending_a_cause_elsewhere_makes_an_alias_ready(lab, cluster, policies, ramp_address):
    lab.dns.records["by-dns.owner.svc.cluster.local"] = ["127.0.0.1"]
    lab.dns.ttls["by-dns.owner.svc.cluster.local"] = 0
    causes = [
        (cluster.create(reencrypt("owner/by-dns")), "DnsNotSteered"),
        (cluster.create(ramp_pointing("by-policy", target="new.test")), "HostDenied"),
        (cluster.create(ramp_pointing("by-roots", remote_ca="bank")), "BadAlias"),
        (cluster.create(ramp_pointing("by-port", {5432: 5432})), "PortNotExposed"),
    ]
    for alias, reason in causes:
        reaches(cluster, alias, reason)
    lab.dns.records["by-dns.owner.svc.cluster.local"] = [ramp_address]
    ports = [{"name": f"port-{port}", "port": port} for port in (80, 443, 5432)]
    cluster.patch(core("Service", "egress-system/egress-proxy"), {"spec": {"ports": ports}})
    reaches(cluster, causes[3][0], "Ready")
    cluster.create(remote_cas("owner", bank=trustme.CA()))
    reaches(cluster, causes[2][0], "Ready")
    write_manifests(policies[0], {"allowHosts": [*POLICY["allowHosts"], "new.test"]})
    for alias, _ in causes:
        reaches(cluster, alias, "Ready")

    # The replica whose policy lags has seen that change by the time it judges a later Service.
    later = cluster.create(ramp_pointing("later", target="new.test"))
    assert {reason for _, reason in events(cluster, later, 2)} == {"HostDenied", "Ready"}
    assert events(cluster, causes[1][0]) == [("Warning", "HostDenied"), ("Normal", "Ready")]


def test_an_import_is_not_granted_until_its_owner_agrees(cluster):
    origin = cluster.create(ramp_pointing("lent"))
    imported = cluster.create(reencrypt("borrower/lent", None, RAMP, target="lent.owner.svc.cluster.local"))
    assert reaches(cluster, imported, "NotGranted")["status"] == "False"
    annotate(cluster, origin, **{"allow-namespaces": "borrower"})
    wait_for(lambda: conditions(cluster, imported)["egress-proxy/Ready"]["status"] == "True", "the grant")


def test_a_failing_dns_server_is_not_taken_for_a_lack_of_steering(lab, cluster, ramp_address):
    name = "shaky.owner.svc.cluster.local"
    lab.dns.records[name], lab.dns.ttls[name] = [ramp_address], 0
    alias = cluster.create(reencrypt("owner/shaky"))
    reaches(cluster, alias, "Ready")
    lab.dns.failing.add(name)
    asked = lab.dns.queries.count((name, "A"))

    def looked_up_again():
        count = len(events(cluster, alias, 1))
        annotate(cluster, alias, target=f"host-{count}.shaky.test")  # each edit brings a new verdict
        events(cluster, alias, count + 1)
        return lab.dns.queries.count((name, "A")) > asked

    wait_for(looked_up_again, "a failed look-up")
    assert set(events(cluster, alias)) == {("Normal", "Ready")}


def test_an_alias_is_not_ready_without_the_ramps_service(cluster):
    alias = cluster.create(ramp_pointing("stranded"))
    reaches(cluster, alias, "Ready")
    ramp = cluster.get(name := core("Service", "egress-system/egress-proxy"))
    cluster.delete(ramp)
    try:
        reaches(cluster, alias, "NoRamp")
    finally:
        cluster.create(name | {"spec": ramp["spec"]})
    reaches(cluster, alias, "Ready")


def test_a_service_is_untouched_until_its_namespace_opts_in(cluster):
    plain = cluster.create(service("bystander/plain"))
    local = cluster.create(service("bystander/local", None, "kubernetes.default.svc.cluster.local"))
    cluster.create(reencrypt("bystander/marker"))
    wait_for(lambda: "marker" in snippet(cluster), "a later Service to be steered")
    assert (cluster.get(plain), events(cluster, plain), "plain" in snippet(cluster)) == (plain, [], False)

    cluster.namespace("bystander", {"egress-proxy/steer": "true"})
    reaches(cluster, plain, "DnsNotSteered")
    wait_for(lambda: "plain" in snippet(cluster), "it to be steered")
    assert cluster.get(local) == local
    assert "(?:marker|plain)[.]bystander" in snippet(cluster)

    cluster.namespace("bystander", {"egress-proxy/steer": None})
    reaches(cluster, plain, None)
    wait_for(lambda: "plain" not in snippet(cluster), "it to be left to DNS")


def test_the_snippet_is_repaired_beside_other_keys_and_steers_a_real_coredns(cluster, ramp_address, tmp_path):
    cluster.create(ramp_pointing("direct"))
    cluster.create(reencrypt("owner/rewritten"))
    wait_for(lambda: "rewritten" in snippet(cluster), "the rule")
    cluster.patch(SNIPPET, {"data": {"theirs.server": "# kept", "egress-proxy.override": "words"}})
    wait_for(lambda: "rewritten" in snippet(cluster), "the repair")
    assert cluster.get(SNIPPET)["data"]["theirs.server"] == "# kept"
    with CoreDns(tmp_path, snippet(cluster), {RAMP: ramp_address}) as coredns:
        assert coredns.addresses("rewritten.owner.svc.cluster.local") == [ramp_address]
        assert coredns.addresses("direct.owner.svc.cluster.local") == []  # its CNAME needs no rule
