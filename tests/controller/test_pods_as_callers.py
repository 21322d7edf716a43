"""The ramp tells callers by the Pods of a real API server."""

import pytest

from tests.support.clients import connect
from tests.support.messages import get, read_message, request
from tests.support.proxy import write_manifests
from tests.support.remotes import HttpRemote
from tests.support.services import core, service
from tests.support.tenants import CALLERS, cut_off, opened, pod, visit, within
from tests.support.waiting import wait_for

POLICY = CALLERS | {"namespaces": {name: {"requireLinks": True} for name in ("strict", "ops")}}


@pytest.fixture(scope="module")
def proxy(lab, cluster, ramp_account):
    """An address from `within("ops")` falls back to that range, so losing its Pod costs no wait."""
    ports = {80: lab.add(HttpRemote(None)).port}
    for name in "red/db", "blue/db", "strict/db", "strict/cache", "ops/db":
        cluster.create(service(name, ports))
    cluster.create(service("red/shared", ports, "shared.remote.test", allow_namespaces="*"))
    cluster.run(pod("red/elder"), within(None))
    policy = write_manifests(lab.folder / "policy.yaml", POLICY)
    return lab.serve(source=["--kubeconfig", ramp_account.kubeconfig], flags=["--policy", policy])


@pytest.fixture(scope="module", autouse=True)
def stranger(proxy):
    """It calls first, so that the other tests fill the time for which it is held."""
    with connect(proxy, source=within(None)) as client:
        client.send(request("shared.red"))
        yield client


def caller(proxy, address):
    line = visit(proxy, address, "db")
    return line["caller_namespace"], line["caller_pod"]


def becomes(proxy, address, *expected):
    wait_for(lambda: caller(proxy, address) == expected, f"{address} to be {expected}")


def catch_up(cluster, proxy, name):
    """Once the ramp knows a later Pod, it knows every earlier change."""
    cluster.run(pod(f"red/after-{name}"), address := within(None))
    assert caller(proxy, address) == ("red", f"after-{name}")


@pytest.mark.parametrize(("own", "other"), [("red", "blue"), ("blue", "red")])
def test_a_pod_reaches_its_own_namespaces_db_and_not_anothers(cluster, proxy, own, other):
    cluster.run(pod(f"{own}/web"), address := within(None))
    line = visit(proxy, address, "db")
    assert (line["result"], line["alias"], line["caller_pod"]) == ("ok", f"{own}/db", "web")
    assert visit(proxy, address, f"db.{other}")["result"] == "denied"


def test_a_pod_that_connects_before_its_address_is_published_is_held(cluster, proxy):
    with connect(proxy, source=within(None)) as client:
        client.send(request("db"))
        catch_up(cluster, proxy, "early")
        cluster.run(pod("blue/early"), client.source, phase="Pending")
        assert read_message(client).status == 200
    assert proxy.logged(client)["caller_pod"] == "early"


@pytest.mark.parametrize("phase", ["Succeeded", "Failed", "deleted"])
def test_a_pod_beats_a_range_until_it_is_finished(cluster, proxy, phase):
    job, address = pod(f"red/{phase.lower()}"), within("ops")
    cluster.run(job, address)
    becomes(proxy, address, "red", phase.lower())
    cluster.delete(job) if phase == "deleted" else cluster.run(job, address, phase=phase)
    becomes(proxy, address, "ops", None)


def test_a_reused_address_passes_from_the_terminating_pod_to_the_live_one(cluster, proxy):
    address = within(None)
    cluster.run(pod("blue/live"), address)
    cluster.run(leaving := pod("red/leaving", nodeName="node"), address)  # only a kubelet would remove it
    cluster.delete(leaving)
    catch_up(cluster, proxy, "reuse")
    assert cluster.get(leaving)["metadata"]["deletionTimestamp"]
    assert caller(proxy, address) == ("blue", "live")
    cluster.run(leaving, address, phase="Succeeded")
    catch_up(cluster, proxy, "the-old-record")
    assert caller(proxy, address) == ("blue", "live")


def test_a_terminating_pod_can_still_call(cluster, proxy):
    cluster.run(leaving := pod("red/draining", nodeName="node"), address := within("ops"))
    cluster.delete(leaving)
    catch_up(cluster, proxy, "draining")
    assert caller(proxy, address) == ("red", "draining")


def test_a_host_network_pod_does_not_lend_its_namespace_to_its_node(cluster, proxy):
    cluster.run(pod("red/agent", hostNetwork=True), address := within("ops"))
    catch_up(cluster, proxy, "agent")
    assert caller(proxy, address) == ("ops", None)


