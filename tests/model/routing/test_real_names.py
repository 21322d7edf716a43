"""For whom a real name is intercepted, and that it is no way round an alias's rules."""

import pytest

from egress_proxy.model.callers import Scope
from egress_proxy.model.facts import Kind
from egress_proxy.model.pods.no_proxy import direct
from egress_proxy.model.policy.policy import parse_policy
from egress_proxy.model.results import Refusal
from egress_proxy.model.routing.lookup import find_route
from egress_proxy.model.routing.route import Wire
from egress_proxy.sources.cluster.services import digest_service
from tests.support.facts import facts_of
from tests.support.services import core, reencrypt, service

HOST = "api.vendor.dev"


def vendor(**more):
    return reencrypt("shop/pay", {443: 443}, HOST, **{"intercept": "true", "allow_namespaces": "ops"} | more)


def importing(namespace, **more):
    return service(f"{namespace}/pay", None, "pay.shop.svc", intercept="true", **more)


def listed(*manifests):
    facts = facts_of(*manifests)
    facts.assume_listed((HOST,))
    return facts


def reached(facts, namespace, port=443, wire=Wire.TLS):
    try:
        return find_route(facts, Scope(namespace, None), HOST, port, wire).label
    except Refusal as refusal:
        return refusal.result


@pytest.mark.parametrize(("namespace", "proxied"), [("shop", True), ("ops", True), ("bank", False)])
def test_no_proxy_leaves_an_intercepted_name_to_the_ramp_and_tells_no_stranger_of_it(namespace, proxied):
    facts = listed(vendor(), importing("ops"), importing("bank"))
    inside = core("Service", "dev/vendor", spec={"clusterIPs": ["10.96.0.9"]})
    facts.put(Kind.SERVICE, *digest_service(inside))
    entries = direct(facts, Scope(namespace, None), []).entries
    assert any(HOST.endswith(entry) for entry in entries) != proxied


def test_an_import_that_is_not_granted_changes_nothing():
    facts = listed(vendor(), importing("bank"), service("bank/direct", {443: 443}, HOST))
    assert reached(facts, "bank") == "bank/direct"


@pytest.mark.parametrize(("stated", "result"), [(HOST, "ops/pay"), ("api.other.dev", "ops/direct")])
def test_an_import_that_states_its_host_is_turned_to_no_other(stated, result):
    facts = listed(vendor(), importing("ops", server_name=stated), service("ops/direct", {443: 443}, HOST))
    assert reached(facts, "ops") == result


@pytest.mark.parametrize(
    ("more", "port", "wire", "result"),
    [
        ({}, 443, Wire.HTTP, "shop/pay"),
        ({}, 443, Wire.RAW, "denied"),
        ({}, 80, Wire.HTTP, "no_port"),
        ({"intercept": "false"}, 443, Wire.TLS, "denied"),
        ({"timeout": "soon"}, 443, Wire.TLS, "bad_alias"),
    ],
)
def test_other_hosts_report_is_no_way_round_the_rules(more, port, wire, result):
    facts = listed(vendor(allow_requests="GET /", **more))
    facts.put(Kind.POLICY, None, parse_policy({"otherHosts": "report"}))
    assert reached(facts, "shop", port, wire) == result
