"""Outages and ordinary traffic, as series for promtool. Each has twenty good minutes first."""

import json
from collections import defaultdict
from itertools import accumulate
from pathlib import Path

import pytest

from tests.support.helm import output, run

RULES = Path(__file__).parents[2] / "manifests/chart/alerts.yaml"
BEFORE = 20  # minutes


def answers(count, status=200, source="remote", caller="shop", seconds=0.2):
    """What that many answers add to each counter."""
    labels = f'caller_namespace="{caller}",status="{status}",source="{source}"'
    timed = count * (source == "remote")
    return [
        ("responses_total", labels, count),
        ("requests_total", f'code="{status // 100}xx"', count),
        ("requests_total", 'code="none"', 0),
        ("response_seconds_count", "", timed),
        ("response_seconds_bucket", 'le="5.0"', timed * (seconds <= 5)),
        ("stalled_responses", "", 0),
    ]


def late(count, cause):
    return [*answers(count), ("late_failures_total", f'caller_namespace="shop",cause="{cause}"', count)]


def ended(count, result):
    return [("connections_total", f'result="{result}"', count)]


def given_up(count):
    return [("requests_total", 'code="none"', count)]


def stalled(count):
    return [("stalled_responses", "", count)]


USUAL = answers(300) + ended(10, "ok")
SLOW = answers(3, seconds=20)  # the one client that sent 300 a minute
POLLS = answers(4, seconds=30)
# What each minute brings from then on, and the alert that must fire at minute 5.
OUTAGES = {
    "its Secret is deleted": ([ended(10, "bad_alias")], "RemoteFailing"),
    "401": ([answers(300, 401)], "RemoteErrors"),
    "429": ([answers(300, 429)], "RemoteErrors"),
    "the ramp's limit": ([answers(300) + answers(900, 429, "ramp", "batch")], "RateLimited"),
    "slow, and the client waits": ([SLOW], "RemoteSlow"),
    "slow, and more come": ([answers(300, seconds=20)], "RemoteSlow"),
    "slow, and clients give up": ([given_up(6)], "RemoteNotAnswering"),
    "stalls, and clients wait": ([answers(3) + stalled(3), stalled(3)], "RemoteStalling"),
    "stalls, and clients start again": ([late(6, "stalled") + stalled(1)], "RemoteStalling"),
    "503": ([answers(300, 503)], "RemoteErrors"),
    "503 to a tenth": ([answers(270) + answers(30, 503)], "RemoteErrors"),
    "503 to a rare caller": ([answers(1, 503)], "RemoteErrors"),
    "its token server fails": ([answers(300, 502, "ramp")], "RemoteErrors"),
    "gRPC fails under 200": ([late(300, "grpc_unavailable")], "RemoteErrors"),
}
# The minutes before, and those after.
ORDINARY = {
    "404s": (USUAL, [answers(100) + answers(200, 404) + late(50, "grpc_not_found")]),
    "one 401": (answers(0, 401), [answers(1, 401), []]),
    "one 503": (answers(0, 503), [answers(1, 503), []]),
    "401s that ask for a login": (USUAL, [USUAL + answers(100, 401)]),
    "4% get a 5xx": (USUAL, [answers(288) + answers(12, 500)]),
    "a rule refuses a caller": (USUAL, [answers(300, 403, "ramp")]),
    "long polls": ([], [POLLS]),
    "long polls go on when other calls stop": (USUAL + POLLS, [POLLS]),
    "long polls that clients end": (answers(1) + given_up(4), [answers(1) + given_up(4)]),
    "one slow answer": (USUAL, [answers(1, seconds=20), []]),
    "watches go on when other calls stop": (USUAL + stalled(50), [stalled(50)]),
    "one silent stream": (USUAL, [answers(1) + stalled(1), stalled(1)]),
    "clients hang up on a stream": (USUAL, [late(300, "cut")]),
}
EXPECTED = {f"EgressProxy{alert}" for _, alert in OUTAGES.values()}


def case(name, before, after, checks):
    """The last of `after` repeats. A counter's series begins with its first count, as the ramp's do."""
    minutes = [before] * BEFORE + after + after[-1:] * 100
    series = defaultdict(dict)
    for at, minute in enumerate(minutes):
        for metric, labels, count in minute:
            counts = series[metric, labels]
            counts[at] = counts.get(at, 0) + count
    inputs = []
    for (metric, labels), counts in series.items():
        values = [counts.get(at, 0) for at in range(min(counts), len(minutes))]
        values = values if metric == "stalled_responses" else accumulate(values)
        text = " ".join(["_"] * (min(counts) + 1) + list(map(str, values)))
        inputs.append({"series": f'egress_proxy_{metric}{{alias="shop/pay",{labels}}}', "values": text})
    queries = [
        {
            "expr": f"count by (alertname, caller_namespace) ({expression})",
            "eval_time": f"{BEFORE + minute}m",
            "exp_samples": [{"labels": labels_of(alert), "value": 1}] if alert else [],
        }
        for minute, expression, alert in checks
    ]
    return {"name": name, "interval": "1m", "input_series": inputs, "promql_expr_test": queries}


def labels_of(alert):
    return f'{{alertname="EgressProxy{alert}"' + ',caller_namespace="batch"' * (alert == "RateLimited") + "}"


FIRING = 'ALERTS{alias="shop/pay", alertstate="firing"}'


@pytest.fixture
def promtool(tmp_path):
    def check(cases):
        (tmp_path / "cases").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
        output(run("promtool", "test", "rules", tmp_path / "cases"))

    return check


def test_each_outage_fires_within_five_minutes_and_for_as_long_as_it_lasts(promtool):
    promtool(
        [
            case(name, USUAL, after, [(0, FIRING, None), (5, FIRING, alert), (90, FIRING, alert)])
            for name, (after, alert) in OUTAGES.items()
        ]
    )


def test_an_outage_that_changes_its_face_goes_on_firing_and_then_ends(promtool):
    after = [answers(300, 429)] * 4 + [answers(300, 503)] * 4 + [SLOW] * 9 + [USUAL]
    checks = [(minute, FIRING, "RemoteErrors") for minute in range(5, 10)]
    promtool(
        [case("429, 503, slow", USUAL, after, [*checks, (13, FIRING, "RemoteSlow"), (21, FIRING, None)])]
    )


def test_the_ramps_own_429s_do_not_hide_a_dead_remote(promtool):
    after = [answers(2400, 429, "ramp") + answers(100, 503)]
    errors = FIRING.replace("{", '{alertname=~".*Errors", ')
    promtool([case("both", USUAL, after, [(5, errors, "RemoteErrors")])])


def test_ordinary_traffic_fires_nothing(promtool):
    ever = [(30, f"count_over_time({FIRING}[1h])", None)]
    promtool([case(name, before, after, ever) for name, (before, after) in ORDINARY.items()])
