"""What a Pod with HTTPS_PROXY dials directly."""

import pytest

from egress_proxy.model.callers import Scope
from egress_proxy.model.facts import Kind
from egress_proxy.model.pods.no_proxy import direct
from egress_proxy.sources.cluster.services import digest_service
from tests.support.facts import facts_of
from tests.support.services import core, service


@pytest.mark.parametrize("theirs", ["dev/vendor", "dev/dor"])
def test_another_tenants_service_takes_no_real_name_away_from_the_ramp(theirs):
    facts = facts_of(service("shop/api", None, "api.vendor.dev"))
    for name in theirs, "dev/traces":
        facts.put(Kind.SERVICE, *digest_service(core("Service", name, spec={"clusterIPs": ["10.96.0.9"]})))
    entries = direct(facts, Scope("shop", None), []).entries
    assert "traces.dev" in entries
    assert not any("api.vendor.dev".endswith(entry) for entry in entries)  # some clients look for no dot
