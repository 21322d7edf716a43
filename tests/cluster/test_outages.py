"""A ramp goes on serving the aliases that it has served, with the controller or the API server away."""

import json

import pytest

from tests.cluster.support.jobs import INJECT, Job, admit, wait_for_webhook
from tests.cluster.support.kube import Failed, apply, kubectl, named, wait_for
from tests.cluster.support.pods import Relay, metric
from tests.cluster.support.release import CONTROLLER, RAMP, WEBHOOK, from_each_ramp, pods, scale, settle

API = "kubernetes.default.svc"


def test_without_the_controller(release, client, pay):
    assert from_each_ramp(client, pay) == {200}
    replicas, late = len(pods(CONTROLLER)), release.name("shop/late")
    try:
        scale(CONTROLLER, 0)
        apply(release.alias("shop/late"))
        assert client.get(late, timeout=1)["error"]
        assert from_each_ramp(client, pay) == {200}
        assert Job("shop/labelled", "print('started')", labels=INJECT).output() == ["started"]
    finally:
        scale(CONTROLLER, replicas)
    client.reach(late)


def test_without_the_webhook(release):
    replicas = len(pods(WEBHOOK))
    try:
        scale(WEBHOOK, 0)
        assert Job("shop/unlabelled", "print('started')").output() == ["started"]
        with pytest.raises(Failed, match="failed calling webhook"):
            admit("shop/refused", INJECT)
    finally:
        scale(WEBHOOK, replicas)
    wait_for_webhook()


@pytest.fixture
def way_to_the_api(release):
    """The ramps reach the API server through this pod, since not every cluster lets us stop the server."""
    relay = Relay("outside/to-api", API)
    variables = {"KUBERNETES_SERVICE_HOST": API, "KUBERNETES_SERVICE_PORT": str(relay.port)}
    container = {
        "name": pods(RAMP)[0]["spec"]["containers"][0]["name"],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    spec = {"hostAliases": [{"ip": relay.address, "hostnames": [API]}], "containers": [container]}
    kubectl(
        "patch", *named("deployment", RAMP), "--patch", json.dumps({"spec": {"template": {"spec": spec}}})
    )
    try:
        settle(RAMP)
        yield relay
    finally:
        kubectl("rollout", "undo", *named("deployment", RAMP))
        settle(RAMP)


def test_without_the_api_server(client, pay, way_to_the_api):
    assert from_each_ramp(client, pay) == {200}
    way_to_the_api.delete()
    for ramp in pods(RAMP):
        wait_for(lambda ramp=ramp: 0 in metric(ramp, "source_up"), "the ramp to miss the API server")
        assert client.get(ramp["status"]["podIP"], port=9901, path="/readyz", tls=False)["status"] == 200
    assert from_each_ramp(client, pay) == {200}
    assert client.get(pay)["status"] == 200
