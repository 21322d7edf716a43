"""Secrets from a real API server, read under the grant of one at a time."""

import threading

import pytest
import trio

from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId
from egress_proxy.sources import feeds
from egress_proxy.sources.cluster import secrets
from egress_proxy.sources.cluster.api import Api
from tests.support.services import MARKER, reencrypt, secret

RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces"


@pytest.fixture(scope="module")
def cluster(api_server):
    return api_server


@pytest.fixture(scope="module")
def account(cluster):
    return cluster.account(
        "egress-system", "egress-proxy", *(("", r, "list watch") for r in ("services", "configmaps"))
    )


class Ramp:
    """The facts, and each problem that an alias has had at any moment."""

    def __init__(self, account):
        self.facts, self.problems = Facts(["cluster.local"]), []
        self.sources = feeds.from_cluster(Api(account.kubeconfig), self.facts, self._put, pods=False)

    def _put(self, *change):
        self.facts.put(*change)
        if alias := self.facts.table.get(AliasId("shop", "pay")):
            self.problems += filter(None, [self.facts.problem(alias)])

    async def has(self, name, words):
        with trio.fail_after(20):
            while True:
                if alias := self.facts.table.get(AliasId(*name.split("/"))):
                    now = self.facts.problem(alias) or self.facts.credentials(alias).values[0][1].decode()
                    if words in now:
                        return now
                await trio.sleep(0.05)


@pytest.fixture
async def ramp(nursery, account, monkeypatch):
    monkeypatch.setattr(secrets, "REFRESH", 0.2)
    monkeypatch.setattr(secrets, "RETRY", 1.0)
    ramp = Ramp(account)
    for source in ramp.sources:
        nursery.start_soon(source.run)
    await feeds.all_listed(ramp.sources)
    return ramp


def grant(cluster, namespace, *names):
    metadata = {"name": names[0]}
    rule = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"], "resourceNames": names}
    subject = {"kind": "ServiceAccount", "namespace": "egress-system", "name": "egress-proxy"}
    cluster.expect("POST", f"{RBAC}/{namespace}/roles", {"metadata": metadata, "rules": [rule]})
    binding = {"metadata": metadata, "roleRef": {"kind": "Role", **metadata}, "subjects": [subject]}
    cluster.expect("POST", f"{RBAC}/{namespace}/rolebindings", binding)


async def test_each_step_of_granting_and_taking_back(cluster, ramp):
    cluster.create(reencrypt("bank/pay", credentials="token"))
    assert "--serviceaccount=egress-system:egress-proxy" in await ramp.has("bank/pay", "is not granted")
    grant(cluster, "bank", "token")
    assert "create secret generic token" in await ramp.has("bank/pay", "does not exist")
    cluster.create(token := secret("bank/token", Authorization=f"{MARKER}-1"))
    await ramp.has("bank/pay", f"{MARKER}-1")
    cluster.patch(token, {"stringData": {"Authorization": f"{MARKER}-2"}})
    await ramp.has("bank/pay", f"{MARKER}-2")
    cluster.expect("DELETE", f"{RBAC}/bank/rolebindings/token")
    await ramp.has("bank/pay", "is not granted")
    assert MARKER not in str(
        [getattr(each.credentials, "headers", "") for each in ramp.facts.secrets.values()]
    )


async def test_a_new_alias_a_new_name_and_an_outage_leave_no_gap(cluster, ramp):
    for name in "first", "second":
        cluster.create(secret(f"shop/{name}", Authorization=f"{MARKER}-{name}"))
    grant(cluster, "shop", "first", "second")
    await trio.sleep(0.5)  # for the authorizer to see it
    cluster.create(alias := reencrypt("shop/pay", credentials="first"))
    await ramp.has("shop/pay", f"{MARKER}-first")
    cluster.patch(alias, {"metadata": {"annotations": {"egress-proxy/credentials": "second"}}})
    await ramp.has("shop/pay", f"{MARKER}-second")

    cluster.stop()
    [source] = [each for each in ramp.sources if each.name == "secrets"]
    with trio.fail_after(20):
        while source.up:
            await trio.sleep(0.05)
    await trio.to_thread.run_sync(cluster.start)
    cluster.patch(secret("shop/second"), {"stringData": {"Authorization": f"{MARKER}-third"}})
    await ramp.has("shop/pay", f"{MARKER}-third")
    assert not ramp.problems
    assert AliasId("shop", "first") not in ramp.facts.secrets


async def test_many_aliases_cost_no_thread_each(cluster, ramp):
    def create():
        cluster.namespace("many")
        for number in range(100):
            cluster.expect(
                "POST",
                "/api/v1/namespaces/many/services",
                reencrypt(f"many/a{number}", credentials=f"s{number}"),
            )

    before = threading.active_count()
    await trio.to_thread.run_sync(create)
    for number in range(100):
        await ramp.has(f"many/a{number}", "is not granted")
    assert threading.active_count() <= before + 2 * secrets.READERS
