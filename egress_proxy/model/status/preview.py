"""How an alias would fare if it were applied, as far as that takes nothing of any tenant's."""

from collections.abc import Sequence
from dataclasses import replace

from egress_proxy.model.aliases.alias import Alias, Mode
from egress_proxy.model.facts import Facts, Inside, Kind
from egress_proxy.model.ramps import DEFAULT_RAMP, Ramps
from egress_proxy.model.status.readiness import readiness


def problem_alone(
    alias: Alias, domains: Sequence[str], ramps: Ramps, service: Inside | None = None
) -> str | None:
    """Finds a problem that no other alias or policy could mend. With `service`, it checks ports too."""
    facts = Facts(domains, has_pods=True, ramps=ramps)
    facts.reads_secrets = False
    facts.put(Kind.SERVICE, ramps.service_of(DEFAULT_RAMP), service)
    if (imported := facts.table.imported(alias)) and not ramps.with_service(imported):
        exported = Alias(imported, target="remote.invalid", allow_namespaces=("*",))
        if alias.intercept or alias.inspects_requests:
            exported = replace(exported, mode=Mode.REENCRYPT, intercept=alias.intercept)
        facts.put(Kind.SERVICE, imported, exported)
    alias = replace(alias, remote_ca=None, stated=frozenset())
    facts.put(Kind.SERVICE, alias.id, alias)
    verdict = readiness(facts, alias, installed=bool(service))
    return None if verdict.ready or verdict.reason == "AddressDenied" else verdict.message
