"""Which name a Pod is given for an alias that it links."""

from collections.abc import Sequence

from egress_proxy.model.aliases.alias import Alias, Mode
from egress_proxy.model.callers import Scope
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import is_address, is_host_name
from egress_proxy.model.results import Refusal
from egress_proxy.model.routing.lookup import find_route
from egress_proxy.model.routing.route import Wire


def fit_for_hosts_file(name: str, domains: Sequence[str]) -> bool:
    """The API server refuses an underscore, and an alias's owner must not capture a local name."""
    local = "." not in name or name.endswith(tuple(f".{zone}" for zone in ("svc", "localhost", *domains)))
    fit = is_host_name(name) and not is_address(name) and "_" not in name
    return fit and not local and name != "kubernetes.default"


def name_that_verifies(facts: Facts, alias: Alias) -> str | None:
    """The real name, if the client will see the remote's own certificate.

    None where the alias's name serves as well, since that one follows a change of target.
    """
    if facts.problem(alias):
        return None
    effective = facts.table.effective_alias(alias)
    ports = [port.number for port in effective.ports if 80 not in (port.number, port.target)]
    plain_http = effective.inspects_requests or (effective.ports and not ports)
    if effective.mode is Mode.REENCRYPT or effective.preserve_host or plain_http:
        return None
    return effective.target if fit_for_hosts_file(effective.target, facts.table.domains) else None


def leads_elsewhere(facts: Facts, scope: Scope, alias: Alias, real_name: str) -> bool:
    """Another alias may pass the same name to another port."""
    names = real_name, alias.id.long_names(facts.table.domains)[-1]
    for port in [port.number for port in facts.table.effective_alias(alias).ports] or [443]:
        try:
            real, own = (find_route(facts, scope, name, port, Wire.TLS).target for name in names)
        except Refusal:
            return True
        if (real.host, real.port) != (own.host, own.port):
            return True
    return False
