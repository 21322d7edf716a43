"""What the soak runs on: an API server, DNS, a remote and the ramp, all on loopback."""

import os
import ssl
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from loadtest.soak.remote import Remote
from loadtest.soak.traffic import GROUPS, HTTP_MODES, MODES, PODS, WITH_CREDENTIALS, Traffic
from loadtest.support.cluster import start_cluster
from loadtest.support.lab import Lab
from tests.support import lab as servers
from tests.support.clients import roots
from tests.support.services import secret, service
from tests.support.tenants import pod

WORKERS = 2
# Short, so that a round of faults sees each of them run out.
FLAGS = ("--leaf-lifetime=20s", "--hello-timeout=5s", "--half-close-timeout=5s")


@dataclass(frozen=True)
class Usage:
    descriptors: int
    mib: float


class Stage:
    def __init__(self, lab: Lab) -> None:
        self.cluster = start_cluster(lab)
        self.remote = lab.cleanup.enter_context(closing(Remote()))
        for namespace, address in PODS.items():
            self.cluster.run(pod(f"{namespace}/client"), address)
        for alias in WITH_CREDENTIALS:
            self.cluster.create(self.token(alias, 0))
        for group in GROUPS:
            for mode in MODES:
                self.cluster.create(self.alias(group, mode))
        for mode in HTTP_MODES:
            self.cluster.create(self.alias("shared", mode, allow_namespaces="bank"))
        source = ["--kubeconfig", self.cluster.kubeconfig]
        # Closing a dead ramp asserts. Here that voids the run; later, in the lab's cleanup, it fails it.
        with ExitStack() as starting:
            around = starting.enter_context(servers.Lab(lab.folder))
            self.dns = around.dns
            self.dns.ttls["flaky.remote.test"] = 1
            self.ramp = around.serve(
                fresh=True,
                source=source,
                flags=[f"--workers={WORKERS}", "--connect-listen=127.0.0.1:0", *FLAGS],
            )
            starting.callback(self._drain)
            self.ramp.wait_for_event("worker started", WORKERS)
            lab.cleanup.push(starting.pop_all())
        context = ssl.create_default_context(cafile=roots(self.ramp))
        tunnels = int(self.ramp.wait_for_event("connect listening")["address"].rpartition(":")[2])
        self.traffic = Traffic(self.ramp.address(443)[1], self.ramp.address(80)[1], context, tunnels)

    def token(self, alias: str, number: int) -> dict[str, object]:
        return secret(f"shop/{alias}", "*.remote.test", X_Token=f"{alias} {number}")

    def alias(self, group: str, mode: str, **annotations: str) -> dict[str, object]:
        if (name := f"{group}-{mode}") in WITH_CREDENTIALS:
            annotations["credentials"] = name
        return service(
            f"shop/{name}",
            {80 if mode == "plain" else 443: self.remote.server_port},
            f"{group}.remote.test",
            app_protocol={"reencrypt": "tcp", "plain": "http"}.get(mode, "https"),
            mode="passthrough" if mode == "passthrough" else "reencrypt",
            **annotations,
        )

    def workers(self) -> list[int]:
        """The process that now has each place."""
        latest = {event["worker"]: event["pid"] for event in self.ramp.events("worker started")}
        return [latest[place] for place in sorted(latest)]

    def usage(self) -> dict[str, Usage]:
        workers = {f"worker {place}": pid for place, pid in enumerate(self.workers())}
        return {name: _usage(pid) for name, pid in {"supervisor": self.ramp.process.pid, **workers}.items()}

    def _drain(self) -> None:
        if self.ramp.process.poll() is None:
            self.ramp.terminate()
            self.ramp.exit_code()


def client_ports(pid: int, listening: tuple[int, ...]) -> set[int]:
    """The ports of the clients whose connections a stopped process holds."""
    held = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    # Twice, as the kernel may skip a row while others come and go.
    rows = (line.split() for _ in range(2) for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return {_port(row[2]) for row in rows if _port(row[1]) in listening and f"socket:[{row[9]}]" in held}


def _port(address: str) -> int:
    return int(address.partition(":")[2], 16)


def _usage(pid: int) -> Usage:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return Usage(len(os.listdir(f"/proc/{pid}/fd")), pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
