"""Measure the ramp in a large cluster: start-up, memory, the delay of an edit, and stalls.

The default size takes 16 GiB. The ramp has one core, for all of its workers; etcd, the API server, the
clients and the remote share another. Everything stays on loopback. Exits with 1 if a target is missed, and
with 2 if the run is void.
"""

import os
import platform
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import click

if not __package__:  # Run as a file, so Python put this folder on the path instead of its parent.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from egress_proxy.sources.cluster.watch import SILENCE
from loadtest.support.clock import _clock_id, family
from loadtest.support.cluster import CROWDED_TENTHS, PATIENCE, Cluster, namespace, pod_address, start_cluster
from loadtest.support.figure import HEADER, Figure, report
from loadtest.support.lab import Lab, Process, VoidRun, free_port
from loadtest.support.objects import Json
from loadtest.support.pulse import Client, pulsing
from loadtest.support.ramp import CLUSTER_DOMAIN, Mode, service
from loadtest.support.remote import REMOTE_NAME, Remote, start_remote
from tests.support.proxy import environment
from tests.support.services import core
from tests.support.waiting import wait_for

EDITS = 20
CHURN = 100  # Pods a second
WRITING = 20  # Seconds
SETTLE = 3  # Seconds. A list is applied before it is logged, but garbage is collected later.


