"""Certificate requests while the signer is away or the API server is busy."""

import pytest
import trio

from egress_proxy.certs.profiles import new_key
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import Refusal
from egress_proxy.sources.cluster import csr
from egress_proxy.sources.cluster.api import Api
from tests.support.api_relay import ApiRelay
from tests.support.authorities import served_leaf, stored
from tests.support.csrs import CSRS, ask, decision
from tests.support.services import RAMP, reencrypt, secret

BACKLOG = 100


@pytest.fixture(autouse=True)
def no_request_left(cluster):
    yield
    cluster.expect("DELETE", CSRS)


def pending(cluster):
    return [each for each in cluster.expect("GET", CSRS)["items"] if not each["status"]]


def test_a_fresh_request_is_signed_before_the_abandoned_ones(lab, cluster, ramp_account, alias):
    alias("backlog")
    old = ask(cluster, ramp_account, "backlog.shop.svc")
    for _ in range(BACKLOG):
        cluster.call(
            "POST", CSRS, {"metadata": {"generateName": "old-"}, "spec": old["spec"]}, ramp_account.token
        )
    fresh = ask(cluster, ramp_account, "backlog.shop.svc")
    with lab.control(cluster) as controller:
        assert decision(cluster, fresh)[1]
        controller.wait_for_event("signed", request=fresh["metadata"]["name"])
        assert fresh["metadata"]["name"] in [each["request"] for each in controller.events("signed")[:20]]
        assert decision(cluster, old)[1]


async def test_open_requests_are_bounded_and_one_namespace_cannot_take_them_all(
    lab, cluster, ramp_account, monkeypatch
):
    async def give_up_on(*namespaces):
        async def one(alias):
            with pytest.raises(Refusal, match="did not answer"):
                await issuer.issue(alias, new_key())

        async with trio.open_nursery() as nursery:
            for namespace in namespaces:
                for number in range(20):
                    nursery.start_soon(one, AliasId(namespace, f"a{number}"))

    cluster.create(reencrypt("greedy/pay"))
    issuer = csr.CsrIssuer(Api(ramp_account.kubeconfig))
    with monkeypatch.context() as hurried:
        hurried.setattr(csr, "PATIENCE", 2)
        hurried.setattr(csr, "HOLD_OFF", 0)
        for _ in range(2):
            await give_up_on("greedy")
        assert len(pending(cluster)) == csr.MAX_OPEN_PER_NAMESPACE
        await give_up_on("modest")
        assert len(pending(cluster)) == 2 * csr.MAX_OPEN_PER_NAMESPACE
        await give_up_on("third", "fourth", "fifth", "sixth")
        assert len(pending(cluster)) == csr.MAX_OPEN
    with lab.control(cluster):
        assert b"BEGIN CERTIFICATE" in await issuer.issue(AliasId("greedy", "pay"), new_key())


def test_a_client_is_served_though_every_request_of_the_ramp_is_throttled_once(
    lab, cluster, ramp_account, remote, tmp_path
):
    relay = lab.add(ApiRelay(cluster, tmp_path, ramp_account.token))
    relay.throttles = lambda *request: relay.requests.count(request) == 1
    cluster.create(secret("shop/throttled", X_Key="a key that is long enough"))
    ports = {443: remote.port}
    cluster.create(reencrypt("shop/throttled", ports, RAMP, target="remote.test", credentials="throttled"))
    with lab.control(cluster), lab.serve_cluster(relay.kubeconfig, own_ca=False, wait=False) as ramp:
        ramp.wait_for_event("ready", timeout=60)
        served_leaf(ramp, "throttled", stored(cluster)["ca.crt"])
        assert remote.requests[-1]["x-key"] == "a key that is long enough"
        assert not ramp.events("cannot watch; keeping what is known")
    assert relay.requests.count(("POST", f"{CSRS}?")) == 2
    cluster.delete(reencrypt("shop/throttled"))
