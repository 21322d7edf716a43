"""`python -m tests.promises.make_stored CHECKOUT FOLDER` has a release write its folder of stored/.

CHECKOUT is a checkout of that release, installed in its own .venv. This needs helm, etcd and kube-apiserver.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import yaml

from tests.support.authorities import secret
from tests.support.control_plane import ControlPlane
from tests.support.proxy import environment
from tests.support.resolver import Resolver
from tests.support.waiting import wait_for

# The release's own command, with other dates: its ten years from today would make the tests expire.
LONG_LIVED = """
from datetime import timedelta
from egress_proxy.certs import profiles
from egress_proxy.cli import main
profiles.BACKDATE = timedelta(days=3653)
for make in profiles.make_root, profiles.make_intermediate:
    make.__defaults__ = (timedelta(days=200 * 365), *make.__defaults__[1:])
main()
"""
DOMAINS = "--cluster-domain=cluster.local", "--cluster-domain=corp.test"
POLICY = {
    "enforcement": "enforce",
    "crossNamespace": "approved",
    "allowHosts": ["remote.test", "*.remote.test"],
    "allowRanges": ["127.0.0.0/29"],
    "denyRanges": ["127.0.0.2/32"],
    "logRequests": False,
    "otherHosts": "refuse",
    "callers": {
        "127.1.0.0/16": "shop",
        "127.2.0.0/16": "bank",
        "127.3.0.0/16": "ops",
        "127.4.0.0/16": "full",
    },
    "namespaces": {
        "shop": {"allowRanges": ["127.0.0.9/32"], "exportsTo": ["bank"], "requireLinks": True},
        "bank": {"allowHosts": ["*.remote.test"]},
        "full": {"maxConnections": 0},
        "*": {"logRequests": False, "otherHosts": "report"},
    },
}


def start(checkout, *arguments):
    command = [checkout / ".venv/bin/python", "-c", LONG_LIVED, *arguments]
    return subprocess.Popen(command, cwd=checkout, env=environment())


def ca(checkout, *arguments):
    assert start(checkout, "ca", *arguments).wait() == 0


def make_folders(checkout, into):
    ca(checkout, "init", into / "initialised", *DOMAINS)
    ca(checkout, "rotate", "add", shutil.copytree(into / "initialised", into / "added"))
    ca(checkout, "rotate", "switch", shutil.copytree(into / "added", into / "switched"))


def make_secrets(checkout, into, cluster, dns):
    def save(name):
        made = cluster.get(secret("egress-proxy-ca"))
        for key in "uid", "resourceVersion", "creationTimestamp", "managedFields":
            del made["metadata"][key]
        (into / f"secret-{name}.yaml").write_text(yaml.safe_dump(made))

    cluster.namespace("egress-control")
    kubeconfig = f"--kubeconfig={cluster.kubeconfig}"
    flags = kubeconfig, "--admin=127.0.0.1:0", f"--resolver={dns.address}", *DOMAINS
    with start(checkout, "controller", *flags) as controller:
        try:
            wait_for(lambda: cluster.get(secret("egress-proxy-ca")), "the Secret")
        finally:
            controller.terminate()
    save("made")
    ca(checkout, "rotate", "add", kubeconfig)
    save("added")


def make_policy(checkout, path):
    """The chart is the only part of a release that writes a policy file."""
    helm = ["helm", "template", checkout / "manifests/chart", "--kube-version=1.30.0", "--values=-"]
    text = subprocess.check_output(
        [*helm, "--show-only=templates/config.yaml"], input=json.dumps({"policy": POLICY}), text=True
    )
    path.write_text(next(yaml.safe_load_all(text))["data"]["policy.yaml"])


def main(checkout, folder):
    make_folders(checkout, folder / "test-only-ca")
    make_policy(checkout, folder / "policy.yaml")
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(ControlPlane(Path(scratch))) as cluster,
        closing(Resolver()) as dns,
    ):
        make_secrets(checkout, folder / "test-only-ca", cluster.start(), dns)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
