"""The administrator's part in steering: giving CoreDNS the controller's snippet."""

import json
import os
from pathlib import Path

from tests.cluster.support.kube import get, kubectl, named, wait_for

COREDNS = "kube-system/coredns"
SNIPPET, KEY = "kube-system/egress-proxy-test", "egress-proxy.override"
VALUES = {"enabled": True, "namespace": "kube-system", "configMap": SNIPPET.split("/")[1], "key": KEY}


class Dns:
    """Writes to RIG_DNS_DIR if that is set, and else into the Corefile that kubeadm and kind make."""

    def __init__(self):
        self._folder = os.environ.get("RIG_DNS_DIR")
        self._corefile = None

    def steer(self, service_name):
        """Loads the snippet, once it mentions that Service."""
        wait_for(lambda: service_name in _snippet(), f"{service_name} in the snippet")
        self._load(_snippet())

    def unload(self):
        self._load("")

    def restore(self):
        self.unload()
        kubectl("delete", *named("configmap", SNIPPET), "--ignore-not-found")

    def _load(self, text):
        if self._folder:
            Path(self._folder, "draft").write_text(text)
            Path(self._folder, "draft").replace(Path(self._folder, KEY))
        elif text or self._corefile:
            self._corefile = self._corefile or get("configmap", COREDNS)["data"]["Corefile"]
            patch = {"data": {"Corefile": self._corefile.replace(".:53 {\n", ".:53 {\n" + text, 1)}}
            kubectl("patch", *named("configmap", COREDNS), "--patch", json.dumps(patch))
            kubectl("rollout", "restart", *named("deployment", COREDNS))
            kubectl("rollout", "status", *named("deployment", COREDNS))


def _snippet():
    return (get("configmap", SNIPPET) or {}).get("data", {}).get(KEY, "")
