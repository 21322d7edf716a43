"""Puts a proxy, its DNS server and its remotes together, and takes them down again."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.clients import SOURCES
from tests.support.proxy import Proxy, write_manifests
from tests.support.remotes import PUBLIC_CA
from tests.support.resolver import Resolver
from tests.support.services import tls_secret
from tests.support.waiting import wait_for


class Lab(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.dns = self.add(Resolver())
        self.public_ca = folder / "public-ca.pem"
        PUBLIC_CA.cert_pem.write_to_path(self.public_ca)

    def add(self, server):
        """Closes `server` when the lab closes."""
        return self.enter_context(closing(server))

    def serve(
        self,
        *manifests,
        flags=(),
        ports=(443, 80),
        source=None,
        allow="127.0.0.0/8",
        wait=True,
        own_ca=True,
        **options,
    ):
        """A ready proxy with a listener standing for each of `ports`. Use `with` to end it before the lab.

        Its aliases are `manifests`, kept in `aliases.yaml` in its folder, unless `source` gives other flags.
        """
        folder = Path(tempfile.mkdtemp(prefix="proxy-", dir=self.folder))
        arguments = [
            *(source or ["--aliases", write_manifests(folder / "aliases.yaml", *manifests)]),
            *(f"--listen=127.0.0.1:0={port}" for port in ports),
            *([f"--allow-range={allow}"] if allow else []),
            "--admin=127.0.0.1:0",
            f"--resolver={self.dns.address}",
            *([f"--ca-dir={folder / 'ca'}"] if own_ca else []),
            f"--upstream-ca={self.public_ca}",
            "--cluster-domain=cluster.local",
            *flags,
        ]
        proxy = self.enter_context(Proxy(folder, arguments, **options))
        if wait:
            wait_for(proxy.ready, "/readyz")
        return proxy

    def serve_cluster(self, kubeconfig, **options):
        """A proxy on a cluster's aliases, which takes the clients that are no Pod's to be in shop."""
        policy = write_manifests(self.folder / "all-in-shop.yaml", {"callers": {SOURCES: "shop"}})
        return self.serve(source=["--kubeconfig", kubeconfig, "--policy", policy], **options)

    def admit(self, cluster, ca=None, *flags, kubeconfig=None):
        """A ready `webhook`. With a trustme `ca`, its Secret is written for it."""
        if ca:
            manifest = tls_secret("egress-control/egress-proxy-webhook-tls", ca.issue_cert("127.0.0.1"))
            cluster.patch(manifest, manifest) if cluster.get(manifest) else cluster.create(manifest)
        arguments = [
            f"--kubeconfig={kubeconfig or cluster.kubeconfig}",
            "--admin=127.0.0.1:0",
            "--listen=127.0.0.1:0",
            f"--resolver={self.dns.address}",
            "--cluster-domain=cluster.local",
            *flags,
        ]
        folder = Path(tempfile.mkdtemp(prefix="webhook-", dir=self.folder))
        webhook = self.enter_context(Proxy(folder, arguments, command="webhook"))
        webhook.wait_for_event("ready")
        return webhook

    def control(self, cluster, *flags, wait=True, **options):
        """A ready controller. Those that run together must agree, so end each with `with`."""
        folder = Path(tempfile.mkdtemp(prefix="controller-", dir=self.folder))
        arguments = [
            f"--kubeconfig={cluster.kubeconfig}",
            "--admin=127.0.0.1:0",
            f"--resolver={self.dns.address}",
            "--cluster-domain=cluster.local",
            *flags,
        ]
        controller = self.enter_context(Proxy(folder, arguments, command="controller", **options))
        if wait:
            controller.wait_for_event("ready")
        return controller
