"""Compare the proxy's CPU time per request with that of tuned HAProxy, nginx and Traefik.

Each proxy runs on one core; the load and the remote share another. Everything stays on loopback.
The table goes to standard output and progress to standard error. Any failed request voids the run.
"""

import platform
import ssl
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import click

if not __package__:  # Run as a file, so Python put this folder on the path instead of its parent.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from egress_proxy.connection.io.compiled import load as compiled
from loadtest.support.chart import as_svg
from loadtest.support.lab import Lab, open_lab
from loadtest.support.load import WORKLOADS, Workload
from loadtest.support.measure import Cell, check_generator, measure
from loadtest.support.peers import PEERS, Peer
from loadtest.support.programs import DEFAULT_PREFIX, Program
from loadtest.support.proxies import OURS, start_ours, start_peers
from loadtest.support.ramp import Mode, dns_name
from loadtest.support.remote import start_remote
from loadtest.support.table import Setup, as_json, as_markdown, cells_from_json, describe_machine, summary

Plan = Sequence[tuple[Mode, Workload]]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--mode",
    "modes",
    type=click.Choice([mode.value for mode in Mode]),
    multiple=True,
    default=[mode.value for mode in Mode],
    help="Repeats.",
)
@click.option(
    "--workload",
    "workloads",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    default=list(WORKLOADS),
    help="Repeats. pooled and h2 run in http mode only.",
)
@click.option("--rounds", type=click.IntRange(min=1), default=7, help="Rounds for each proxy in a cell.")
@click.option("--seconds", type=click.IntRange(min=1), default=1, help="The length of a round.")
@click.option(
    "--prefix",
    type=click.Path(path_type=Path),
    default=DEFAULT_PREFIX,
    help="The conda-forge prefix that holds Traefik and nginx.",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write every round of every proxy to this file.",
)
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also draw the ratios in this SVG file.",
)
@click.option(
    "--from-json",
    "saved",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Measure nothing: draw --chart from the file that an earlier --json wrote.",
)
def main(
    modes: Sequence[str],
    workloads: Sequence[str],
    rounds: int,
    seconds: int,
    prefix: Path,
    json_path: Path | None,
    chart: Path | None,
    saved: Path | None,
) -> None:
    if saved:
        _redraw(saved, chart)
        return
    plan = _plan(modes, workloads)
    peers = {peer: peer.find(prefix) for peer in PEERS if any(mode in peer.modes for mode, _ in plan)}
    setup = Setup(describe_machine(), _versions(plan, peers), rounds, seconds)
    _warn_of_old_runtime()
    with open_lab() as lab:
        cells = list(_run(lab, plan, peers, setup))
    click.echo(as_markdown(setup, cells))
    if json_path:
        json_path.write_text(as_json(setup, cells))
    if chart:
        chart.write_text(as_svg(cells))


def _redraw(saved: Path, chart: Path | None) -> None:
    if not chart:
        raise click.UsageError("--from-json needs --chart")
    try:
        chart.write_text(as_svg(cells_from_json(saved.read_text())))
    except (ValueError, KeyError, TypeError) as error:
        raise click.ClickException(f"{saved} is not a file that --json wrote: {error!r}") from error


def _plan(modes: Sequence[str], workloads: Sequence[str]) -> Plan:
    chosen = [workload for name, workload in WORKLOADS.items() if name in workloads]
    plan = [(mode, each) for mode in Mode if mode in modes for each in chosen if mode in each.modes]
    if not plan:
        raise click.UsageError("pooled and h2 run in http mode only")
    return plan


def _run(lab: Lab, plan: Plan, peers: Mapping[Peer, Program], setup: Setup) -> Iterator[Cell]:
    modes = list(dict.fromkeys(mode for mode, _ in plan))
    remote = start_remote(lab, dns_name(Mode.PASSTHROUGH), named=True)
    proxies = {
        pool: [*start_ours(lab, remote, modes, pool), *start_peers(lab, remote, modes, peers, pool)]
        for pool in {workload.may_reuse for _, workload in plan}
    }
    for workload in dict.fromkeys(workload for _, workload in plan):
        check_generator(lab, remote, workload)
    for mode, workload in plan:
        rivals = [proxy for proxy in proxies[workload.may_reuse] if proxy.mode is mode]
        cell = measure(lab, remote, rivals, workload, setup.rounds, setup.seconds)
        click.echo(summary(cell), err=True)
        yield cell


def _versions(plan: Plan, peers: Mapping[Peer, Program]) -> dict[str, str]:
    library = " ".join(ssl.OPENSSL_VERSION.split()[:2])
    return {
        OURS: f"{version('egress-proxy')}, Python {platform.python_version()}, {library}, {compiled.STATE}",
        **{peer.name: program.version() for peer, program in peers.items()},
        **{workload.generator.name: workload.generator.find().version() for _, workload in plan},
    }


def _warn_of_old_runtime() -> None:
    if sys.version_info < (3, 13) or ssl.OPENSSL_VERSION_INFO < (3, 5):
        click.echo("This is older than Python 3.13 with OpenSSL 3.5, so the proxy will cost more.", err=True)


if __name__ == "__main__":
    main()
