"""Renders the chart."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import need

CHART = Path(__file__).parents[2] / "manifests/chart"
RELEASE = ("egress-proxy", CHART, "--namespace=egress-system")
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast


def run(program, *arguments, given=None):
    command = [need(program), *map(str, arguments)]
    return subprocess.run(command, input=json.dumps(given or {}), capture_output=True, text=True, timeout=120)


def output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def render(**values):
    text = output(run("helm", "template", *RELEASE, "--kube-version=1.30.0", "--values=-", given=values))
    return {(it["kind"], it["metadata"]["name"]): it for it in yaml.load_all(text, LOADER) if it}
