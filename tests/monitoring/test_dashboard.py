"""The dashboard's JSON, held to the models that Grafana generates from its own schema."""

import json

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models import dashboard, units

from tests.support.helm import CHART

DASHBOARD = json.loads((CHART / "dashboard.json").read_text())


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*path, key))
    else:
        yield path, value


def unknown_to_grafana(document):
    """The models drop whatever the schema does not have."""
    register_default_plugins()
    kept = json.loads(JSONEncoder().encode(dashboard.Dashboard.from_json(document)))
    return dict(leaves(document)).items() - dict(leaves(kept)).items()


def test_grafana_knows_every_field_and_unit():
    assert not unknown_to_grafana(DASHBOARD)
    assert {value for path, value in leaves(DASHBOARD) if path[-1] == "unit"} <= {
        *filter(lambda each: isinstance(each, str), vars(units).values())
    }


@pytest.mark.parametrize("field", ["gridPos", "legendFormat", "allValue"])
def test_a_misspelt_field_would_be_caught(field):
    assert unknown_to_grafana(json.loads(json.dumps(DASHBOARD).replace(field, field.lower())))


def test_it_answers_on_calls_questions_in_their_order():
    panels = sorted(DASHBOARD["panels"], key=lambda panel: panel["gridPos"]["y"])
    questions = ["What is failing?", "Whose fault is it?", "Who is calling?", "Who uses up the quota?"]
    assert [panel["title"] for panel in panels if panel["type"] == "row"][:4] == questions
    assert len({panel["id"] for panel in panels}) == len(panels)
