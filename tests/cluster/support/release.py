"""The chart's release, and the Services that use it."""

import json
from base64 import b64decode
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.cluster.support.kube import PATIENCE, get, items, kubectl, manifest, named, run, wait_for
from tests.cluster.support.pods import image

CHART = Path(__file__).parents[3] / "manifests/chart"
SYSTEM, CONTROL = "egress-system", "egress-control"
RAMP, CONTROLLER = f"{SYSTEM}/egress-proxy", f"{CONTROL}/egress-proxy-controller"
WEBHOOK = f"{CONTROL}/egress-proxy-webhook"
CA_SECRET = f"{CONTROL}/egress-proxy-ca"


def alias(path, external_name, ports=None, **annotations):
    """An ExternalName Service. `ports` maps port to targetPort; `remote_ca` is egress-proxy/remote-ca."""
    listed = [{"name": f"p{port}", "port": port, "targetPort": to} for port, to in (ports or {}).items()]
    spec = {"type": "ExternalName", "externalName": external_name, "ports": listed}
    service = manifest("Service", path, spec=spec)
    service["metadata"]["annotations"] = {
        f"egress-proxy/{key.replace('_', '-')}": value for key, value in annotations.items()
    }
    return service


def ca_files():
    return {name: b64decode(content) for name, content in get("secret", CA_SECRET)["data"].items()}


def pods(deployment):
    """Those that are being deleted too."""
    namespace, name = deployment.split("/")
    component = {CONTROLLER: "controller", WEBHOOK: "webhook"}.get(deployment, "ramp")
    name = name if component == "ramp" else "egress-proxy"
    return items(
        "pods", namespace, f"-lapp.kubernetes.io/component={component},app.kubernetes.io/name={name}"
    )


def tls_port(ramp):
    """The port of that pod to which the Service sends 443."""
    target = next(each["targetPort"] for each in get("service", RAMP)["spec"]["ports"] if each["port"] == 443)
    by_name = {each.get("name"): each["containerPort"] for each in ramp["spec"]["containers"][0]["ports"]}
    return by_name.get(target, target)


def from_each_ramp(client, name):
    """The status that each replica gives."""
    replies = [client.get(name, address=ramp["status"]["podIP"], port=tls_port(ramp)) for ramp in pods(RAMP)]
    return {reply["error"] or reply["status"] for reply in replies}


def processes(deployment):
    """Changes if a pod is replaced or its container restarts."""
    return {pod["status"]["containerStatuses"][0]["containerID"] for pod in pods(deployment)}


def settle(deployment):
    """Until its new pods are ready and its old ones have gone."""
    kubectl("rollout", "status", *named("deployment", deployment), f"--timeout={PATIENCE}s")
    wait_for(
        lambda: not any("deletionTimestamp" in pod["metadata"] for pod in pods(deployment)),
        f"the old pods of {deployment} to end",
    )


def scale(deployment, replicas):
    kubectl("scale", *named("deployment", deployment), f"--replicas={replicas}")
    settle(deployment)


def with_token_of(deployment, folder):
    """kubectl, with no credentials but the token in one of those pods."""
    mounted = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    token = kubectl("exec", *named("deployment", deployment), "--", "cat", mounted)
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "-ojson"))
    config["users"][0]["user"] = {"token": token}
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    as_it = partial(kubectl, f"--kubeconfig={path}")
    assert f"system:serviceaccount:{deployment.replace('/', ':')}" in as_it("auth", "whoami")
    return as_it


def in_controller(*arguments):
    return kubectl("exec", *named("deployment", CONTROLLER), "--", "egress-proxy", *arguments)


class Release:
    def __init__(self, domain, remote, values):
        self.domain = domain
        self.ramp_name = f"egress-proxy.{SYSTEM}.svc.{domain}"
        self.values = values
        self._remote = remote

    def name(self, path):
        namespace, name = path.split("/")
        return f"{name}.{namespace}.svc.{self.domain}"

    def alias(self, path, ports=None, **annotations):
        """Ramp-pointing and reencrypt, to the stand-in remote, unless the annotations say otherwise."""
        annotations = {"mode": "reencrypt", "target": self._remote.host, **annotations}
        return alias(path, self.ramp_name, ports or {443: self._remote.port}, **annotations)

    def install(self, values=None, **version):
        """With no values, the command in the docs. `chart` and `image_name` choose another version."""
        self._helm("install", values or {}, "--create-namespace", **version)

    def upgrade(self, **changes):
        self._helm("upgrade", self.values | changes)

    def upgrade_reusing_values(self):
        """The command in the docs, which gives nothing but the chart and the image."""
        self._helm("upgrade", {}, "--reset-then-reuse-values")

    @contextmanager
    def changed(self, **changes):
        try:
            self.upgrade(**changes)
            yield
        finally:
            self.upgrade()

    def uninstall(self):
        run("helm", "uninstall", "egress-proxy", "-n", SYSTEM, "--ignore-not-found")

    def _helm(self, verb, values, *options, chart=CHART, image_name=None):
        repository, tag = (image_name or image()).rsplit(":", 1)
        options += (f"--set=image.repository={repository}", f"--set-string=image.tag={tag}", "--values=-")
        run("helm", verb, "egress-proxy", chart, "-n", SYSTEM, *options, stdin=json.dumps(values))
        settle(CONTROLLER)
        settle(RAMP)
        settle(WEBHOOK)
