"""Each reference page lists what the code has, and nothing else."""

import json
import re
from pathlib import Path

import click
import pytest
import yaml

from egress_proxy.cli import cli
from egress_proxy.model.aliases.annotations import ANNOTATIONS
from egress_proxy.model.policy.policy import NamespacePolicy, Policy
from egress_proxy.model.results import Result
from egress_proxy.report.access import Record
from egress_proxy.report.metrics import Metric
from egress_proxy.report.requests import RequestLine
from egress_proxy.sources.secrets import digest_secret
from egress_proxy.webhook import pods

ROOT = Path(__file__).parents[2]
CHART = ROOT / "manifests/chart"
COMMANDS = cli.list_commands(click.Context(cli))


def page(name):
    return (ROOT / "docs/reference" / f"{name}.md").read_text()


def section(name, heading):
    return page(name).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def rows(text):
    """Each table row's first two cells, as the lists of what they have in backticks."""
    cells = re.findall(r"(?m)^\| (`.*?) \|(.*?)\|", text)
    return [tuple(re.findall(r"`(.+?)`", cell) for cell in row) for row in cells]


def names(text):
    return sorted(name for first, _ in rows(text) for name in first)


def found_in(folder, pattern, files="*.py"):
    return {found for file in folder.rglob(files) for found in re.findall(pattern, file.read_text())}


def test_annotations_on_a_service_and_a_pod():
    assert names(section("annotations", "On a Service")) == sorted(ANNOTATIONS)
    assert names(section("annotations", "On a Pod")) == sorted(pods._ANNOTATIONS)


def test_annotations_on_a_secret():
    secret = {"metadata": {"annotations": {"egress-proxy/unknown": ""}}}
    refusal = digest_secret(None, secret).credentials.cause
    taken = re.split(", | and ", refusal.partition("a Secret takes ")[2])
    assert names(section("annotations", "On a Secret")) == sorted(taken)


def test_labels():
    selected = found_in(CHART / "templates", r"key: egress-proxy/([-\w]+)", "*.yaml")
    assert names(section("annotations", "Labels")) == sorted(selected)


@pytest.mark.parametrize(
    ("heading", "model"), [("At the top", Policy), ("Under a namespace", NamespacePolicy)]
)
def test_policy_keys_and_their_defaults(heading, model):
    listed = {key: list(map(yaml.safe_load, default)) for [key], default in rows(section("policy", heading))}
    defaults = {field.alias: getattr(model(), name) for name, field in model.model_fields.items()}
    assert listed == {key: stated([value]) for key, value in json.loads(json.dumps(defaults)).items()}


def stated(defaults):
    """A page leaves an empty default out."""
    return [default for default in defaults if default not in (None, "", [], {})]


def chart_values(schema, values, prefix=""):
    for key, inner in schema["properties"].items():
        inner = schema["definitions"]["ramp"] if key == "ramp" else inner
        if "properties" in inner and key != "policy":
            yield from chart_values(inner, values[key], f"{prefix}{key}.")
        elif prefix or key not in ("global", "enabled"):  # Helm gives those two to any subchart
            yield prefix + key, values[key]


def test_chart_values_and_their_defaults():
    schema = json.loads((CHART / "values.schema.json").read_text())
    values = dict(chart_values(schema, yaml.safe_load((CHART / "values.yaml").read_text())))
    assert names(page("chart")) == sorted(values)
    for keys, defaults in rows(page("chart")):
        assert list(map(yaml.safe_load, defaults)) == stated(values[key] for key in keys), keys


def test_results():
    assert names(section("results", "Of a connection")) == sorted(Result)


def test_reasons_of_the_condition():
    reasons = found_in(ROOT / "egress_proxy", r'Readiness\(\s*"(\w+)"')
    assert names(section("results", "Of an alias")) == sorted(reasons)


def test_metrics_and_their_labels():
    listed = {name: labels for first, labels in rows(page("metrics")) for name in first}
    assert listed == {name: labels for name, _, *labels in (metric.value for metric in Metric)}


@pytest.mark.parametrize(("heading", "line"), [("Connections", Record), ("Requests", RequestLine)])
def test_log_fields(heading, line):
    assert names(section("log", heading)) == sorted(line.__struct_fields__)


def options(command):
    """Its own, and those of its subcommands, by their long names."""
    found = {
        name: option
        for option in command.params
        for name in option.opts + option.secondary_opts
        if name.startswith("--")
    }
    for subcommand in getattr(command, "commands", {}).values():
        found |= options(subcommand)
    return found


def flags_text(command):
    """A command has a section, or an item in the last one."""
    items = dict(re.findall(r"(?ms)^- `([-\w]+)`(.*?)(?=^- |\Z)", section("flags", "Other commands")))
    return items.get(command) or section("flags", command)


def test_commands():
    listed = re.findall(r"(?m)^(?:## |- `)([a-z][-\w]+)", page("flags"))
    assert sorted(listed) == sorted(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_and_their_defaults(command):
    text, taken = flags_text(command), options(cli.get_command(click.Context(cli), command))
    outside_tables = re.findall(r"`(--[-\w]+)`", re.sub(r"(?m)^\|.*", "", text))
    assert {*names(text), *outside_tables} == set(taken)
    for flags, listed in rows(text):
        defaults = [taken[flag].default for flag in flags]
        written = [each for default in defaults for each in as_written(default)]
        assert (listed if "| Default |" in text else []) == written, flags


def as_written(default):
    """In a cluster a listener's default has no host, and the page says so in words."""
    values = default if isinstance(default, list | tuple) else [default]
    return [re.sub("^:", "127.0.0.1:", value) for value in values if value and isinstance(value, str)]
