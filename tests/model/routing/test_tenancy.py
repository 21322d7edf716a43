"""Claims, and what `enforcement: report` leaves alone, as the model decides them."""

import pytest

from egress_proxy.model.callers import Scope
from egress_proxy.model.facts import Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.policy.policy import parse_policy
from egress_proxy.model.results import Refusal
from egress_proxy.model.routing.lookup import find_route, withdrawn
from egress_proxy.model.routing.route import Wire
from tests.support.facts import facts_of, reasons
from tests.support.services import reencrypt, service

SHOP, BANK = Scope("shop", ()), Scope("bank", ())
CLAIM = service("shop/cache", {6379: 6379}, claim_ports="true")
BANKS = service("bank/redis", {6379: 6379}, "bank.test", allow_namespaces="shop")
REPORT = {"enforcement": "report"}


def reached(facts, scope=SHOP, name=None, port=6379, wire=Wire.RAW):
    try:
        return str(find_route(facts, scope, name, port, wire).effective_alias.id)
    except Refusal as refusal:
        return refusal.result


@pytest.mark.parametrize("scope", [SHOP, None])
@pytest.mark.parametrize(
    "other",
    [service("shop/other", {6379: 1}), service("shop/other", None, "redis.bank.svc")],
    ids=["its own port", "an imported one"],
)
def test_a_claim_on_a_port_that_another_alias_lists_is_a_conflict(other, scope):
    facts = facts_of(CLAIM, other, BANKS)
    assert reached(facts, scope) == "no_name"
    assert reached(facts, scope, "cache.shop.svc") == "shop/cache"
    assert reasons(facts) == {
        "shop/cache": "ClaimConflict",
        "shop/other": "ClaimConflict",
        "bank/redis": "Ready",
    }


@pytest.mark.parametrize(
    "other",
    [
        service("shop/other", {6380: 6379}),
        service("shop/other"),
        service("shop/other", None, "cache.shop.svc"),
        service("shop/other", None, "closed.bank.svc"),
    ],
    ids=["another port", "no ports", "the same remote", "not granted"],
)
def test_a_claim_stands_beside_what_it_cannot_capture(other):
    facts = facts_of(CLAIM, other, service("bank/closed", {6379: 6379}))
    assert (reached(facts), reasons(facts)["shop/cache"]) == ("shop/cache", "Ready")


@pytest.mark.parametrize(("spoken", "result"), [("redis", "shop/db"), ("mysql", "no_name")])
def test_an_http_alias_may_share_the_port_only_if_its_clients_are_told_apart(spoken, result):
    claim = service("shop/db", {6379: 1}, app_protocol=spoken, claim_ports="true")
    assert reached(facts_of(claim, service("shop/web", {6379: 1}, app_protocol="http"))) == result


def test_a_pod_that_links_another_alias_on_the_port_is_not_captured():
    facts = facts_of(CLAIM, BANKS, service("bank/closed", {6379: 6379}))
    assert reached(facts, Scope("shop", (AliasId("bank", "redis"),))) == "no_name"
    assert reached(facts, Scope("shop", (AliasId("bank", "closed"),))) == "shop/cache"


@pytest.fixture(params=["credentials", "client_cert"])
def keyed(request):
    return {request.param: "key"}


@pytest.mark.parametrize(
    ("scope", "name", "policy"),
    [
        (BANK, "pay.shop.svc", {}),
        (BANK, "import.bank.svc", {}),
        (SHOP, "pay.shop.svc", {"namespaces": {"shop": {"requireLinks": True}}}),
        (SHOP, "pay.shop.svc", {"allowHosts": []}),
    ],
    ids=["consent", "an import", "links", "allowHosts"],
)
def test_report_relaxes_nothing_once_the_alias_has_a_secret(keyed, scope, name, policy):
    imports = service("bank/import", None, "pay.shop.svc")
    before = facts_of(reencrypt("shop/pay"), imports, policy=REPORT | policy)
    route = find_route(before, scope, name, 443, Wire.TLS)
    assert route.would_deny and not withdrawn(before, scope, route)
    after = facts_of(reencrypt("shop/pay", **keyed), imports, policy=REPORT | policy)
    assert reached(after, scope, name, 443, Wire.TLS) == "denied"
    assert withdrawn(after, scope, route) == route.would_deny


def test_under_report_an_import_of_a_secret_needs_consent_to_be_ready_or_to_claim(keyed):
    imports = service("bank/import", None, "pay.shop.svc", claim_ports="true")
    facts = facts_of(reencrypt("shop/pay", {6379: 1}, **keyed), imports, policy=REPORT)
    assert (reasons(facts)["bank/import"], reached(facts, BANK)) == ("NotGranted", "no_name")
    facts.put(Kind.POLICY, None, parse_policy(REPORT | {"allowHosts": []}))
    assert reasons(facts)["shop/pay"] == "HostDenied"


def test_under_report_the_real_name_is_no_way_round_the_rules_of_a_secret(keyed):
    facts = facts_of(
        reencrypt("shop/pay", allow_requests="GET /", **keyed), policy=REPORT | {"otherHosts": "report"}
    )
    assert reached(facts, SHOP, "remote.test", 443, Wire.TLS) == "denied"
