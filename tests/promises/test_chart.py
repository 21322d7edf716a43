"""Every value of the released chart is still accepted, and still reaches what Helm renders."""

import json
import re
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest
import yaml

from tests.promises.released import RELEASES, STORED, lost, offered
from tests.support.programs import need

CHART = Path(__file__).parents[2] / "manifests/chart"
VALUES = offered("chart-values")
SWITCHED_FIRST = {"webhook.enabled": ["--set=webhook.refuseBadAliases=false"]}  # or the chart refuses


def render(values, *options):
    command = [need("helm"), "template", "egress-proxy", CHART, "--namespace=egress-system"]
    command += ["--kube-version=1.30.0", "--values=-", *options]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout


def objects_in(text):
    return [each for each in yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if each]


def leaves(value, path=""):
    """Each scalar, with its path as `--set` spells it."""
    if isinstance(value, dict):
        return [leaf for key in value for leaf in leaves(value[key], f"{path}.{key}" if path else key)]
    if isinstance(value, list):
        return [leaf for index, item in enumerate(value) for leaf in leaves(item, f"{path}[{index}]")]
    return [(path, value)]


def appears(value, text):
    forms = str(value), json.dumps(value), b64encode(str(value).encode()).decode()
    return any(re.search(rf"(?<![0-9A-Za-z]){re.escape(form)}(?![0-9])", text) for form in forms)


@pytest.mark.parametrize("name", VALUES)
def test_each_text_and_number_reaches_the_manifests(name):
    text = re.sub(r"(?m)^\s*#.*", "", render(VALUES[name]))
    given = [(path, value) for path, value in leaves(VALUES[name]) if not isinstance(value, bool)]
    assert [path for path, value in given if not appears(value, text)] == []


def test_each_switch_changes_the_manifests():
    values = VALUES["everything"]
    usual = render(values)
    assert render(values) == usual, "with something random in it, every switch would seem to work"
    for path, on in leaves(values):
        if isinstance(on, bool):
            alone = SWITCHED_FIRST.get(path, ())
            before = render(values, *alone) if alone else usual
            assert render(values, *alone, f"--set={path}={json.dumps(not on)}") != before, path


@pytest.mark.parametrize("release", RELEASES)
def test_a_whole_copy_of_the_released_defaults_works_and_so_does_use_as_a_subchart(release):
    values = offered(f"chart-defaults-{release}") | {"global": {"team": "network"}, "enabled": True}
    objects = objects_in(render(values))
    names = [f"{each['kind']}/{each['metadata']['name']}" for each in objects]
    assert lost(offered("cluster")["chart objects"], names) == []
    hooks = [hook for each in objects for hook in each.get("webhooks", ())]
    for selector in "namespaceSelector", "objectSelector":
        wanted = {"key": offered("cluster")["inject label"], "operator": "In", "values": ["true"]}
        assert any(wanted in hook[selector]["matchExpressions"] for hook in hooks)


def test_no_alert_has_gone():
    rules = [each for each in objects_in(render(VALUES["everything"])) if each["kind"] == "PrometheusRule"]
    names = [rule["alert"] for each in rules for group in each["spec"]["groups"] for rule in group["rules"]]
    assert lost(offered("cluster")["alerts"], names) == []


@pytest.mark.parametrize(
    "policy",
    [*offered("policies"), *(yaml.safe_load((STORED / it / "policy.yaml").read_text()) for it in RELEASES)],
)
def test_a_policy_reaches_the_pods_whole(policy):
    objects = objects_in(render(VALUES["everything"] | {"policy": policy}))
    files = [each["data"]["policy.yaml"] for each in objects if "policy.yaml" in each.get("data", ())]
    assert files and all(lost(policy, yaml.safe_load(text)) == [] for text in files)