class Trial:
    def __init__(self, lab: Lab, cluster: Cluster, remote: Remote, aliases: int, pods: int) -> None:
        self._lab, self._cluster, self._remote = lab, cluster, remote
        self._sizes = {"services": aliases, "pods": pods}
        self._port = free_port()
        # No alias here needs DNS. Should one ask, the question goes to this socket and no further.
        self._resolver = lab.cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self._resolver.bind(("127.0.0.1", 0))

    def figures(self, workers: int) -> Iterator[Figure]:
        self._ca_dir, served = self._lab.folder / f"ca-{workers}", self._cluster.cpu_seconds()
        self._ramp, seconds = self._start(
            f"serve-{workers}",
            "serve",
            f"--workers={workers}",
            f"--listen=127.0.0.1:{self._port}=443",
            f"--ca-dir={self._ca_dir}",
            f"--upstream-ca={self._remote.ca}",
            "--allow-range=127.0.0.1/32",
        )
        name = f"{workers} worker{'s' * (workers > 1)}"
        own, served = _cpu_clock(self._ramp)(), self._cluster.cpu_seconds() - served
        note = f"{own:.1f} s of its own CPU; {served:.1f} s of the API server's and etcd's, on one core"
        yield Figure(f"{name}: ready", seconds, "s", 45, note)
        at_start = sum(_peaks_mib(self._ramp))
        for source, size in self._sizes.items():
            if wait_for(lambda source=source: self._lists(source), f"a list of {source}")[0] < size:
                raise VoidRun(f"the ramp kept fewer than {size} {source}")
        with self._cluster.churning(CHURN):
            yield self._edit(f"{name}: slowest edit")
        yield self._stall(f"{name}: longest wait in a scrape", self._scrape)
        yield self._stall(f"{name}: longest wait in a relist", self._relist)
        peaks = _peaks_mib(self._ramp)
        note = f"{' + '.join(f'{each:.0f}' for each in peaks)}; {at_start:.0f} MiB when ready"
        yield Figure(f"{name}: peak RSS", sum(peaks), "MiB", 384 + 200 * (workers - 1), note)
        self._ramp.stop()

    def _edit(self, name: str) -> Figure:
        """From sending the edit until a Pod of another namespace is let in, or kept out."""
        stranger, delays = self._client("edited", pod=1), []
        for granted in [True, False] * (EDITS // 2):
            time.sleep(0.25)
            if stranger.is_served() == granted:
                raise VoidRun("an edit would have changed nothing")
            annotations = {"egress-proxy/allow-namespaces": namespace(1) if granted else None}
            start = time.monotonic()
            self._cluster.patch(self.alias("edited"), {"metadata": {"annotations": annotations}})
            wait_for(lambda granted=granted: stranger.is_served() == granted, "an edit to take effect")
            delays.append(1000 * (time.monotonic() - start))
        note = f"median of {EDITS}: {median(delays):.0f} ms, with {CHURN} Pods changing a second"
        return Figure(name, max(delays), "ms", 1000, note)

    def _scrape(self) -> None:
        """The first ones after an edit judge every alias again."""
        for _ in range(3):
            if _status(self._admin, "/metrics") != 200:
                raise VoidRun("a scrape failed")

    def _relist(self) -> None:
        before, start = {source: len(self._lists(source)) for source in self._sizes}, time.monotonic()
        self._cluster.hang(SILENCE + 1)
        for source, lists in before.items():
            while len(self._lists(source)) == lists:
                if time.monotonic() - start > PATIENCE:
                    raise VoidRun(f"the ramp did not list {source} again")
                time.sleep(0.5)
        time.sleep(SETTLE)

    def _stall(self, name: str, disturb: Callable[[], None]) -> Figure:
        """A second client goes straight to the remote: what it waits is the machine's doing."""
        direct, steady = (
            Client(REMOTE_NAME, self._remote.port, self._remote.ca),
            self._client("steady", pod=0),
        )
        start = time.monotonic()
        with pulsing(steady, _cpu_clock(self._ramp)) as through, pulsing(direct) as control:
            disturb()
        note = (
            f"{through.requests} requests in {time.monotonic() - start:.0f} s; "
            f"{1000 * control.longest:.0f} ms without the ramp; "
            f"at most {1000 * through.busiest:.0f} ms of its own CPU in one wait"
        )
        return Figure(name, 1000 * through.longest, "ms", 50, note)

    def controller(self) -> Iterator[Figure]:
        """Last, because it writes the status of every alias."""
        self._cluster.namespace("egress-control")
        self._cluster.create(core("Service", "egress-system/egress-proxy", spec={"ports": [{"port": 443}]}))
        controller, seconds = self._start("controller", "controller", "--dns-configmap=kube-system/snippet")
        yield Figure(
            "Controller: ready", seconds, "s", 45, f"{_cpu_clock(controller)():.1f} s of its own CPU"
        )
        time.sleep(WRITING)
        note = f"after {WRITING} s of writing statuses"
        yield Figure("Controller: peak RSS", sum(_peaks_mib(controller)), "MiB", 384, note)

    def _start(self, name: str, verb: str, *flags: str) -> tuple[Process, float]:
        self._admin, start = free_port(), time.monotonic()
        command = [
            *(sys.executable, "-m", "egress_proxy", verb, *flags),
            f"--kubeconfig={self._cluster.kubeconfig}",
            f"--admin=127.0.0.1:{self._admin}",
            f"--cluster-domain={CLUSTER_DOMAIN}",
            f"--resolver=127.0.0.1:{self._resolver.getsockname()[1]}",
        ]
        process = self._lab.start(name, command, self._lab.proxy_core, environment())
        while _status(self._admin, "/readyz") != 200:  # A slow start is a figure too, so this waits long.
            if process.child.poll() is not None or time.monotonic() - start > PATIENCE:
                raise VoidRun(f"{verb} did not come up:\n{process.log.read_text()[-2000:]}")
            time.sleep(0.1)
        return process, time.monotonic() - start

    def alias(self, name: str) -> Json:
        manifest: Json = service(name, Mode.HTTP, self._remote)
        manifest["metadata"]["namespace"] = namespace(0)
        return manifest

    def _client(self, alias: str, pod: int) -> Client:
        return Client(f"{alias}.{namespace(0)}.svc", self._port, self._ca_dir / "ca.crt", pod_address(pod))

    def _lists(self, source: str) -> list[int]:
        """How many objects the ramp has logged keeping, for each full list so far."""
        lines = self._ramp.log.read_text().splitlines()
        listed = (line for line in lines if "listed" in line and source in line)
        return [int(kept) for line in listed for kept in re.findall(r"kept\W+(\d+)", line)]


def _status(admin_port: int, path: str) -> int | None:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", admin_port, timeout=30)) as connection:
        connection.request("GET", path)
        (reply := connection.getresponse()).read()
        return reply.status
    return None


def _cpu_clock(process: Process) -> Callable[[], float]:
    clocks = [_clock_id(pid) for pid in family(process.child.pid)]
    return lambda: sum(map(time.clock_gettime, clocks))


def _peaks_mib(process: Process) -> list[float]:
    """Of each of its processes."""
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in family(process.child.pid))
    if not (peaks := re.findall(r"VmHWM:\s+(\d+) kB", statuses)):
        raise VoidRun(f"{process.name} has exited")
    return [int(peak) / 1024 for peak in peaks]


def run(lab: Lab, aliases: int, pods: int, workers: Sequence[int]) -> Iterator[Figure]:
    os.sched_setaffinity(0, {lab.load_core})  # etcd and the API server inherit it.
    click.echo("Filling the cluster...", err=True)
    remote, cluster = start_remote(lab), start_cluster(lab)
    cluster.fill(aliases, pods)
    click.echo(
        f"{aliases} aliases ({aliases * CROWDED_TENTHS // 10} in one namespace) and {pods} Pods "
        f"of {cluster.pod_bytes} bytes each, on Python {platform.python_version()}\n\n"
        f"{HEADER}"
    )
    trial = Trial(lab, cluster, remote, aliases, pods)
    for name in "steady", "edited":
        cluster.create(trial.alias(name))
    for count in workers:
        yield from trial.figures(count)
    yield from trial.controller()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--aliases", type=click.IntRange(1, 100_000), default=50_000)
@click.option("--pods", type=click.IntRange(2, 150_000), default=150_000)
@click.option("--workers", type=click.IntRange(1, 64), multiple=True, default=(1, 4))
def main(aliases: int, pods: int, workers: tuple[int, ...]) -> None:
    report(lambda lab: run(lab, aliases, pods, workers))


if __name__ == "__main__":
    main()
