"""The steps by which a namespace moves to another ramp."""

import pytest

from egress_proxy.model.facts import Inside, Kind
from egress_proxy.model.policy.policy import parse_policy
from egress_proxy.model.ramps import Ramps
from egress_proxy.model.status.handover import STEP, next_steering
from tests.support.facts import facts_of

RAMPS = "default", "pay", "spare"


@pytest.fixture
def facts():
    facts = facts_of()
    for number, ramp in enumerate(RAMPS):
        facts.put(Kind.SERVICE, facts.ramps.service_of(ramp), Inside((f"10.96.0.{number}",), (443,)))
    step(facts, 0)
    return facts


def give(facts, ramp, namespace="shop"):
    facts.put(Kind.POLICY, None, parse_policy({"namespaces": {namespace: {"ramp": ramp}}}))


def step(facts, now, steered=True, fit=True, running=RAMPS):
    facts.put(Kind.STEERING, None, next_steering(facts, now, running, lambda _: steered, lambda _: fit))
    return state(facts)


def state(facts, namespace="shop"):
    """Where DNS leads, and who serves."""
    return facts.steered_to(namespace), [ramp for ramp in RAMPS if facts.serves(ramp, namespace)]


@pytest.mark.parametrize("named", ["shop", "*"])
def test_both_serve_from_before_dns_changes_until_long_after(facts, named):
    both = ["default", "pay"]
    give(facts, "pay", named)
    assert state(facts) == ("default", both)  # this ramp has the policy before the controller does
    assert step(facts, 1) == ("default", both)
    assert step(facts, 2, fit=False) == ("default", both)
    assert step(facts, 3) == ("pay", both)
    assert step(facts, 2 + STEP) == ("pay", both)
    assert step(facts, 3 + STEP) == ("pay", ["pay"])
    assert state(facts, "bank") == (("pay", ["pay"]) if named == "*" else ("default", ["default"]))


def test_a_ramp_whose_policy_is_late_follows_the_controller(facts):
    give(facts, "pay")
    step(facts, 1)
    give(facts, "default")
    assert facts.serves("pay", "shop")


def test_a_tenant_cannot_stay_by_never_being_fit(facts):
    give(facts, "pay")
    for now in 1, 1 + STEP:
        step(facts, now, fit=False)
    assert step(facts, 1 + 2 * STEP, fit=False) == ("pay", ["pay"])


def test_dns_never_leads_to_a_ramp_with_no_ready_pod(facts):
    give(facts, "pay")
    for now in 1, 2, 1 + STEP, 1 + 5 * STEP:
        assert step(facts, now, running=["default"]) == ("default", ["default", "pay"])
    assert step(facts, 2 + 5 * STEP)[0] == "pay"


def test_a_move_back_leaves_no_record(facts):
    before = facts.steering
    for start, ramp in (0, "pay"), (10, "default"):
        give(facts, ramp)
        assert [step(facts, start + each)[0] for each in (1, 2)][-1] == ramp
    assert state(facts) == ("default", ["default", "pay"])
    step(facts, 20 + STEP)
    assert facts.steering == before


def test_a_namespace_with_nothing_to_steer_moves_at_once(facts):
    give(facts, "pay")
    assert step(facts, 1, steered=False) == ("pay", ["pay"])


def test_no_ramp_stands_in_for_a_missing_one(facts):
    give(facts, "typo")
    assert state(facts)[1] == []
    assert step(facts, 1) == ("typo", [])
    give(facts, "pay")
    assert step(facts, 2) == ("pay", ["pay"])


def test_with_no_record_the_policy_holds_at_once(facts):
    facts.put(Kind.STEERING, None, {})
    give(facts, "pay")
    assert step(facts, 1) == ("pay", ["pay"])


@pytest.mark.parametrize(
    ("account", "ramp"),
    [
        ("egress-system:egress-proxy", "default"),
        ("egress-system:egress-proxy-pay", "pay"),
        ("egress-system:egress-proxy-default", None),
        ("egress-system:egress-proxy-", None),
        ("egress-system:egress-proxypay", None),
        ("shop:egress-proxy", None),
    ],
)
def test_one_account_stands_for_each_ramp(account, ramp):
    assert Ramps().with_user(f"system:serviceaccount:{account}") == ramp


@pytest.mark.parametrize("value", [None, "", "Not a name", "x" * 41, 7])
def test_a_bad_name_is_refused(value):
    with pytest.raises(ValueError, match="ramp"):
        parse_policy({"namespaces": {"shop": {"ramp": value}}})
