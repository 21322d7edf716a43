import json
from pathlib import Path
from typing import Any

import click

from egress_proxy.cli import options
from egress_proxy.cli.table import as_table
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.settings import Settings
from egress_proxy.model.facts import Facts
from egress_proxy.model.ramps import DEFAULT_RAMP, Ramps
from egress_proxy.model.routing.access import enforced
from egress_proxy.model.status.condition import NOT_CHECKED
from egress_proxy.model.status.readiness import readiness
from egress_proxy.model.status.steering import points_at_its_ramp
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.feeds import snapshot
from egress_proxy.sources.reports import Reports, read_reports

_PLAIN_TO_SEE = "PortNotExposed", "ClaimConflict", "NoRamp"  # a missing policy never causes these


@click.command()
@options.aliases
@options.kubeconfig
@options.cluster_domain
@options.policy
@options.intercept_hosts(help="With --aliases: the hosts that an alias may intercept. Repeats.")
@options.ramp_namespace
@options.ramp_service
@options.flag("--output", "-o", type=click.Choice(["table", "json"]), default="table", help="How to print.")
def aliases(
    aliases: Path | None,
    kubeconfig: Path | None,
    policy: Path | None,
    domains: tuple[str, ...],
    intercept_hosts: tuple[str, ...],
    ramp_namespace: str,
    ramp_service: str,
    output: str,
) -> None:
    """List the aliases, their ports, callers and settings, and say why any is not ready."""
    options.need_one_source(aliases, kubeconfig)
    api = None if aliases else Api(kubeconfig)
    facts = Facts(domains, has_pods=not aliases, ramps=Ramps(ramp_namespace, ramp_service))
    snapshot(facts, aliases, api, policy)
    if not api:
        facts.assume_listed(options.listed_hosts(intercept_hosts, domains))
    reports = read_reports(api, facts) if api else None
    rows = [
        _row(facts, alias, reports, *_verdict(facts, alias, reports, bool(policy)))
        for alias in sorted(facts.table, key=lambda alias: alias.id)
    ]
    click.echo(json.dumps(rows, indent=2) if output == "json" else _columns(rows))


def _verdict(
    facts: Facts, alias: Alias, reports: Reports | None, has_policy: bool
) -> tuple[bool | None, str]:
    """Whether it is ready, or None if that cannot be told; and why. The controller knows more than we do."""
    own = readiness(facts, alias)
    if not reports:
        return own.ready, own.message
    condition, seen = reports.condition(alias.id), reports.services.get(alias.id)
    if not own.ready and (has_policy or not condition or own.reason in ("BadAlias", "ClientCertExpired")):
        return False, own.message
    if not condition and not (seen and seen.annotated):
        return False, (
            "it has not opted in, so nothing leads it to the ramp; give it an egress-proxy/ annotation, "
            "or its namespace the label egress-proxy/steer=true"
        )
    installed = bool(facts.service_of(DEFAULT_RAMP))
    now = readiness(facts, alias, installed) if installed else own
    if not (verdict := condition or now).ready:
        return False, verdict.message
    # A condition goes stale while the controller is away.
    if installed and now.reason in _PLAIN_TO_SEE:
        return False, now.message
    if reports.doubts_secrets(facts.table.effective_alias(alias)):
        return None, f"{NOT_CHECKED}; run this in a ramp"
    if not condition and installed and not points_at_its_ramp(facts, alias):
        return None, "the controller has not said whether DNS leads it to the ramp"
    return True, verdict.message


def _callers(facts: Facts, alias: Alias) -> list[str]:
    """The namespaces that may call it."""
    owner = alias.id.namespace
    if not (facts.identifies and enforced(facts, alias)):
        return ["*"]
    others = () if facts.table.imported(alias) else alias.allow_namespaces
    if "*" in others and facts.policy.forbids_export(owner, "*"):
        others = tuple(facts.policy.of(owner).exports_to or ())
    return list(dict.fromkeys([owner, *(n for n in others if not facts.policy.forbids_export(owner, n))]))


def _row(
    facts: Facts, alias: Alias, reports: Reports | None, ready: bool | None, message: str
) -> dict[str, Any]:
    effective = alias if facts.problem(alias) else facts.table.effective_alias(alias)
    return {
        "alias": str(alias.id),
        "remote": effective.target or None,
        "mode": effective.mode,
        "ramp": facts.ramp_of(alias),
        "ready": ready,
        "problem": None if ready else message,
        "message": message,
        "ports": [{"port": port.number, "target_port": port.target} for port in effective.ports],
        "callers": _callers(facts, alias),
        "allow_namespaces": alias.allow_namespaces,
        **Settings.of(
            effective,
            facts.policy.logs_requests(alias.id.namespace, effective.id.namespace),
            facts.auth(effective) or (reports.auth(alias.id) if reports else None),
        ).values,
    }


def _columns(rows: list[dict[str, Any]]) -> str:
    lines = [["ALIAS", "REMOTE", "MODE", "READY", "PORTS", "CALLERS", "SETTINGS"]]
    for row in rows:
        line = [row["alias"], row["remote"] or "-", row["mode"]]
        if row["ready"]:
            ports = ",".join(":".join(map(str, dict.fromkeys(port.values()))) for port in row["ports"])
            ramp = [f"ramp: {row['ramp']}"] * (row["ramp"] != DEFAULT_RAMP)
            settings = "; ".join(filter(None, [*ramp, str(Settings(row))]))
            lines.append([*line, "yes", ports or "any", ",".join(row["callers"]), settings])
        else:
            lines.append([*line, f"{'unknown' if row['ready'] is None else 'no'}: {row['problem']}"])
    return as_table(lines)
