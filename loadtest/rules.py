"""Measure what a rule, a rate limit, a credential and the request log add to `http` `small`.

The two ramps take turns on one core; wrk and the remote share another. Everything stays on loopback.
Exits with 1 if the target is missed, and with 2 if the run is void.
"""

from collections.abc import Iterator
from contextlib import closing
from statistics import median

import click

from loadtest.support.figure import HEADER, Figure, report
from loadtest.support.lab import Lab, VoidRun
from loadtest.support.load import WORKLOADS, Target
from loadtest.support.measure import measure
from loadtest.support.proxies import Proxy
from loadtest.support.pulse import client_of
from loadtest.support.ramp import POLICY, Mode, Ramp, dns_name, metric, service, start_ramp, token_secret
from loadtest.support.remote import Remote, start_remote

TARGET_PERCENT = 150
# No core reaches this rate, and a 429 would void the run.
BOUNDS = {"egress-proxy/allow-requests": "GET /small", "egress-proxy/rate-limit": "1000000/s"}


def run(lab: Lab, rounds: int, seconds: int) -> Iterator[Figure]:
    remote, mode = start_remote(lab, named=True), Mode.HTTP
    plain = start_ramp(lab, remote, [service(mode.value, mode, remote)], name="plain")
    alias = service(mode.value, mode, remote, BOUNDS | {"egress-proxy/credentials": "token"})
    aliases, policy = [alias, token_secret("token")], POLICY | {"logRequests": True}
    bounded = start_ramp(lab, remote, aliases, name="bounded", policy=policy)
    _require_rule(bounded, remote)
    proxies = [
        Proxy(ramp.process.name, mode, Target(dns_name(mode), ramp.port), ramp.process.child.pid)
        for ramp in (plain, bounded)
    ]
    cell = measure(lab, remote, proxies, WORKLOADS["small"], rounds, seconds)
    _require_whole_log(bounded)
    pairs = zip(cell.rounds["plain"], cell.rounds["bounded"], strict=True)
    shares = [100 * after / before for before, after in pairs]
    note = (
        f"from {cell.cost('plain'):.1f} to {cell.cost('bounded'):.1f} µs; "
        f"rounds from {min(shares):.0f}% to {max(shares):.0f}%"
    )
    click.echo(HEADER)
    title = "CPU per request with a rule, a rate limit, a credential and the log, of that without"
    yield Figure(title, median(shares), "%", TARGET_PERCENT, note)


def _require_rule(ramp: Ramp, remote: Remote) -> None:
    with closing(client_of(ramp, remote, Mode.HTTP).connect()) as connection:
        connection.request("GET", "/other")
        if (status := connection.getresponse().status) != 403:
            raise VoidRun(f"a request outside the rule was answered with {status}")


def _require_whole_log(ramp: Ramp) -> None:
    """A line that is never written costs less."""
    with ramp.process.log.with_suffix(".out").open() as log:
        if not any('"/small"' in line for line in log):
            raise VoidRun("the ramp logged no request")
    if dropped := metric(ramp, "log_lines_dropped_total"):
        raise VoidRun(f"the ramp dropped {dropped:.0f} lines of its log")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(min=1), default=7, help="For each ramp.")
@click.option("--seconds", type=click.IntRange(min=1), default=1, help="The length of a round.")
def main(rounds: int, seconds: int) -> None:
    report(lambda lab: run(lab, rounds, seconds))


if __name__ == "__main__":
    main()
