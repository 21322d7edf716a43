"""What the command line decides for `serve`."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from egress_proxy.model.facts import Facts
from egress_proxy.model.names import Endpoint
from egress_proxy.model.policy.guard import Range
from egress_proxy.model.policy.upstream_proxy import UpstreamProxy
from egress_proxy.model.ramps import Ramps

CONNECT = -1  # what a listener stands for if its clients say which port they want


class Listen(NamedTuple):
    at: Endpoint
    stands_for: int | None = None


@dataclass(frozen=True)
class Limits:
    hello_timeout: float
    connect_timeout: float
    idle_timeout: float
    half_close_timeout: float
    drain_timeout: float
    drain_delay: float
    max_connections: int | None
    memory_limit: int | None


@dataclass(frozen=True)
class RampSettings:
    aliases: Path | None
    kubeconfig: Path | None
    domains: tuple[str, ...]
    listen: tuple[Listen, ...]
    admin: Endpoint
    ca_dir: Path | None
    upstream_ca: Path | None
    resolver: Endpoint | None
    allow_ranges: tuple[Range, ...]
    policy: Path | None
    ramp_namespace: str
    ramp_name: str
    source_addresses: tuple[str, ...]
    upstream_proxy: UpstreamProxy | None
    leaf_lifetime: float
    intercept_hosts: tuple[str, ...]
    workers: int
    limits: Limits

    def empty_facts(self) -> Facts:
        return Facts(
            self.domains, self.allow_ranges, not self.aliases, Ramps(self.ramp_namespace), self.ramp_name
        )


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker is told at its start."""

    settings: RampSettings
    upstream_roots: bytes | None
    own_ports: list[tuple[str, int]]
    max_connections: int
    memory_limit: int
    replace_trios_wait: bool
    buckets: int  # the descriptor of the rate limits' shared memory


def usable_cpus() -> int:
    """The container's CPU limit, rounded up, or else the cores that this process may run on."""
    cores = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        with suppress(OSError, ValueError):  # not this version, or "max"
            quota, period = map(
                int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split()
            )
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def default_ca_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "egress-proxy/ca"
