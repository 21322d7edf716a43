"""`cluster-api` against a real API server, with only the rights that the chart gives it."""

import subprocess
from pathlib import Path

import pytest
import yaml

from egress_proxy.sources.cluster.services import digest_service
from tests.support.programs import need
from tests.support.proxy import Proxy
from tests.support.services import core
from tests.support.waiting import wait_for

MANIFESTS = Path(__file__).parents[2] / "manifests"
NAME = "egress-proxy-cluster-api"
GROUP = "cluster.x-k8s.io"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
CLUSTERS = f"/apis/{GROUP}/v1beta2/namespaces/fleet/clusters"
SERVICES = "/api/v1/namespaces/fleet/services"
HOSTNAME = "external-dns.alpha.kubernetes.io/hostname"
NEW_HOSTNAME = "external-dns.kubernetes.io/hostname"
MANAGED = {"app.kubernetes.io/managed-by": NAME}
ELSEWHERE = {"type": "ExternalName", "externalName": "elsewhere.test"}


def versions(**served):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return [
        {"name": name, "served": on, "storage": name == "v1beta2", "schema": schema}
        for name, on in served.items()
    ]


def define(cluster, kind, **served):
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    spec = {"group": GROUP, "scope": "Namespaced", "names": names, "versions": versions(**served)}
    cluster.expect("POST", CRDS, {"metadata": {"name": f"{names['plural']}.{GROUP}"}, "spec": spec})


def endpoint(host, port=6443):
    return {"spec": {"controlPlaneEndpoint": {"host": host, "port": port}}}


def service(name, **fields):
    return core("Service", f"fleet/{name}-controlplane-endpoint", **fields)


class Fleet:
    def __init__(self, plane):
        self.plane = plane

    def add(self, name, host="api.test", port=6443, **metadata):
        kind = {"apiVersion": f"{GROUP}/v1beta2", "kind": "Cluster", "metadata": {"name": name, **metadata}}
        return self.plane.expect("POST", CLUSTERS, kind | endpoint(host, port))

    def change(self, name, changes):
        self.plane.expect("PATCH", f"{CLUSTERS}/{name}", changes)

    def alias(self, name, target="api.test"):
        """The Service, once a ramp would take it to lead to `target`."""

        def current():
            found = self.plane.get(service(name))
            return found and digest_service(found)[1].target == target and found

        return wait_for(current, f"{name}'s alias for {target}")

    def events(self, name):
        path = f"/api/v1/namespaces/fleet/events?fieldSelector=involvedObject.name={name}"
        return self.plane.expect("GET", path)["items"]


@pytest.fixture(scope="module")
def token(cluster):
    only = ["--set=clusterAPI.enabled=true", "--show-only=templates/cluster-api-rbac.yaml"]
    helm = [need("helm"), "template", MANIFESTS / "chart", "--kube-version=1.30.0", *only]
    for each in yaml.safe_load_all(subprocess.check_output(helm)):
        if each["kind"] == "ServiceAccount":
            cluster.create(each)
        else:
            plural = each["kind"].lower() + "s"
            cluster.expect("POST", f"/apis/{each['apiVersion']}/{plural.replace('cys', 'cies')}", each)
    path = f"/api/v1/namespaces/egress-control/serviceaccounts/{NAME}/token"
    token = cluster.expect("POST", path, {"spec": {}})["status"]["token"]
    cluster.namespace("fleet")
    probe = "POST", f"{SERVICES}?dryRun=All", service("probe", spec=ELSEWHERE), token
    wait_for(lambda: b"only its own" in cluster.call(*probe)[1], "admission")
    return token


@pytest.fixture(scope="module")
def fleet(lab, cluster, token):
    """The command starts before Cluster API is installed."""
    kubeconfig = cluster.write_kubeconfig(lab.folder / "kubeconfig", cluster.port, token=token)
    flags = [f"--kubeconfig={kubeconfig}", "--admin=127.0.0.1:0", "--cluster-domain=corp.test"]
    with Proxy(lab.folder, flags, command="cluster-api") as command:
        command.wait_for_event("waiting for Cluster API to be installed")
        wait_for(command.ready, "/readyz")
        define(cluster, "Machine", v1=True, v1beta2=True)  # so the group's best version has no Clusters
        define(cluster, "Cluster", v1beta1=True, v1beta2=True)
        command.wait_for_event("listed", source="clusters")
        yield Fleet(cluster)
        command.terminate()
        assert command.exit_code() == 0
    for each in cluster.expect("GET", SERVICES)["items"]:  # there is no garbage collector here
        cluster.delete(each | {"kind": "Service"})


