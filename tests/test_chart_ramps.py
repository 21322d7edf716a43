"""The chart with `extraRamps`."""

import pytest

from tests.support.helm import RELEASE, render, run

SHARED = {
    "nodeSelector": {"egress": "all"},
    "podLabels": {"gateway": "all"},
    "clusterIP": "10.96.0.9",
    "workers": 2,
}
OWN = {
    "nodeSelector": {"pay": True},
    "podLabels": {"team": "pay"},
    "resources": {"limits": {"memory": "1Gi"}},
}
NAMES = "egress-proxy", "egress-proxy-pay"


@pytest.fixture(scope="module")
def objects():
    return render(
        ramp=SHARED | {"autoscaling": {"enabled": True}},
        extraRamps={"pay": OWN | {"autoscaling": {"enabled": False}, "disruptionBudget": False}},
        networkPolicy={"enabled": True, "namespaces": ["shop"], "allowClusterPods": False},
        ingressPolicy={"enabled": True, "metricsFrom": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
        serviceMonitor={"enabled": True},
        alerts={"enabled": True},
    )


def template(objects, name):
    return objects["Deployment", name]["spec"]["template"]


def selected(objects, selector):
    return [
        name for name in NAMES if selector.items() <= template(objects, name)["metadata"]["labels"].items()
    ]


def test_each_ramps_objects_select_its_pods_alone(objects):
    for name, metrics in zip(
        NAMES, ["egress-proxy-ramp-metrics", "egress-proxy-ramp-pay-metrics"], strict=True
    ):
        selectors = [
            objects["Service", name]["spec"]["selector"],
            objects["Service", metrics]["spec"]["selector"],
            objects["Deployment", name]["spec"]["selector"]["matchLabels"],
            objects["NetworkPolicy", name]["spec"]["podSelector"]["matchLabels"],
        ]
        assert [selected(objects, each) for each in selectors] == [[name]] * 4
        assert template(objects, name)["spec"]["serviceAccountName"] == name
        assert f'job="{metrics}"' in str(objects["PrometheusRule", "egress-proxy"]).replace("\\", "")
    peers = objects["NetworkPolicy", "egress-proxy-only"]["spec"]["egress"][0]["to"]
    assert [selected(objects, each["podSelector"]["matchLabels"]) for each in peers] == [
        [name] for name in NAMES
    ]


def test_its_values_replace_the_default_ramps(objects):
    pod = template(objects, "egress-proxy-pay")
    [container] = pod["spec"]["containers"]
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux", "pay": "true"}
    assert ("team" in pod["metadata"]["labels"], "gateway" in pod["metadata"]["labels"]) == (True, False)
    assert container["resources"].keys() == {"limits", "requests"}
    assert "--workers=2" in container["args"]
    assert {"name": "EGRESS_PROXY_RAMP_NAME", "value": "pay"} in container["env"]
    assert "clusterIP" not in objects["Service", "egress-proxy-pay"]["spec"]
    for kind in "HorizontalPodAutoscaler", "PodDisruptionBudget":
        assert [name for name in NAMES if (kind, name) in objects] == ["egress-proxy"]


def test_the_controller_stays_off_every_ramps_nodes(objects):
    affinity = template(objects, "egress-proxy-controller")["spec"]["affinity"]["nodeAffinity"]
    [term] = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert [(each["key"], each["operator"]) for each in term["matchExpressions"]] == [
        ("egress", "NotIn"),
        ("pay", "NotIn"),
    ]


def test_adding_one_restarts_nothing():
    before, after = render(), render(extraRamps={"pay": {}})
    changed = {kind for (kind, name), each in before.items() if after[kind, name] != each}
    assert changed == {"ClusterRoleBinding", "RoleBinding", "ValidatingAdmissionPolicy"}


@pytest.mark.parametrize(
    ("ramps", "words"),
    [
        ({"default": {}}, "choose another"),
        ({"ramp-metrics": {}}, "choose another"),
        ({"Pay": {}}, "Pay"),
        ({"pay": {"nodeSelecter": {}}}, "nodeSelecter"),
        (
            {"pay": {"kind": "DaemonSet", "autoscaling": {"enabled": True}}},
            "extraRamps.pay.autoscaling needs",
        ),
    ],
)
def test_a_mistake_is_refused(ramps, words):
    result = run(
        "helm", "template", *RELEASE, "--kube-version=1.30.0", "--values=-", given={"extraRamps": ramps}
    )
    assert (result.returncode, words in result.stderr) == (1, True)
