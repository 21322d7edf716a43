"""Soak a ramp with two workers in checked traffic, while every fault comes round twice a minute.

Aliases are edited, leaves renew, the API server restarts, a worker is killed, the remote resets and stalls,
DNS fails, and slow clients hold connections open. Two namespaces share aliases whose remote closes
idle connections at random. Some aliases add a credential, and some clients come through CONNECT.
Everything stays on loopback.
Exits with 1 on a miss, and with 2 if the run is void.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import product

import click

from loadtest.soak.faults import Faults
from loadtest.soak.reuse import judge_reuse
from loadtest.soak.stage import Stage
from loadtest.soak.traffic import GROUPS, HTTP_MODES, MODES, PODS, Traffic
from loadtest.soak.verdict import Check, judge_extras, judge_faults, judge_traffic, judge_usage
from loadtest.support.lab import VoidRun, open_lab
from tests.support.waiting import background, wait_for

ROUND = 30  # Seconds.
READINGS = 10  # Of memory on the way, which tell a leak from a plateau.
SETTLE = 2  # Seconds for closed connections to be let go of.
POOL_EMPTIES = 40  # Seconds. The ramp keeps an idle connection to the remote for up to 30.
RIVALS = 2  # Clients of a shared alias in each namespace, which compete for its idle connections.
# Exchanges on a connection, and seconds between them: a call each, a few seconds, and the whole run.
HABITS = ((1, 0.8), (12, 0.4), (sys.maxsize, 0.4))


@contextmanager
def calling(traffic: Traffic) -> Iterator[None]:
    stop = threading.Event()
    aliases = [f"{group}-{mode}" for group in GROUPS for mode in MODES]
    clients = [background(traffic.keep_calling, a, *habit, stop) for a in aliases for habit in HABITS]
    sharers = product((f"shared-{mode}" for mode in HTTP_MODES), PODS, range(RIVALS))
    clients += [background(traffic.keep_reconnecting, *sharer, stop) for sharer in sharers]
    try:
        yield
    finally:
        stop.set()
    for client in clients:
        client.result()


def repeat(fault: Callable[[], None], first: float, period: float, end: float) -> str | None:
    """Returns what the ramp did not recover from, if anything."""
    due = time.monotonic() + first
    while due < end:
        time.sleep(max(0, due - time.monotonic()))
        try:
            fault()
        except TimeoutError as error:
            return f"{fault.__name__}: {error}"
        due = max(due + period, time.monotonic())
    return None


def come_to_rest(stage: Stage) -> Check:
    """Wait for the ramp to give up its idle connections, which would hide a leak if the baseline had them."""
    with suppress(TimeoutError):
        wait_for(lambda: not stage.remote.open, timeout=POOL_EMPTIES)
    time.sleep(SETTLE)
    left = len(stage.remote.open)
    return Check(f"Remote connections after {POOL_EMPTIES} s at rest", str(left), not left)


def soak(stage: Stage, seconds: int) -> list[Check]:
    with calling(stage.traffic):  # The baseline is that of a ramp at rest that has run each path once.
        Faults(stage).misbehave()
    if not (rest := come_to_rest(stage)).met:
        return [rest]
    before, faults, start = stage.usage(), Faults(stage), time.monotonic()
    # The periods differ, so that the faults meet in a new way each round.
    plan = (
        (faults.restart_api_server, 1, ROUND),
        (faults.misbehave, 2, ROUND / 2 - 2),
        (faults.fail_dns, 8, ROUND - 3),
        (faults.kill_worker, 12, ROUND + 1),
    )
    with calling(stage.traffic):
        runs = [background(repeat, *entry, start + seconds) for entry in plan]
        for _ in range(READINGS):
            time.sleep(seconds / READINGS)
            with suppress(FileNotFoundError):  # A worker has just been killed.
                sizes = ", ".join(f"{name} {usage.mib:.1f}" for name, usage in stage.usage().items())
                click.echo(f"{time.monotonic() - start:4.0f} s, MiB: {sizes}", err=True)
        problems = [problem for run in runs if (problem := run.result())]
    rest = come_to_rest(stage)
    with suppress(TimeoutError):  # The verdict says what never came back.
        wait_for(lambda: all(check.met for check in judge_usage(before, stage.usage())), timeout=10)
    return [
        *judge_traffic(stage.traffic, stage.remote, start),
        *judge_reuse(stage.traffic, stage.remote.arrivals),
        *judge_extras(stage.traffic),
        *judge_faults(stage, faults.counts(), problems),
        rest,
        *judge_usage(before, stage.usage()),
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seconds", type=click.IntRange(ROUND, 86_400), default=600, help="How long faults go on.")
def main(seconds: int) -> None:
    with open_lab() as lab:
        stage = Stage(lab)
        click.echo(f"Warming up, then soaking for {seconds} s...", err=True)
        start, cpu = time.monotonic(), time.process_time()
        checks, traffic = soak(stage, seconds), stage.traffic
        share = (time.process_time() - cpu) / (time.monotonic() - start)
        click.echo(
            f"{seconds} s: {len(traffic.visits)} connections, {len(traffic.sizes)} exchanges, "
            f"{sum(traffic.sizes) >> 20} MiB checked. Clients and remote took {share:.0%} of a core.\n\n"
            "| Check | Found | Verdict |\n|---|---|---|"
        )
        click.echo("\n".join(map(str, checks)))
    unmet = [check for check in checks if not check.met]
    if unmet and all(check.voids for check in unmet):  # A miss stands, however little was tried.
        raise VoidRun("; ".join(f"{check.name}: {check.found}" for check in unmet))
    sys.exit(bool(unmet))


if __name__ == "__main__":
    main()
