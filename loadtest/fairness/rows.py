"""What the careless namespace does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from loadtest.fairness.stage import Stage
from loadtest.support.figure import Figure
from loadtest.support.lab import Process
from loadtest.support.load import WORKLOADS, Target, h2load_command, wrk_command
from loadtest.support.ramp import Mode, dns_name

MIB = 1 << 20
LIMIT_MIB = 512


class Row(NamedTuple):
    title: str
    start: Callable[[Stage], Process]
    sign: str  # A metric that shows the load to have reached the ramp,
    at_least: float  # if it comes to this.
    flags: Sequence[str] = ()
    memory: Callable[[int, int], Figure] | None = None  # From the bytes before, and the most during.
    grace: float = 0  # Seconds. On a slow core a burst outlasts the measurement, and its sign comes late.


def _streams(stage: Stage) -> Process:
    workload = replace(WORKLOADS["h2"], connections=8, streams=100)
    target = Target(dns_name(Mode.HTTP), stage.ramp.port)
    return stage.run(h2load_command(stage.lab, workload, target, stage.url, requests=8_000_000))


def _reconnects(stage: Stage) -> Process:
    workload = replace(WORKLOADS["connect"], connections=200)
    target = Target(dns_name(Mode.HTTP), stage.ramp.port)
    command, env = wrk_command(stage.lab, workload, target, stage.url, seconds=600)
    return stage.run(command, **env)


def _crowd(name: str, count: int = 0) -> Callable[[Stage], Process]:
    return lambda stage: stage.crowd(name, count)


def _each(before: int, peak: int) -> Figure:
    return Figure("Held for each of 100 stalled downloads", (peak - before) / 100 / 1024, "KiB", 1024, "")


def _in_all(_: int, peak: int) -> Figure:
    return Figure("The ramp and its sockets with 2,000 of them, at most", peak / MIB, "MiB", LIMIT_MIB, "")


_OVER_LIMIT = 'connections_total{alias="load/passthrough",mode="passthrough",result="over_limit"}'
_FROM_THE_REMOTE = 'bytes_total{alias="load/reencrypt",direction="down"}'  # 200 or more in each handshake
ROWS = {
    "streams": Row(
        "8 HTTP/2 connections of 100 streams, with varying paths", _streams, "requests_total", 5000
    ),
    "chunks": Row("An upload in 10-byte chunks", _crowd("tiny_chunks"), "bytes_total", 10 * MIB),
    "reconnects": Row(
        "`wrk -c200`, with a new connection for each request", _reconnects, "connections_total", 1000
    ),
    "hellos": Row(
        "2,000 `reencrypt` hellos at once", _crowd("hellos", 2000), _FROM_THE_REMOTE, 2000 * 200, grace=10
    ),
    "names": Row(
        "1,000 names under a wildcard, with DNS silent", _crowd("names", 1000), "open_connections", 1000
    ),
    "stalled": Row(
        "100 downloads that stop reading", _crowd("stalled", 100), "open_connections", 100, memory=_each
    ),
    "memory": Row(
        f"2,000 of them, with a memory limit of {LIMIT_MIB}Mi",
        _crowd("stalled", 2000),
        "overload_total",
        100,
        [f"--memory-limit={LIMIT_MIB}Mi"],
        _in_all,
    ),
    "ports": Row(
        "Short connections to the same remote, with 1,000 local ports", _crowd("short"), _OVER_LIMIT, 250
    ),
    "idle": Row(
        "Idle connections up to `--max-connections=2000`",
        _crowd("idle", 2000),
        "overload_total",
        100,
        ["--max-connections=2000"],
    ),
}
