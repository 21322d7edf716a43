import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from egress_proxy.cli import options
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.settings import Settings
from egress_proxy.model.facts import REMOTE_CA, Facts, Inside, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.parsers import split_list
from egress_proxy.model.policy.guard import Range
from egress_proxy.model.results import BadInput
from egress_proxy.model.secrets.secret import Secret, SecretId
from egress_proxy.model.status.readiness import closed_address, readiness, unexposed
from egress_proxy.sources.manifests import (
    Found,
    contents_of,
    find_files,
    is_kustomization,
    merge,
    merge_secrets,
    policy_in,
    read_documents,
)

CONNECT_PORT = 3128  # the chart's


@dataclass
class _Findings:
    facts: Facts
    aliases: list[Found] = field(default_factory=list)
    secrets: list[tuple[SecretId, Secret]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    mistakes: dict[AliasId, list[str]] = field(default_factory=dict)  # among the problems already
    warnings: list[str] = field(default_factory=list)
    has_policy: bool = False

    def read(self, path: Path) -> None:
        empty = True
        for file in find_files(path):
            try:
                documents = read_documents(file)
                empty &= not documents
                self._take(file, documents)
            except BadInput as error:
                empty = False
                self.problems.append(str(error))
        if empty:
            self.warnings.append(f"{path}: no documents, so nothing was checked there")

    def _take(self, file: Path, documents: list[dict[str, Any]]) -> None:
        contents = contents_of(file, documents)
        self.aliases += contents.aliases
        self.secrets += contents.secrets
        self.facts.remote_cas.update(contents.remote_cas)
        self.problems += map(str, contents.mistakes)
        self.mistakes.update((each.service, each.findings) for each in contents.mistakes)
        has_objects = any(document.keys() & {"kind", "apiVersion", "spec"} for document in documents)
        if documents and not has_objects and not is_kustomization(file):
            self.facts.policy = policy_in(file, documents)
            self.has_policy = True

    def judge(self, ramp: Inside | None, listed: tuple[str, ...]) -> None:
        facts, merged = self.facts, merge(self.aliases).values()
        facts.secrets, facts.reads_secrets = merge_secrets(self.secrets), False  # they are often made apart
        for _, alias in merged:
            elsewhere = alias.id.namespace not in facts.remote_cas  # that ConfigMap is often made apart
            facts.put(Kind.SERVICE, alias.id, replace(alias, remote_ca=None) if elsewhere else alias)
        if listed:
            facts.assume_listed(listed)
        for (file, written), alias in zip(merged, facts.table, strict=True):
            if (verdict := readiness(facts, alias)).ready and ramp:
                verdict = unexposed(alias, facts.table.effective_alias(alias), ramp) or verdict
            if not verdict.ready:
                if verdict.message not in self.mistakes.get(alias.id, ()):
                    self.problems.append(f"{file}: {alias.id}: {verdict.message}")
            elif not facts.table.imported(alias):
                self.warnings += [f"{file}: {alias.id}: {doubt}" for doubt in self._doubts(written)]

    def _doubts(self, alias: Alias) -> Iterator[str]:
        """Yields a warning for each setting that needs something which these files lack."""
        if alias.remote_ca and alias.id.namespace not in self.facts.remote_cas:
            yield (
                f"egress-proxy/remote-ca: the ConfigMap {alias.id.namespace}/{REMOTE_CA} is not among these "
                "files, and the alias is bad without it"
            )
        if alias.intercept and not self.facts.real_names:
            yield f"egress-proxy/intercept: bad unless {alias.real_name} is listed; give --intercept-hosts"
        for host in alias.target, *alias.other_hosts, *alias.also_hosts:
            if cause := closed_address(self.facts, alias, host):
                yield str(cause)

    def settings(self) -> Iterator[str]:
        """Yields lines that show each setting which is not at its default."""
        table, policy = self.facts.table, self.facts.policy
        for alias in table:
            effective = table.effective_alias(alias)
            if settings := str(Settings.of(effective, auth=self.facts.auth(effective))):
                yield f"{alias.id}: {settings}"
            for secret_id in sorted(alias.secrets - self.facts.secrets.keys()):
                yield f"{alias.id}: the Secret {secret_id} is not among these files, so it was not checked"
        if policy.log_requests:
            yield "policy: logRequests: true"
        elif logged := list(filter(policy.logs_requests, policy.namespaces)):
            yield f"policy: logRequests: true in {', '.join(logged)}"


def _parse_ports(text: str) -> Inside:
    items = split_list(text.lower())
    if not (ports := tuple(options.parse_port(item) for item in items if item != "connect")):
        raise ValueError("expected ports, such as 80,443")
    return Inside((), ports, CONNECT_PORT if "connect" in items else None)


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@options.cluster_domain
@options.allow_range
@options.intercept_hosts(help="The chart's intercept.hosts. Fail an alias that intercepts another.")
@options.flag("--strict", is_flag=True, help="Fail on a warning too.")
@options.flag(
    "--ramp-ports",
    type=options.Parsed("ports", _parse_ports),
    help="The chart's ports, as in 80,443, and `connect` if that is enabled. Fail an alias with another.",
)
def check(
    paths: tuple[Path, ...],
    domains: tuple[str, ...],
    allow_ranges: tuple[Range, ...],
    intercept_hosts: tuple[str, ...],
    strict: bool,
    ramp_ports: Inside | None,
) -> None:
    """Validate manifests or a policy, with no cluster.

    Each PATH is a file or a folder. They are checked together, so an import finds its alias in another
    file, and aliases are held to a policy among them. A file with no `kind` in it is a policy.
    Exits 1 if there is a problem. An address that the ramp would not dial, or a remote-ca that is not among
    the files, is a warning.

    \b
      helm template ./my-app | egress-proxy check --strict /dev/stdin
    """
    findings = _Findings(Facts(domains, allow_ranges, has_pods=True))  # as a cluster would judge them
    for path in paths:
        findings.read(path)
    findings.judge(ramp_ports, options.listed_hosts(intercept_hosts, domains))
    for warning in findings.warnings:
        click.echo(f"warning: {warning}", err=True)
    for problem in findings.problems:
        click.echo(problem)
    if findings.problems or (strict and findings.warnings):
        sys.exit(1)
    for line in findings.settings():
        click.echo(line)
    count = len(findings.facts.table)
    policy = ", and a policy" if findings.has_policy else ""
    click.echo(f"ok: {count} {'alias' if count == 1 else 'aliases'}{policy}")
