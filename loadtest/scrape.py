"""Measure how long a scrape of many busy aliases holds up a request.

The ramp has one core; the clients and the remote share another. Everything stays on loopback.
Exits with 1 if the target is missed, and with 2 if the run is void.
"""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection

import click

from loadtest.support.clock import _clock_id, family
from loadtest.support.figure import HEADER, Figure, report
from loadtest.support.lab import Lab, VoidRun
from loadtest.support.pulse import client_of, pulsing, read_reply
from loadtest.support.ramp import NAMESPACE, Mode, metric, service, start_ramp
from loadtest.support.remote import start_remote

TARGET_MS = 50
SCRAPES = 3


def run(lab: Lab, aliases: int, workers: int) -> Iterator[Figure]:
    os.sched_setaffinity(0, {lab.load_core})
    remote, names = start_remote(lab), [f"busy-{number}" for number in range(aliases)]
    services = [service(name, Mode.HTTP, remote) for name in (Mode.HTTP.value, *names)]
    ramp = start_ramp(lab, remote, services, f"--workers={workers}")
    for name in names:  # in the clear, which needs no leaf
        with closing(HTTPConnection(f"{name}.{NAMESPACE}")) as connection:
            connection.sock = socket.create_connection(("127.0.0.1", ramp.port), 30)
            connection.request("GET", "/small")
            read_reply(connection)
    if (counted := metric(ramp, "responses_total")) < aliases:
        raise VoidRun(f"only {counted:.0f} responses were counted")
    client, page = client_of(ramp, remote, Mode.HTTP), lab.folder / "metrics"
    with pulsing(client) as quiet:
        time.sleep(3)
    start, clocks = time.monotonic(), [_clock_id(pid) for pid in family(ramp.process.child.pid)]
    with pulsing(client, lambda: sum(map(time.clock_gettime, clocks))) as pulse:
        for _ in range(SCRAPES):
            url = f"http://127.0.0.1:{ramp.admin_port}/metrics"
            subprocess.run(["curl", "-qfsS", "--noproxy", "*", "-o", page, url], check=True)
    seconds, mib = (time.monotonic() - start) / SCRAPES, page.stat().st_size >> 20
    note = (
        f"at most {1000 * pulse.busiest:.0f} ms of the ramp's own CPU in one wait; "
        f"{1000 * quiet.longest:.0f} ms with no scrape; each took {seconds:.1f} s, for {mib} MiB"
    )
    click.echo(HEADER)
    yield Figure(
        f"Longest wait in a scrape of {aliases} aliases", 1000 * pulse.longest, "ms", TARGET_MS, note
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--aliases", type=click.IntRange(1, 50_000), default=10_000)
@click.option("--workers", type=click.IntRange(1, 8), default=1)
def main(aliases: int, workers: int) -> None:
    report(lambda lab: run(lab, aliases, workers))


if __name__ == "__main__":
    main()
