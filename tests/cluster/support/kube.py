"""kubectl, against whatever KUBECONFIG names."""

import json
import re
import subprocess
from contextlib import contextmanager

from tests.support import waiting
from tests.support.programs import need

# A default kubelet takes up to 90 s to update a mounted ConfigMap.
PATIENCE = 150


class Failed(Exception):
    """A program exited with an error. The message ends with what it printed."""


def run(program, *arguments, stdin=None):
    command = [need(program), *map(str, arguments)]
    done = subprocess.run(command, input=stdin or "", capture_output=True, text=True, timeout=2 * PATIENCE)
    if done.returncode:
        raise Failed(f"{program} {' '.join(command[1:])}\n{done.stdout}{done.stderr}")
    return done.stdout


def kubectl(*arguments, stdin=None):
    return run("kubectl", *arguments, stdin=stdin)


def wait_for(condition, what):
    """Each look runs kubectl, which would otherwise take a core from the pods that it waits for."""
    return waiting.wait_for(condition, what, PATIENCE, first_pause=0.3, longest_pause=1)


def manifest(kind, path, api="v1", labels=None, **fields):
    """`path` is `namespace/name`, or a name alone."""
    namespace, _, name = path.rpartition("/")
    metadata = {"name": name, "labels": labels or {}} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}


def apply(*objects):
    kubectl("apply", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def named(kind, path):
    """kubectl's arguments for one object."""
    namespace, _, name = path.rpartition("/")
    return [f"{kind}/{name}", f"--namespace={namespace}"]


def get(kind, path):
    """The object, or None."""
    return json.loads(kubectl("get", *named(kind, path), "--ignore-not-found", "-ojson") or "null")


def items(kind, namespace, *options):
    return json.loads(kubectl("get", kind, "-n", namespace, "-ojson", *options))["items"]


def events(path):
    namespace, name = path.split("/")
    return items("events", namespace, f"--field-selector=involvedObject.name={name}")


def wait_for_reason(path, reason):
    """Until the Service's egress-proxy/Ready condition gives that reason."""
    found = '{.status.conditions[?(@.type=="egress-proxy/Ready")].reason}'
    kubectl("wait", *named("service", path), f"--for=jsonpath={found}={reason}", f"--timeout={PATIENCE}s")


@contextmanager
def forwarded(pod, port):
    """A loopback port that leads to the pod's."""
    command = [need("kubectl"), "port-forward", *named("pod", pod), "--address=127.0.0.1", f":{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(re.search(r":(\d+) ->", process.stdout.readline())[1])
        finally:
            process.terminate()