def test_a_dual_stack_pod_is_known_by_its_second_address(cluster, proxy):
    cluster.run(pod("blue/dual"), "fd00::5", address := within(None))
    assert caller(proxy, address) == ("blue", "dual")


@pytest.mark.parametrize(
    ("name", "links", "reached"),
    [
        ("none", "", []),
        ("some", "db, red/shared, red/db", ["db", "shared.red", "shared.remote.test"]),
        ("star", "*", ["db", "cache"]),
    ],
)
def test_under_require_links_a_pod_reaches_only_what_it_declared(cluster, proxy, name, links, reached):
    cluster.run(pod(f"strict/{name}", {"links": links}), address := within(None))
    hosts = "db", "cache", "db.red", "shared.red", "shared.remote.test"
    results = {host: visit(proxy, address, host)["result"] for host in hosts}
    assert results == {host: "ok" if host in reached else "denied" for host in hosts}


def test_a_range_is_exempt_from_require_links(proxy):
    assert visit(proxy, within("ops"), "db")["result"] == "ok"


def test_removing_a_link_ends_its_connections(cluster, proxy):
    fickle = cluster.run(pod("strict/fickle", {"links": "db, cache"}), address := within(None))
    with opened(proxy, address, "db") as kept:
        doomed = opened(proxy, address, "cache")
        cluster.patch(fickle, {"metadata": {"annotations": {"egress-proxy/links": "db"}}})
        line = cut_off(proxy, doomed)
        assert (line["result"], line["alias"]) == ("denied", "strict/cache")
        assert get(kept, "db").status == 200


@pytest.mark.parametrize("value", ["true", "Yes"])
def test_a_blocked_pod_is_cut_off_and_no_other(cluster, proxy, value):
    cluster.run(suspect := pod(f"red/suspect-{value.lower()}"), address := within(None))
    cluster.run(pod(f"red/beside-{value.lower()}", {"blocked": "false"}), beside := within(None))
    with opened(proxy, beside, "db") as kept:
        doomed = opened(proxy, address, "db")
        cluster.patch(suspect, {"metadata": {"annotations": {"egress-proxy/blocked": value}}})
        line = cut_off(proxy, doomed)
        assert (line["result"], "egress-proxy/blocked" in line["detail"]) == ("denied", True)
        assert (visit(proxy, address, "db")["result"], get(kept, "db").status) == ("denied", 200)
    cluster.patch(suspect, {"metadata": {"annotations": {"egress-proxy/blocked": None}}})
    wait_for(lambda: visit(proxy, address, "db")["result"] == "ok", "it to be let in again")


@pytest.mark.parametrize("kind", ["service", "pod", "host-network-pod"])
def test_the_clusters_own_addresses_are_closed_even_in_an_allowed_range(lab, cluster, proxy, kind):
    if kind == "service":
        inside = cluster.create(core("Service", "blue/inside", spec={"ports": [{"port": 443}]}))
        address = inside["spec"]["clusterIP"]
    else:
        cluster.run(pod(f"blue/{kind}", hostNetwork=kind != "pod"), address := within(None))
    listener = lab.add(HttpRemote(names=None, address=(address, 0)))
    lab.dns.records[f"{kind}.inside.test"] = [address]
    catch_up(cluster, proxy, kind)
    for form, target in ("literal", address), ("named", f"{kind}.inside.test"):
        cluster.create(service(f"ops/{form}-{kind}", {80: listener.port}, target))

        def result(host=f"{form}-{kind}"):
            return visit(proxy, within("ops"), host)["result"]

        wait_for(lambda: result() != "unknown_alias", "the alias")
        assert result() == ("ok" if kind == "host-network-pod" else "address_denied")
    assert bool(listener.connections) == (kind == "host-network-pod")


def test_an_address_that_no_pod_takes_is_refused_in_the_end(proxy, stranger):
    assert read_message(stranger).status == 404
    stranger.close()
    line = proxy.logged(stranger)
    assert (line["result"], line["caller_namespace"]) == ("unknown_caller", None)


def test_of_two_live_pods_with_one_address_the_newer_has_it(cluster, proxy):
    """Creation times are in whole seconds, so this comes long after the elder was made."""
    cluster.run(pod("blue/younger"), address := within(None))
    cluster.run(pod("red/elder"), address)
    catch_up(cluster, proxy, "elder")
    assert caller(proxy, address) == ("blue", "younger")
