"""Starts our proxy as shipped: default settings, with identity, policy, access log and metrics on."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import yaml

from egress_proxy.connection.io.compiled import load as compiled
from loadtest.support.lab import Lab, Process, free_port
from loadtest.support.remote import FALLBACK_NAME, REMOTE_NAME, Remote

NAMESPACE = "load"
CLUSTER_DOMAIN = "cluster.local"

# Without `callers` nobody would be identified, and no check of access would run.
POLICY: dict[str, Any] = {
    "callers": {"127.0.0.0/8": NAMESPACE},
    "allowHosts": ["127.0.0.1", REMOTE_NAME, FALLBACK_NAME],
    "namespaces": {NAMESPACE: {"maxConnections": 8000}},  # Counted, but above any load here.
}

NO_POOL = {"egress-proxy/pool": "false"}


class Mode(StrEnum):
    PASSTHROUGH = "passthrough"
    REENCRYPT = "reencrypt"  # As opaque bytes.
    HTTP = "http"  # Re-encrypted, with Host rewritten.


@dataclass(frozen=True)
class Ramp:
    process: Process
    port: int
    admin_port: int
    ca: Path


def dns_name(alias: str) -> str:
    return f"{alias}.{NAMESPACE}.svc.{CLUSTER_DOMAIN}"


def service(alias: str, mode: Mode, remote: Remote, more: Mapping[str, str] = {}) -> dict[str, object]:
    """The manifest of an alias for `remote`, with `more` annotations."""
    annotations = {"egress-proxy/mode": "passthrough"}
    if mode is not Mode.PASSTHROUGH:
        annotations = {"egress-proxy/mode": "reencrypt", "egress-proxy/server-name": REMOTE_NAME}
    protocol = "tcp" if mode is Mode.REENCRYPT else "https"
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": alias, "namespace": NAMESPACE, "annotations": {**annotations, **more}},
        "spec": {
            "type": "ExternalName",
            "externalName": REMOTE_NAME if remote.resolver else "127.0.0.1",
            "ports": [{"port": 443, "targetPort": remote.port, "appProtocol": protocol}],
        },
    }


def token_secret(name: str, token: str = "x" * 64) -> dict[str, object]:
    return key_secret(name, {"Authorization": f"Bearer {token}"}, "headers")


def key_secret(name: str, keys: Mapping[str, str], auth: str) -> dict[str, object]:
    """The manifest of a Secret for those aliases' `credentials`."""
    annotations = {"egress-proxy/hosts": f"127.0.0.1, {REMOTE_NAME}", "egress-proxy/auth": auth}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": NAMESPACE, "annotations": annotations},
        "stringData": dict(keys),
    }


def start_ramp(
    lab: Lab,
    remote: Remote,
    services: Iterable[dict[str, object]],
    *flags: str,
    name: str = "ramp",
    policy: Mapping[str, object] = POLICY,
    module: str = "egress_proxy",
    more_env: Mapping[str, str] = {},
) -> Ramp:
    """Ramps that run side by side each need a `name`."""
    port, admin_port, ca_dir = free_port(), free_port(), lab.folder / f"{name}-ca"
    manifests = yaml.dump_all(services, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper))
    command = [
        *(sys.executable, "-m", module, "serve"),
        f"--aliases={lab.write(f'{name}-aliases.yaml', manifests)}",
        f"--policy={lab.write(f'{name}-policy.yaml', yaml.safe_dump(policy))}",
        f"--listen=127.0.0.1:{port}=443",
        f"--admin=127.0.0.1:{admin_port}",
        f"--ca-dir={ca_dir}",
        f"--upstream-ca={remote.ca}",
        f"--cluster-domain={CLUSTER_DOMAIN}",
        "--allow-range=127.0.0.0/8",
        *([f"--resolver={remote.resolver}"] if remote.resolver else []),
        *flags,
    ]
    # Every flag can also come from the environment, where it would change the defaults unseen.
    env = {key: value for key, value in os.environ.items() if not key.startswith("EGRESS_PROXY_")}
    env["EGRESS_PROXY_PURE_PYTHON"] = "0" if compiled.IN_USE else "1"
    process = lab.start(name, command, lab.proxy_core, {**env, **more_env})
    process.wait_until(lambda: _require_ready(admin_port))
    return Ramp(process, port, admin_port, ca_dir / "ca.crt")


def metric(ramp: Ramp, name: str) -> float:
    """The sum of the samples that begin with `name`."""
    with closing(HTTPConnection("127.0.0.1", ramp.admin_port, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"egress_proxy_{name}"))


def _require_ready(admin_port: int) -> None:
    with closing(HTTPConnection("127.0.0.1", admin_port, timeout=5)) as connection:
        connection.request("GET", "/readyz")
        if (status := connection.getresponse().status) != 200:
            raise HTTPException(f"/readyz answered {status}")
