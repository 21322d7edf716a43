"""The alerts, as promtool evaluates them."""

import re
import subprocess
from pathlib import Path

import yaml

from tests.monitoring.test_outages import EXPECTED
from tests.support.programs import need

ROOT = Path(__file__).parents[2]
CASES = Path(__file__).with_name("alert_cases.yaml")
GROUPS = yaml.safe_load((ROOT / "manifests/chart/alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"] for group in GROUPS for rule in group["rules"]}


def test_the_alerts_fire_when_they_should():
    command = [need("promtool"), "test", "rules", CASES]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    tests = yaml.safe_load(CASES.read_text())["tests"]
    cases = [case for test in tests for case in test.get("alert_rule_test", ())]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} | EXPECTED == ALERTS
    assert {case["alertname"] for case in cases if not case.get("exp_alerts")} | EXPECTED == ALERTS


def test_the_manual_lists_every_alert():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/operate/on-call.md").read_text(), re.M)
    listed = re.findall(r"`(\w+)`", " ".join(cells))
    assert {f"EgressProxy{name}" for name in listed} == ALERTS | {"EgressProxyWebhookDown"}
