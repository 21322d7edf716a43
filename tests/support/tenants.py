"""Callers: address ranges that act as namespaces, and Pods that no kubelet runs."""

import pytest

from tests.support.clients import SOURCES, connect, new_source
from tests.support.messages import get
from tests.support.services import core

RANGES = {"shop": SOURCES, "bank": "127.2.0.0/16", "ops": "127.3.0.0/16"}
CALLERS = {"callers": {addresses: namespace for namespace, addresses in RANGES.items()}}
NOBODY = "127.9.0.0/16"


def within(namespace):
    """A new address that acts as `namespace`, or with None as nobody."""
    return new_source(RANGES[namespace] if namespace else NOBODY)


def visit(proxy, source, host, port=80):
    """One request, from an address that may have called before. Its access line, with the `body` added."""
    earlier = len(proxy.access_log(caller_address=source))
    with connect(proxy, port, source) as client:
        body = get(client, host).body
    return proxy.wait_for_line(earlier + 1, caller_address=source) | {"body": body}


def opened(proxy, source, host):
    client = connect(proxy, source=source)
    assert get(client, host).status == 200
    return client


def cut_off(proxy, client):
    """Expects the proxy to reset an idle connection. Returns its access line."""
    with client, pytest.raises(ConnectionResetError):
        client.receive()
    return proxy.logged(client)


def pod(name, annotations=None, labels=None, **spec):
    manifest = core("Pod", name, spec={"containers": [{"name": "app", "image": "app"}], **spec})
    ours = {f"egress-proxy/{key}": value for key, value in (annotations or {}).items()}
    manifest["metadata"] |= {"annotations": ours, "labels": labels or {}}
    return manifest


def of_a_job(pod):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "1", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    return pod
