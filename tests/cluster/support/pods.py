"""Pods that run the scripts in programs/. They use the image under test, so nothing else is pulled."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import trustme

from tests.cluster.support.kube import PATIENCE, apply, get, items, kubectl, manifest, named, wait_for

PROGRAMS = Path(__file__).parents[1] / "programs"
TEST_LABEL = "egress-proxy-test"  # on all that the tests must delete afterwards


def image():
    return os.environ["EGRESS_TEST_IMAGE"]


def make_namespace(name, level="restricted"):
    labels = {TEST_LABEL: "true", "pod-security.kubernetes.io/enforce": level}
    scripts = {path.name: path.read_text() for path in PROGRAMS.glob("*.py")}
    apply(manifest("Namespace", name, labels=labels), manifest("ConfigMap", f"{name}/programs", data=scripts))
    wait_for(lambda: get("serviceaccount", f"{name}/default"), "the default ServiceAccount")


def python(*arguments, cpu="100m"):
    """A container that runs `python ARGUMENTS`."""
    return {
        "name": "main",
        "image": image(),
        "imagePullPolicy": "IfNotPresent",
        "command": ["python", *map(str, arguments)],
        "resources": {"requests": {"cpu": cpu}},  # with none, a busy node starves the pod
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def metrics(pod):
    """The page of a ramp or controller, read from its own loopback, which needs no right."""
    program = (
        "import http.client; admin = http.client.HTTPConnection('127.0.0.1', 9901); "
        "admin.request('GET', '/metrics'); print(admin.getresponse().read().decode())"
    )
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    return kubectl("exec", name, "-n", namespace, "--", "python", "-c", program)


def metric(pod, name):
    """The values of one of our metrics there."""
    lines = [line for line in metrics(pod).splitlines() if line.startswith(f"egress_proxy_{name}")]
    return [float(line.split()[-1]) for line in lines]


class Pod:
    """Runs `python ARGUMENTS`, with `files` in /files and, if `trust`, the cluster's roots in /trust."""

    def __init__(self, path, *arguments, port=None, files=None, trust=False, **spec):
        self.path = path
        self.labels = {"app": path.split("/")[1]}
        volumes = {
            "programs": {"configMap": {"name": "programs"}},
            "files": {"secret": {"secretName": path.split("/")[1]}},
        } | ({"trust": {"configMap": {"name": "egress-proxy-ca"}}} if trust else {})
        container = python(*arguments) | {
            "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in volumes]
        }
        if port:
            probe = {"port": port} if isinstance(port, int) else {"host": port[0], "port": port[1]}
            container["startupProbe"] = {"tcpSocket": probe, "periodSeconds": 1, "failureThreshold": PATIENCE}
        spec |= {
            "containers": [container],
            "volumes": [{"name": name, **source} for name, source in volumes.items()],
            "terminationGracePeriodSeconds": 1,
        }
        apply(
            manifest("Secret", path, stringData=files or {}),
            manifest("Pod", path, labels=self.labels, spec=spec),
        )
        kubectl("wait", *named("pod", path), "--for=condition=Ready", f"--timeout={PATIENCE}s")
        self.address = get("pod", path)["status"]["podIP"]

    def run(self, *command):
        return kubectl("exec", *named("pod", self.path), "--", *command)

    def cluster_domain(self):
        return re.search(r" svc\.(\S+)", self.run("cat", "/etc/resolv.conf"))[1]

    def delete(self):
        kubectl("delete", *named("pod", self.path), "--ignore-not-found")


class Client(Pod):
    def __init__(self, path, trust=True, **options):
        super().__init__(path, "-c", "import signal; signal.pause()", trust=trust, **options)

    def get(self, name, **options):
        """One request on a new connection. programs/client.py has the options and the reply's keys."""
        return json.loads(
            self.run("python", "/programs/client.py", "get", json.dumps({"name": name, **options}))
        )

    def each(self, requests):
        """Many requests for the price of one `kubectl exec`."""
        return json.loads(
            self.run("python", "/programs/client.py", "each", json.dumps({"requests": requests}))
        )

    def press(self, name, seconds):
        """The statuses of 50 requests a second, each on a new connection."""
        return json.loads(
            self.run("python", "/programs/client.py", "press", json.dumps({"name": name, "seconds": seconds}))
        )

    def reach(self, name, **options):
        """The first reply that is a 200, for when a change is still on its way."""
        replies = []

        def answered():
            replies.append(self.get(name, **options))
            return replies[-1]["status"] == 200

        try:
            wait_for(answered, f"a 200 from {name}")
        except TimeoutError as error:
            error.add_note(f"the last reply: {replies[-1]}")
            raise
        return replies[-1]

    def scrape(self, pod):
        return self.get(pod["status"]["podIP"], port=9901, path="/metrics", tls=False)

    @contextmanager
    def steadily(self, name, **options):
        """Makes a new connection every 20 ms, or `every`. Yields a list that afterwards holds every reply."""
        program = ["python", "/programs/client.py", "steady", json.dumps({"name": name, **options})]
        command = ["kubectl", "exec", "-i", *named("pod", self.path), "--", *program]
        replies = []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "started\n"
            start = time.monotonic()
            try:
                yield replies
            finally:
                seconds = time.monotonic() - start
                replies += json.loads(process.communicate("stop\n", timeout=PATIENCE)[0])
        print(f"{len(replies)} connections to {name} in {seconds:.1f} s")


class Relay(Pod):
    port = 8443

    def __init__(self, path, host, port=443):
        super().__init__(path, "/programs/relay.py", self.port, host, port, port=self.port)


class Remote(Pod):
    """Stands for a server outside the cluster. It is on a node's network, as a Pod's address is no remote."""

    port, other_port = 18443, 18444

    def __init__(self, path):
        node = items("nodes", "")[0]
        addresses = {each["type"]: each["address"] for each in reversed(node["status"]["addresses"])}
        address = os.environ.get("RIG_REMOTE_IP") or addresses["InternalIP"]
        self.host = "api.remote.test" if "RIG_REMOTE_IP" in os.environ else address
        self.ca = ca = trustme.CA()
        self.roots = ca.cert_pem.bytes().decode()
        super().__init__(
            path,
            "/programs/remote.py",
            address,
            f"{self.other_port}=/files/remote.pem",
            f"{self.port}=/files/remote.pem",
            port=(address, self.port),
            files={"remote.pem": ca.issue_cert(self.host).private_key_and_cert_chain_pem.bytes().decode()},
            hostNetwork=True,
            nodeName=node["metadata"]["name"],
        )
        self.address = address