def test_the_example_gets_an_alias_that_its_cluster_owns(cluster, fleet):
    example = yaml.safe_load((MANIFESTS / "examples/cluster-api.yaml").read_text())
    uid = cluster.expect("POST", CLUSTERS, example)["metadata"]["uid"]
    made = fleet.alias("edge", "edge-api.example.com")
    assert made["metadata"]["labels"] == MANAGED | {f"{GROUP}/cluster-name": "edge"}
    assert made["metadata"]["annotations"] == dict.fromkeys(
        [HOSTNAME, NEW_HOSTNAME], "edge.clusters.example.com"
    )
    assert made["metadata"]["ownerReferences"] == [
        {"apiVersion": f"{GROUP}/v1beta2", "kind": "Cluster", "name": "edge", "uid": uid, "controller": True}
    ]
    _, alias = digest_service(made)
    assert (alias.problem, alias.mode, alias.ports[0].number) == (None, "passthrough", 6443)


def test_either_prefix_of_external_dns_gives_both(fleet):
    fleet.add("new", annotations={NEW_HOSTNAME: "a.test"})
    assert fleet.alias("new")["metadata"]["annotations"] == {HOSTNAME: "a.test", NEW_HOSTNAME: "a.test"}
    fleet.add("both", annotations=(each := {HOSTNAME: "a.test", NEW_HOSTNAME: "b.test"}))
    assert fleet.alias("both")["metadata"]["annotations"] == each


@pytest.mark.parametrize("by", ["spec", "annotation"])
def test_a_paused_cluster_is_left_alone_until_it_resumes(cluster, fleet, by):
    def pause(name, on):
        annotated = {"metadata": {"annotations": {f"{GROUP}/paused": "" if on else None}}}
        fleet.change(name, {"spec": {"paused": on}} if by == "spec" else annotated)

    moved, cleared, unmade = (f"{name}-{by}" for name in ("moved", "cleared", "unmade"))
    for name, host in (moved, "api.test"), (cleared, "api.test"), (unmade, ""):
        fleet.add(name, host)
    before = [fleet.alias(moved), fleet.alias(cleared), None]
    for name, host in (moved, "new.test"), (cleared, ""), (unmade, "new.test"):
        pause(name, True)
        fleet.change(name, endpoint(host))
    fleet.add(f"later-{by}")
    fleet.alias(f"later-{by}")
    assert [cluster.get(service(name)) for name in (moved, cleared, unmade)] == before
    for name in moved, cleared, unmade:
        pause(name, False)
    fleet.alias(moved, "new.test")
    fleet.alias(unmade, "new.test")
    wait_for(lambda: not cluster.get(service(cleared)), "the Service to go")


def test_an_edit_to_a_paused_service_stands(cluster, fleet):
    fleet.add("held")
    paused = {"metadata": {"annotations": {f"{GROUP}/paused": "true"}}, "spec": ELSEWHERE}
    edited = cluster.patch(fleet.alias("held"), paused)
    fleet.add("after-held")
    fleet.alias("after-held")
    assert cluster.get(edited) == edited
    cluster.patch(edited, {"metadata": {"annotations": None}})
    fleet.alias("held")


def test_it_follows_the_endpoint_and_keeps_what_others_added(cluster, fleet):
    fleet.add("moving", "", 0, annotations={HOSTNAME: "moving.test"})
    fleet.change("moving", endpoint("2001:DB8::1"))
    made = fleet.alias("moving", "2001:db8::1")
    assert made["spec"]["externalName"] == "egress-proxy.egress-system.svc.corp.test"
    for prefix in "external-dns.alpha.kubernetes.io", "external-dns.kubernetes.io":
        assert made["metadata"]["annotations"][f"{prefix}/target"] == "2001:db8::1"

    theirs = {"egress-proxy/allow-namespaces": "shop"}
    cluster.patch(made, {"metadata": {"annotations": theirs}})
    fleet.change("moving", endpoint("192.0.2.1", 443) | {"metadata": {"annotations": None}})
    moved = fleet.alias("moving", "192.0.2.1")
    assert moved["metadata"]["annotations"] == theirs
    assert [(port["port"], port["targetPort"]) for port in moved["spec"]["ports"]] == [(443, 443)]

    fleet.change("moving", {"spec": {"controlPlaneEndpoint": None}})
    wait_for(lambda: not cluster.get(made), "its removal")
    assert not fleet.events("moving")


def test_an_annotation_that_a_user_wrote_is_never_overwritten(cluster, fleet):
    fleet.add("tuned", "api.test", annotations={HOSTNAME: "first.test"})
    theirs = {
        "egress-proxy/target": "inner.test",
        "external-dns.kubernetes.io/target": "front.test",
        NEW_HOSTNAME: "chosen.test",
    }
    cluster.patch(fleet.alias("tuned"), {"metadata": {"annotations": theirs}})
    fleet.change(
        "tuned", endpoint("api.test", 443) | {"metadata": {"annotations": {HOSTNAME: "second.test"}}}
    )
    wait_for(lambda: cluster.get(service("tuned"))["spec"]["ports"][0]["port"] == 443, "the new port")
    assert cluster.get(service("tuned"))["metadata"]["annotations"] == theirs | {HOSTNAME: "second.test"}


