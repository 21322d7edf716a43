"""An import's own annotations are obeyed, or make it bad."""

import pytest

from egress_proxy.model.callers import Scope
from egress_proxy.model.results import Refusal
from egress_proxy.model.routing.lookup import find_route
from egress_proxy.model.routing.route import Wire
from tests.support.facts import facts_of, reasons
from tests.support.services import service


def importing(exported=None, **own):
    owners = service("shop/pay", allow_namespaces="bank", **exported or {})
    return facts_of(owners, service("bank/pay", None, "pay.shop.svc", **own))


def route(facts, namespace="bank"):
    return find_route(facts, Scope(namespace, ()), f"pay.{namespace}.svc", 80, Wire.HTTP)


@pytest.mark.parametrize(
    "own",
    [
        {"mode": "reencrypt"},
        {"remote_ca": "own.crt"},
        {"host_header": "preserve"},
        {"server_name": "other.test"},
        {"remote_tls": "legacy"},
        {"also_hosts": "cdn.test"},
    ],
    ids=str,
)
def test_a_setting_that_the_exported_alias_would_overrule_makes_the_import_bad(own):
    facts = importing(**own)
    assert reasons(facts) == {"shop/pay": "Ready", "bank/pay": "BadAlias"}
    with pytest.raises(Refusal, match=next(iter(own)).replace("_", "-")):
        route(facts)


def test_an_import_may_repeat_the_exported_alias():
    same = {"mode": "reencrypt", "host_header": "preserve", "pool": "false"}
    assert route(importing(same, server_name="remote.test", **same)).target.tls


def test_an_import_may_do_without_the_pool_but_not_turn_it_on():
    facts = importing(pool="false")
    assert (route(facts).effective_alias.pool, route(facts, "shop").effective_alias.pool) == (False, True)
    assert reasons(importing({"pool": "false"}, pool="true"))["bank/pay"] == "BadAlias"


def test_an_import_with_no_consent_learns_nothing_of_the_exported_settings():
    facts = facts_of(service("shop/pay"), service("bank/pay", None, "pay.shop.svc", mode="reencrypt"))
    assert reasons(facts)["bank/pay"] == "NotGranted"
