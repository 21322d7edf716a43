"""Time a request on a new connection to a distant remote: direct, and through the ramp.

The ramp has one core; the clients, the delay and the remote share another. Everything stays on loopback.
Exits with 1 if a target is missed, and with 2 if the run is void.
"""

import os
import platform
import ssl
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import click

from loadtest.support.clients import Client, Route, curl_http1, curl_http2, curl_post, node, python_requests
from loadtest.support.delay import ROUND_TRIP_MS, at_a_distance
from loadtest.support.figure import HEADER, Figure, report
from loadtest.support.lab import Lab, VoidRun
from loadtest.support.measure import SETTLE
from loadtest.support.ramp import NO_POOL, Mode, dns_name, service, start_ramp
from loadtest.support.remote import REMOTE_NAME, Remote, start_remote

TARGET_PERCENT = 50
ROUND_TRIPS = 3  # Of a direct request: TCP, TLS 1.3, and the request itself.
CLIENTS = (
    ("Python's requests", python_requests, TARGET_PERCENT),
    ("curl, HTTP/1.1", curl_http1, TARGET_PERCENT),
    ("Node", node, TARGET_PERCENT),
    ("curl, a POST", curl_post, TARGET_PERCENT),
    ("curl, HTTP/2", curl_http2, TARGET_PERCENT),
)


@dataclass(frozen=True)
class Timing:
    ms: float  # The median.
    slowest_ms: float
    reused: int  # Requests that the remote got on a connection that had served another.


def _time(client: Client, route: Route, remote: Remote, count: int) -> Timing:
    """One more request goes first, which pays for the leaf and for the pool's first connection."""
    times = [1000 * seconds for seconds in client(route, 1 + count)[1:]]
    time.sleep(SETTLE)
    seen = remote.take_seen()[1:]
    if len(seen) != count:
        raise VoidRun(f"the remote saw {len(seen)} requests for {route.name}, not {count}")
    return Timing(median(times), max(times), sum(not request.first_on_connection for request in seen))


def run(lab: Lab, round_trip: int, requests: int) -> Iterator[Figure]:
    os.sched_setaffinity(0, {lab.load_core})
    remote = at_a_distance(lab, start_remote(lab), round_trip)
    aliases = [service("pooled", Mode.HTTP, remote), service("unpooled", Mode.HTTP, remote, NO_POOL)]
    ramp = start_ramp(lab, remote, aliases)
    routes = [Route(REMOTE_NAME, remote.port, remote.ca)]
    routes += [Route(dns_name(alias), ramp.port, ramp.ca) for alias in ("pooled", "unpooled")]
    click.echo(
        f"A round trip of {round_trip} ms; the median of {requests} requests. "
        f"Python {platform.python_version()}, {ssl.OPENSSL_VERSION}\n\n{HEADER}"
    )
    for name, client, target in CLIENTS:
        direct, pooled, unpooled = (_time(client, route, remote, requests) for route in routes)
        if direct.reused or unpooled.reused:
            raise VoidRun(f"{name}: a connection to the remote was used twice, without the pool")
        if direct.ms < ROUND_TRIPS * round_trip:
            raise VoidRun(f"{name}: {direct.ms:.1f} ms direct is less than {ROUND_TRIPS} round trips")
        note = (
            f"{direct.ms:.1f} ms direct; {pooled.ms:.1f} through the ramp (slowest {pooled.slowest_ms:.1f}, "
            f"{pooled.reused} reused); {unpooled.ms:.1f} with its pool off"
        )
        yield Figure(f"Share of the direct time, {name}", 100 * pooled.ms / direct.ms, "%", target, note)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--round-trip", type=click.IntRange(1, 1000), default=ROUND_TRIP_MS, help="In milliseconds.")
@click.option("--requests", type=click.IntRange(min=1), default=21, help="For each client on each route.")
def main(round_trip: int, requests: int) -> None:
    report(lambda lab: run(lab, round_trip, requests))


if __name__ == "__main__":
    main()
