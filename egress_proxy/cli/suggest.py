import sys
from pathlib import Path
from typing import BinaryIO

import click

from egress_proxy.cli import options
from egress_proxy.cli.manifests import as_yaml
from egress_proxy.model.policy.policy import Policy
from egress_proxy.model.ramps import Ramps
from egress_proxy.report.suggestions import MAX_HOSTS, MAX_PORTS, Suggestions
from egress_proxy.sources.manifests import load_policy


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.File("rb", lazy=True))
@options.cluster_domain
@options.intercept_hosts(help="Print an alias that intercepts, for HTTPS to one of these. Repeats.")
@options.ramp_namespace
@options.ramp_service
@options.policy
def suggest(
    files: tuple[BinaryIO, ...],
    domains: tuple[str, ...],
    intercept_hosts: tuple[str, ...],
    ramp_namespace: str,
    ramp_service: str,
    policy: Path | None,
) -> None:
    """Print a Service for each host that was called with no alias.

    It reads the access log from each FILE, or from standard input, for the connections that
    `otherHosts: report` let through. Other lines are skipped.

    \b
      kubectl -n egress-system logs -l app.kubernetes.io/component=ramp --tail=-1 | egress-proxy suggest
    """
    found, listed = Suggestions(), options.listed_hosts(intercept_hosts, domains)
    for file in files or [sys.stdin.buffer]:
        with file:
            found.read(file)
    ramps, rules = Ramps(ramp_namespace, ramp_service), load_policy(policy) if policy else Policy()
    services = found.services(lambda each: ramps.full_name(rules.of(each).ramp, domains), listed)
    click.echo(as_yaml(services), nl=False)
    if found.overflowed:
        raise click.ClickException(
            f"more than {MAX_HOSTS} hosts, or {MAX_PORTS} ports of one; some are left out"
        )
    if not found.access_lines:
        click.echo("warning: no access line was read; each is a JSON object, in UTF-8", err=True)
    elif not found.ports:
        click.echo(
            "warning: no host was called without an alias; is the policy's otherHosts at report?", err=True
        )
