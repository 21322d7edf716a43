"""`otherHosts: report`: a real name that has no alias passes through, and is logged."""

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.annotations import NEED_HTTP, listed
from egress_proxy.model.callers import Scope
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId, is_address, is_host_name, is_local_name
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.model.routing.access import check_ramp, denial, enforced
from egress_proxy.model.routing.route import Route
from egress_proxy.model.routing.target import Target

NO_ALIAS = "no alias"  # starts the log's detail


def other_host(facts: Facts, scope: Scope | None, name: str, port: int) -> Route | None:
    """None if the policy leaves it to the aliases. Raises Refusal."""
    if not scope or not facts.policy.reports_other_hosts(scope.namespace):
        return None
    if not is_address(name) and (not is_host_name(name) or is_local_name(name, facts.table.domains)):
        return None
    # Even under `enforcement: report`: it is all that keeps this from being an open proxy.
    if cause := facts.policy.forbids(scope.namespace, name):
        raise Refusal(Result.DENIED, *cause)
    if alias := _inspecting(facts, scope, name):
        cause = Reason(
            f"{name} is the remote of {alias.id}, which has {listed(NEED_HTTP, 'or')}",
            f"dial {alias.id.long_names(())[0]}",
        )
        raise Refusal(Result.DENIED, *cause)
    check_ramp(facts, scope.namespace)
    owner = AliasId(scope.namespace, "")  # so its sessions and idle connections are this namespace's alone
    return Route(owner, Alias(owner, target=name), Target(owner, name, port, name), None)


def _inspecting(facts: Facts, scope: Scope, name: str) -> Alias | None:
    """An alias that the caller has, imports or links, whose bounds the real name would be a way round."""
    table, linked = facts.table, {*(scope.links or ())}
    for effective in table.inspecting(name):
        for alias in effective, *table.importing(effective.id):
            ours = alias.id.namespace == scope.namespace or alias.id in linked
            if ours and enforced(facts, alias) and not denial(facts, scope._replace(links=None), alias):
                return alias
    return None
