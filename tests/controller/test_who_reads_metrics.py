"""The ramp's metrics name every tenant, so a real API server says who may read them."""

import pytest

from tests.support.services import core, service
from tests.support.tenants import pod, within
from tests.support.waiting import wait_for

RBAC = "/apis/rbac.authorization.k8s.io/v1"


@pytest.fixture(scope="module")
def proxy(lab, cluster, ramp_account):
    cluster.create(service("bank/ledger"))
    return lab.serve_cluster(ramp_account.kubeconfig)


@pytest.fixture(scope="module", autouse=True)
def prometheus(cluster):
    """An account with the rule that Prometheus' own charts give it."""
    cluster.create(core("ServiceAccount", "monitoring/prometheus"))
    metadata, rule = {"name": "prometheus"}, {"nonResourceURLs": ["/metrics"], "verbs": ["get"]}
    binding = {
        "roleRef": {"kind": "ClusterRole", **metadata},
        "subjects": [{"kind": "ServiceAccount", "namespace": "monitoring", "name": "prometheus"}],
    }
    cluster.expect("POST", f"{RBAC}/clusterroles", {"metadata": metadata, "rules": [rule]})
    cluster.expect("POST", f"{RBAC}/clusterrolebindings", {"metadata": metadata, **binding})


def bearer(cluster, account, *audiences):
    path = f"/api/v1/namespaces/monitoring/serviceaccounts/{account}/token"
    token = cluster.expect("POST", path, {"spec": {"audiences": audiences}})["status"]["token"]
    return {"Authorization": f"Bearer {token}"}


def test_prometheus_sends_nothing_and_is_served(cluster, proxy):
    cluster.run(pod("monitoring/prometheus", serviceAccountName="prometheus"), address := within(None))
    status, text = proxy.admin("/metrics", address)
    assert status == 200 and "egress_proxy_aliases" in text


@pytest.mark.parametrize("account", ["shop/default", "monitoring/default", "shop/prometheus"])
def test_any_other_pod_is_told_what_it_lacks(cluster, proxy, account):
    namespace, name = account.split("/")
    if name != "default":
        cluster.create(core("ServiceAccount", account))
    cluster.run(pod(f"{namespace}/curious-{name}", serviceAccountName=name), address := within(None))
    assert proxy.admin("/metrics", address) == (
        403,
        "this Pod's ServiceAccount may not get the non-resource URL /metrics\n",
    )
    assert [proxy.admin(path, address)[0] for path in ("/livez", "/readyz")] == [200, 200]


def test_an_address_that_is_no_pods_needs_a_token_that_is_good_only_here(cluster, proxy):
    def status(headers):
        return wait_for(lambda: {proxy.admin("/metrics", within("shop"), headers)[0]} - {503}).pop()

    cluster.admit_pods("monitoring")
    assert status(bearer(cluster, "prometheus", "egress-proxy")) == 200
    assert status(bearer(cluster, "default", "egress-proxy")) == 403
    assert status(bearer(cluster, "prometheus")) == 403  # the API server would take it from a stolen ramp
    assert status({"Authorization": "Bearer made-up"}) == 403
    assert status({}) == 403


def test_the_ramps_own_loopback_is_served(proxy):
    assert proxy.admin("/metrics", "127.0.0.1")[0] == 200
