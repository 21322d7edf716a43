"""The model's view of some manifests, with no process."""

from pathlib import Path

from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.policy.policy import parse_policy
from egress_proxy.model.status.readiness import readiness
from egress_proxy.sources.manifests import aliases_in


def facts_of(*manifests, policy=None):
    facts = Facts(("cluster.local",), has_pods=True)
    facts.reads_secrets = False
    facts.put(Kind.POLICY, None, parse_policy(policy or {}))
    for _, alias in aliases_in(Path(), list(manifests)):
        facts.put(Kind.SERVICE, alias.id, alias)
    return facts


def reasons(facts):
    return {str(alias.id): readiness(facts, alias).reason for alias in facts.table}