def test_an_ipv6_alias_stays_on_the_ramp_that_its_owner_chose(cluster, fleet):
    fleet.add("own-ramp", "2001:db8::1")
    chosen = "egress-proxy-pay.egress-system.svc.corp.test"
    cluster.patch(fleet.alias("own-ramp", "2001:db8::1"), {"spec": {"externalName": chosen}})
    fleet.change("own-ramp", endpoint("2001:db8::2"))
    assert fleet.alias("own-ramp", "2001:db8::2")["spec"]["externalName"] == chosen


def test_damage_is_repaired_and_a_restored_cluster_owns_its_alias(cluster, fleet):
    names = "edited", "deleted", "restored"
    for name in names:
        fleet.add(name)
    edited, deleted, restored = map(fleet.alias, names)
    cluster.patch(edited, {"spec": ELSEWHERE})
    cluster.delete(deleted)
    cluster.expect("DELETE", f"{CLUSTERS}/restored")
    uid = fleet.add("restored", "new.test")["metadata"]["uid"]
    assert fleet.alias("edited")["spec"] == edited["spec"]
    assert fleet.alias("deleted")["spec"] == deleted["spec"]
    after = fleet.alias("restored", "new.test")["metadata"]
    assert (after["uid"], [it["uid"] for it in after["ownerReferences"]]) == (
        restored["metadata"]["uid"],
        [uid],
    )


def test_a_cluster_that_is_being_deleted_does_not_get_its_alias_back(cluster, fleet):
    fleet.add("leaving", finalizers=["example.com/wait"])
    made = fleet.alias("leaving")
    cluster.expect("DELETE", f"{CLUSTERS}/leaving")
    fleet.add("witness")
    fleet.alias("witness")
    cluster.delete(made)
    fleet.change("witness", endpoint("later.test"))  # which is held off for longer than `leaving` is
    fleet.alias("witness", "later.test")
    assert not cluster.get(made)


@pytest.mark.parametrize("mark", ["plain", "labelled", "owned"])
def test_it_leaves_another_service_alone_and_says_so(cluster, fleet, mark):
    owner = {"apiVersion": f"{GROUP}/v1beta2", "kind": "Cluster", "name": mark, "uid": "theirs"}
    theirs = service(mark, spec=ELSEWHERE)
    theirs["metadata"] |= {"labelled": {"labels": MANAGED}, "owned": {"ownerReferences": [owner]}}.get(
        mark, {}
    )
    theirs = cluster.create(theirs)
    uid = fleet.add(mark)["metadata"]["uid"]
    [event] = wait_for(lambda: fleet.events(mark), "the Event")
    assert (event["reason"], event["involvedObject"]["uid"]) == ("ServiceNotOurs", uid)
    assert cluster.get(theirs) == theirs
    cluster.delete(theirs)
    fleet.alias(mark)


@pytest.mark.parametrize(
    ("name", "host", "port", "reason", "cause"),
    [
        ("url", "https://api.test", 6443, "BadEndpoint", "leave out the scheme"),
        ("high", "api.test", 65536, "BadEndpoint", "not a port"),
        ("a" * 42, "api.test", 6443, "BadEndpoint", "at most 41 characters"),
        ("underscore", "my_api.test", 6443, "ServiceRefused", "spec.externalName"),
    ],
)
def test_what_cannot_be_an_alias_gets_an_event(cluster, fleet, name, host, port, reason, cause):
    fleet.add(name, host, port)
    [event] = wait_for(lambda: fleet.events(name), "the Event")
    assert event["reason"] == reason
    assert cause in event["message"]
    assert not cluster.get(service(name))


def test_its_account_may_write_no_other_service(cluster, fleet, token):
    def labelled(manifest):
        return manifest | {"metadata": manifest["metadata"] | {"labels": MANAGED}}

    theirs = cluster.create(service("theirs", spec=ELSEWHERE))
    path = f"{SERVICES}/{theirs['metadata']['name']}"
    for request in (
        ("POST", SERVICES, labelled(core("Service", "fleet/pay", spec=ELSEWHERE))),
        ("POST", SERVICES, labelled(service("inside", spec={"ports": [{"port": 443}]}))),
        ("POST", SERVICES, labelled(service("wide", spec=ELSEWHERE | {"externalIPs": ["192.0.2.1"]}))),
        ("PUT", path, labelled(theirs)),
        ("DELETE", path, None),
    ):
        assert b"only its own" in cluster.call(*request, token)[1], request


def test_it_finds_another_version_when_one_is_retired(cluster, fleet):
    """Last, since the others use that version."""
    fleet.add("upgraded")
    made = fleet.alias("upgraded")
    retired = {"spec": {"versions": versions(v1beta1=True, v1beta2=False)}}
    cluster.expect("PATCH", f"{CRDS}/clusters.{GROUP}", retired)
    wait_for(
        lambda: cluster.get(made)["metadata"]["ownerReferences"][0]["apiVersion"] == f"{GROUP}/v1beta1",
        "an owner that the garbage collector can look up",
        timeout=40,
    )
