"""A real API server that is filled quickly.

It stores one Pod and one alias of each mode. Copies of those bytes then go straight into etcd, so they
are what it would have stored itself. A copy's name and address have the original's length, as protobuf needs.
"""

import json
import shutil
import signal
import threading
import time
import uuid
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import count, islice

from loadtest.support import objects
from loadtest.support.clock import _clock_id
from loadtest.support.lab import Lab, VoidRun
from loadtest.support.objects import Json
from tests.support.control_plane import ControlPlane
from tests.support.waiting import background, wait_for

NAMESPACES = 100
CROWDED_TENTHS = 3  # Of the aliases, in the first namespace.
BATCH = 128  # The most that etcd takes in one transaction.
PATIENCE = 300  # Seconds. The API server decodes every object on one core.

Record = tuple[bytes, bytes]


def namespace(number: int) -> str:
    return f"team-{number % NAMESPACES:03}"


def pod_address(number: int) -> str:
    """On loopback, so that a client can bind it and be that Pod. Pod N is in `namespace(N)`."""
    return f"127.{100 + number // 10_000}.{100 + number // 100 % 100}.{100 + number % 100}"


@dataclass(frozen=True)
class Template:
    key: bytes
    value: bytes
    uid: bytes

    def stamp(self, number: int, home: str) -> Record:
        key, value = (
            text.replace(objects.SERIAL.encode(), b"%07d" % number)
            .replace(objects.NAMESPACE.encode(), home.encode())
            .replace(objects.ADDRESS.encode(), pod_address(number).encode())
            .replace(self.uid, str(uuid.uuid4()).encode())
            for text in (self.key, self.value)
        )
        return key, value


class Cluster(ControlPlane):
    go_settings = ("GOGC", "200"), ("GOMEMLIMIT", "12GiB")
    pod_bytes: int  # As JSON, which is what the ramp reads.

    def fill(self, aliases: int, pods: int) -> None:
        for number in range(NAMESPACES):
            self.namespace(namespace(number))
        self.create(
            {"kind": "ServiceAccount", "metadata": {"namespace": objects.NAMESPACE, "name": "default"}}
        )
        name = self.create(objects.pod())["metadata"]["name"]
        status = f"/api/v1/namespaces/{objects.NAMESPACE}/pods/{name}/status?fieldManager=kubelet"
        pod = self.expect("PATCH", status, {"status": objects.pod_status()})
        self.pod_bytes = len(json.dumps(pod, separators=(",", ":")))
        self._pod = self._take("pods", pod)
        modes = [
            self._take("services/specs", self.create(objects.alias(mode)))
            for mode in ("reencrypt", "passthrough")
        ]
        crowd = aliases * CROWDED_TENTHS // 10
        homes = (namespace(0 if n < crowd else 1 + n % (NAMESPACES - 1)) for n in range(aliases))
        self._numbers = count(pods)
        self._write(modes[n % 2].stamp(n, home) for n, home in enumerate(homes))
        self._write(self._pod.stamp(n, namespace(n)) for n in range(pods))
        last = name.replace(objects.SERIAL, f"{pods - 1:07}")
        cached = f"/api/v1/namespaces/{namespace(pods - 1)}/pods/{last}?resourceVersion=0"
        wait_for(lambda: self.call("GET", cached)[0] == 200, "the API server to catch up", PATIENCE)

    def cpu_seconds(self) -> float:
        return sum(time.clock_gettime(_clock_id(each.pid)) for each in self._processes.values())

    def hang(self, seconds: float) -> None:
        self._processes["kube-apiserver"].send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self._processes["kube-apiserver"].send_signal(signal.SIGCONT)

    @contextmanager
    def churning(self, per_second: int) -> Iterator[None]:
        """Half of the changes make a Pod, and half delete one."""
        done = threading.Event()

        def churn() -> None:
            start, last = time.monotonic(), list[Record]()
            for turn in count(1):
                new = [self._pod.stamp(n, namespace(n)) for n in islice(self._numbers, per_second // 20)]
                self._write(new)
                for key, _ in last:
                    self._ask_etcd("deleterange", {"key": _text(key)})
                last = new
                if done.wait(start + turn / 10 - time.monotonic()):
                    return

        churning = background(churn)
        try:
            yield
        finally:
            done.set()
        churning.result(PATIENCE)

    def _take(self, folder: str, stored: Json) -> Template:
        """Remove an object from etcd, and keep its bytes."""
        metadata = stored["metadata"]
        key = f"/registry/{folder}/{metadata['namespace']}/{metadata['name']}".encode()
        answer = self._ask_etcd("deleterange", {"key": _text(key), "prev_kv": True})
        return Template(key, b64decode(answer["prev_kvs"][0]["value"]), metadata["uid"].encode())

    def _write(self, records: Iterable[Record]) -> None:
        puts = ({"request_put": {"key": _text(key), "value": _text(value)}} for key, value in records)
        while batch := list(islice(puts, BATCH)):
            self._ask_etcd("txn", {"success": batch})

    def _ask_etcd(self, verb: str, request: Json) -> Json:
        with closing(HTTPConnection("127.0.0.1", self._etcd_port, timeout=PATIENCE)) as connection:
            connection.request("POST", f"/v3/kv/{verb}", json.dumps(request))
            reply = connection.getresponse()
            if reply.status != 200:
                raise VoidRun(f"etcd answered {reply.status}: {reply.read(300)!r}")
            answer: Json = json.load(reply)
            return answer


def start_cluster(lab: Lab) -> Cluster:
    """It runs on the cores that this process may use."""
    if not (shutil.which("etcd") and shutil.which("kube-apiserver")):
        raise VoidRun("etcd or kube-apiserver is missing: make programs")
    cluster = Cluster(lab.folder)
    lab.cleanup.callback(cluster.close)
    cluster.start()
    return cluster


def _text(data: bytes) -> str:
    return b64encode(data).decode()
