"""Who may use an alias, and which alias a port belongs to."""

from egress_proxy.model.aliases.alias import Alias, Protocol
from egress_proxy.model.callers import EVERYTHING, Scope
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.model.routing.route import WEB_PORTS


def enforced(facts: Facts, alias: Alias) -> bool:
    """`enforcement: report` relaxes nothing for an alias with a Secret: what a key did cannot be undone."""
    return facts.policy.enforced or bool(alias.secrets or facts.table.followed(alias).secrets)


def denial(facts: Facts, scope: Scope | None, alias: Alias) -> Reason | None:
    """Why the caller may not use the alias. With no `scope` callers have no identity, and everyone may."""
    if not scope:
        return None
    table, ours = facts.table, alias.id.namespace == scope.namespace
    if not ours and table.imported(alias):
        return Reason(
            f"{alias.id} is an import, which cannot be exported again", f"dial {table.imported(alias)} itself"
        )
    if cause := _consent(facts, alias, scope.namespace) or import_denial(facts, alias):
        return cause
    declared = (
        scope.links is None
        or alias.id in scope.links
        or (ours and AliasId(scope.namespace, EVERYTHING) in scope.links)
    )
    if not declared and facts.policy.of(scope.namespace).require_links:
        link = alias.id.name if ours else alias.id
        return Reason(f"{scope.namespace} has requireLinks", f"add {link} to the Pod's egress-proxy/links")
    return None


def check_ramp(facts: Facts, namespace: str) -> None:
    """Raises Refusal if the namespace's traffic must leave from another ramp, even under `report`."""
    if not facts.serves(facts.ramp_name, namespace):
        ramp = facts.policy.of(namespace).ramp
        service = facts.ramps.full_name(ramp, facts.table.domains)
        cause = f"the policy gives {namespace} the ramp {ramp}, and this is {facts.ramp_name}"
        raise Refusal(Result.WRONG_RAMP, cause, f"lead the client to {service}")


def import_denial(facts: Facts, alias: Alias) -> Reason | None:
    imported = facts.table.imported(alias)
    effective = facts.table.get(imported) if imported else None
    return _consent(facts, effective, alias.id.namespace) if effective else None


def intercepted(facts: Facts, namespace: str) -> list[tuple[str, Alias]]:
    """Each host that is intercepted for the namespace, with its alias or import.

    An import that is not granted has none, or it would tell of another namespace's remote.
    One that states a `server-name` has no other, whatever the exported alias is changed to.
    """
    return [
        (host, alias)
        for host, alias in facts.table.asking_to_intercept(namespace)
        if (alias.server_name or host) == host and not import_denial(facts, alias)
    ]


def claimants(facts: Facts, port: int, namespace: str | None) -> list[Alias]:
    """An import that is not granted claims nothing."""
    return [alias for alias in facts.table.claiming(port, namespace) if _granted(facts, alias)]


def contenders(facts: Facts, claimant: Alias, port: int, scope: Scope | None = None) -> list[Alias]:
    """The aliases whose clients the claim would capture: those of its namespace, and the caller's links."""
    nearby = facts.table.listing(port, claimant.id.namespace)
    linked = filter(None, map(facts.table.get, (scope and scope.links) or ()))
    nearby += [alias for alias in linked if not denial(facts, scope, alias)]
    return [alias for alias in nearby if captures(facts, claimant, alias, port)]


def captures(facts: Facts, claimant: Alias, other: Alias, port: int) -> bool:
    """Whether what a client meant for `other` could go to the claimant's remote."""
    ours, theirs = facts.table.followed(claimant), facts.table.followed(other)
    claimed, listed = ours.port(port), theirs.port(port)
    if ours.id == theirs.id or not (claimed and listed and theirs.ports and _granted(facts, other)):
        return False
    # An HTTP client names its alias, and a name beats the claim if the ramp waits to hear it.
    is_http = listed.protocol is Protocol.HTTP or (not listed.protocol and port in WEB_PORTS)
    return not is_http or bool(claimed.protocol and claimed.protocol.server_speaks_first)


def _granted(facts: Facts, alias: Alias) -> bool:
    return not (enforced(facts, alias) and import_denial(facts, alias))


def _consent(facts: Facts, alias: Alias, consumer: str) -> Reason | None:
    owner = alias.id.namespace
    if owner == consumer:
        return None
    if not {"*", consumer} & set(alias.allow_namespaces):
        return Reason(
            f"{alias.id} is not open to {consumer}", f"add {consumer} to its egress-proxy/allow-namespaces"
        )
    return facts.policy.forbids_export(owner, consumer)
