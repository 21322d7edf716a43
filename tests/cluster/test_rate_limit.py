"""A rate limit is the whole cluster's, however many Pods and workers the ramp has."""

from tests.cluster.support.kube import apply, kubectl, named
from tests.cluster.support.pods import metric
from tests.cluster.support.release import RAMP, pods, scale

SECONDS = 10


def test_the_rate_holds_as_the_ramp_scales(release, client):
    name = release.name("shop/quota")
    with release.changed(ramp={"replicas": 2, "workers": 2}):
        apply(release.alias("shop/quota", rate_limit="10/s"))
        client.reach(name)
        for replicas in 2, 3:
            scale(RAMP, replicas)
            assert [metric(ramp, "workers ") for ramp in pods(RAMP)] == [[2]] * replicas
            statuses = client.press(name, SECONDS)
            print(f"{replicas} Pods: {statuses.count(200) / SECONDS} of {len(statuses) / SECONDS} a second")
            assert set(statuses) == {200, 429}
            assert 8 <= statuses.count(200) / SECONDS <= 12
        scale(RAMP, 2)
    kubectl("delete", *named("service", "shop/quota"))
