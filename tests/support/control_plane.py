"""A real etcd and kube-apiserver on loopback."""

import http.client
import json
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
from collections import namedtuple
from contextlib import ExitStack

import trustme
import urllib3

from tests.support.programs import need
from tests.support.proxy import environment
from tests.support.services import core
from tests.support.waiting import PATIENCE, wait_for

# On loopback, so that even a ClusterIP dialled by mistake stays on this host.
SERVICE_RANGE = "127.96.0.0/16"

_KINDS = {
    "/api/v1": "services pods secrets configmaps serviceaccounts",
    "/apis/rbac.authorization.k8s.io/v1": "roles rolebindings clusterroles clusterrolebindings",
}

Account = namedtuple("Account", "kubeconfig token")


class ControlPlane:
    """`stop()` and `start()` take the API server away and bring it back, with its port and its objects."""

    go_settings = (("GOGC", "400"),)  # collecting less often saves a quarter of the start

    def __init__(self, folder, flags=(), ca=None):
        self.folder = folder
        self.ca = ca or trustme.CA()
        self.token = secrets.token_hex()
        self._programs = {name: need(name) for name in ("etcd", "kube-apiserver")}
        self._flags = flags
        self._processes = {}
        self.port, self._etcd_port, self._peer_port = _free_ports(3)
        certificate = self.ca.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        trustme.CA().private_key_pem.write_to_path(folder / "accounts.key")
        self.ca.cert_pem.write_to_path(folder / "ca.crt")
        (folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self._context = ssl.create_default_context(cafile=folder / "ca.crt")
        self._context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as kubectl
        self._pool = urllib3.PoolManager(ssl_context=self._context, timeout=4 * PATIENCE, retries=False)
        self.kubeconfig = self.write_kubeconfig(folder / "admin.kubeconfig", self.port, token=self.token)

    def write_kubeconfig(self, path, port, **user):
        cluster = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(self.folder / "ca.crt"),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        }
        path.write_text(json.dumps(config))
        return path

    def start(self):
        etcd, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self._spawn(
            "etcd",
            "--data-dir=etcd",
            "--logger=zap",
            "--unsafe-no-fsync",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            "--experimental-watch-progress-notify-interval=1s",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--feature-gates=WatchList=false",  # it needs a newer etcd than 3.4.16
            *self._flags,
        )
        wait_for(self._ready, "the API server", timeout=120)
        return self

    def stop(self, name="kube-apiserver"):
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()
        self._pool.clear()

    def close(self):
        self.stop()
        self.stop("etcd")

    def back_up(self):
        """Copies etcd's data folder, with etcd held still."""
        self._processes["etcd"].send_signal(signal.SIGSTOP)
        try:
            shutil.copytree(self.folder / "etcd", self.folder / "backup")
        finally:
            self._processes["etcd"].send_signal(signal.SIGCONT)

    def restore(self):
        self.close()
        shutil.rmtree(self.folder / "etcd")
        (self.folder / "backup").rename(self.folder / "etcd")
        self.start()

    def contents(self):
        """The path of each object of the kinds that tests make."""
        found = set()
        for group, resources in _KINDS.items():
            for resource in resources.split():
                for item in self.expect("GET", f"{group}/{resource}")["items"]:
                    namespace, name = item["metadata"].get("namespace"), item["metadata"]["name"]
                    within = f"{group}/namespaces/{namespace}" if namespace else group
                    found.add(f"{within}/{resource}/{name}")
        return found

    def keep_only(self, contents):
        """Namespaces stay, less our labels, since it takes a controller manager to end one."""
        for path in self.contents() - contents - {"/api/v1/namespaces/default/services/kubernetes"}:
            if b'"finalizers"' in self.call("DELETE", path, {"gracePeriodSeconds": 0})[1]:
                self.call("PATCH", path, {"metadata": {"finalizers": None}})
        for item in self.expect("GET", "/api/v1/namespaces")["items"]:
            if ours := [key for key in item["metadata"]["labels"] if key.startswith("egress-proxy/")]:
                self.namespace(item["metadata"]["name"], dict.fromkeys(ours))

    def revision(self):
        return int(self.expect("GET", "/api/v1/namespaces?limit=1")["metadata"]["resourceVersion"])

    def open(self, method, path, body=None, token=None):
        """Sends a request, by default as the administrator. Returns the connection, its reply unread."""
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self.port, context=self._context, timeout=4 * PATIENCE
        )
        connection.request(method, path, body and json.dumps(body), self._headers(method, token))
        return connection

    def call(self, method, path, body=None, token=None):
        """The status and the body, over a connection that is kept: a handshake costs more than a request."""
        url, headers = f"https://127.0.0.1:{self.port}{path}", self._headers(method, token)
        try:
            reply = self._pool.request(method, url, body=body and json.dumps(body), headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(error) from None
        return reply.status, reply.data

    def _headers(self, method, token):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return {"Authorization": f"Bearer {token or self.token}", "Content-Type": kind}

    def create(self, manifest):
        """Creates an object of the core group, and its namespace if need be. Returns it as stored."""
        self.namespace(manifest["metadata"]["namespace"])
        return self.expect("POST", _path(manifest).rpartition("/")[0], manifest)

    def run(self, pod, *addresses, phase="Running"):
        """Creates the Pod if need be, and reports on it as a kubelet would."""
        if not self.get(pod):
            self.admit_pods(pod["metadata"]["namespace"])
            self.create(pod)
        status = {"phase": phase, "podIP": addresses[0], "podIPs": [{"ip": each} for each in addresses]}
        return self.expect("PATCH", f"{_path(pod)}/status", {"status": status})

    def admit_pods(self, namespace):
        """Pods need the ServiceAccount that a controller manager would have made."""
        if not self.get(account := core("ServiceAccount", f"{namespace}/default")):
            self.create(account)

    def namespace(self, name, labels=None):
        """Makes sure that it exists, and changes these labels. A value of None removes one."""
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        if labels:
            self.expect("PATCH", f"/api/v1/namespaces/{name}", {"metadata": {"labels": labels}})

    def get(self, manifest):
        """The object as it is now, or None."""
        status, body = self.call("GET", _path(manifest))
        assert status in (200, 404), body
        return json.loads(body) if status == 200 else None

    def account(self, namespace, name, *rules):
        """A kubeconfig for a new ServiceAccount with these rights: (group, resource, verbs, names...)."""
        account = self.create(core("ServiceAccount", f"{namespace}/{name}"))
        rbac, metadata = "/apis/rbac.authorization.k8s.io/v1", {"name": f"{namespace}-{name}"}
        rules = [
            {"apiGroups": [group], "resources": [resource], "verbs": verbs.split(), "resourceNames": names}
            for group, resource, verbs, *names in rules
        ]
        binding = {
            "roleRef": {"kind": "ClusterRole", **metadata},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": name}],
        }
        self.expect("POST", f"{rbac}/clusterroles", {"metadata": metadata, "rules": rules})
        self.expect("POST", f"{rbac}/clusterrolebindings", {"metadata": metadata, **binding})
        token = self.expect("POST", f"{_path(account)}/token", {"spec": {}})["status"]["token"]
        path = self.write_kubeconfig(self.folder / f"{namespace}-{name}.kubeconfig", self.port, token=token)
        return Account(path, token)

    def patch(self, manifest, changes):
        return self.expect("PATCH", _path(manifest), changes)

    def delete(self, manifest):
        self.expect("DELETE", _path(manifest))

    def expect(self, *request):
        status, body = self.call(*request)
        assert status < 300, body
        return json.loads(body)

    def _spawn(self, name, *flags):
        if name not in self._processes:
            env = environment(dict(self.go_settings))
            with open(self.folder / f"{name}.log", "ab") as log:
                self._processes[name] = subprocess.Popen(
                    [self._programs[name], *flags], cwd=self.folder, env=env, stdout=log, stderr=log
                )

    def _ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-2000:]
        try:
            return all(self.call("GET", path)[0] == 200 for path in ("/readyz", "/api/v1/namespaces/default"))
        except OSError:
            return False


def _path(manifest):
    metadata = manifest["metadata"]
    return f"/api/v1/namespaces/{metadata['namespace']}/{manifest['kind'].lower()}s/{metadata['name']}"


def _free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]
