"""With no Helm release: the install page's walk, and the default render. Run this file by itself."""

import json
import os
import re
import subprocess
from ipaddress import ip_address
from pathlib import Path

import pytest

from tests.cluster.support.jobs import wait_for_webhook
from tests.cluster.support.kube import PATIENCE, Failed, apply, get, kubectl, run, wait_for, wait_for_reason
from tests.cluster.support.pods import Client, image
from tests.cluster.support.release import (
    CHART,
    CONTROL,
    CONTROLLER,
    RAMP,
    SYSTEM,
    WEBHOOK,
    Release,
    ca_files,
    pods,
)
from tests.support.programs import need

PAGE = CHART.parents[1] / "docs/operate/install.md"
SECTION = PAGE.read_text().split("\n## GitOps\n")[1].split("\n## ")[0]
RENDER, APPLY, DELETE, UNGUARD = re.findall(r"```sh\n(.*?)```", SECTION, re.S)


def wait_until_gone():
    wait_for(lambda: not (pods(RAMP) or pods(CONTROLLER) or pods(WEBHOOK)), "the pods to end")


@pytest.fixture(scope="session")
def folder(remote, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gitops")
    (folder / "manifests").symlink_to(CHART.parent)
    repository, tag = image().rsplit(":", 1)
    free = ip_address(get("service", "default/kubernetes")["spec"]["clusterIP"]) + 14  # never assigned early
    values = {
        "image": {"repository": repository, "tag": tag},
        "ramp": {"clusterIP": str(free)},
        "policy": {"allowRanges": [f"{remote.address}/32"]},
        "upstreamCA": remote.roots,
    }
    (folder / "values.yaml").write_text(json.dumps(values))
    return folder


@pytest.fixture(scope="session")
def shell(folder):
    path = os.pathsep.join([*(str(Path(need(it)).parent) for it in ("helm", "kubectl")), os.environ["PATH"]])
    return lambda script: subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, check=True, timeout=4 * PATIENCE
    )


@pytest.fixture(scope="session")
def release(remote, shell):
    """Takes the place of the shared release."""
    assert not get("namespace", SYSTEM), "run this file by itself"
    try:
        shell(RENDER + APPLY)
        yield Release(Client("shop/early", trust=False).cluster_domain(), remote, {})
    finally:
        shell(f"{DELETE.strip()} --ignore-not-found")


@pytest.fixture
def carries_on(release, client, pay):
    """Checks that a Pod from before is served under the same CA, at the address that it had then."""
    files, address = ca_files(), client.reach(pay)["address"]

    def check(new_alias):
        assert ca_files() == files
        client.reach(pay, address=address)
        apply(release.alias(new_alias))
        wait_for_reason(new_alias, "Ready")
        wait_for_webhook()

    return check


def test_the_walk_on_the_install_page(shell, carries_on):
    def clients():
        hooks = get("mutatingwebhookconfiguration", "egress-proxy")["webhooks"]
        return [hook["clientConfig"] for hook in hooks]

    wait_for_webhook()
    before = clients()
    shell("kubectl diff --server-side -f egress-proxy.yaml")
    shell(APPLY)
    assert clients() == before
    shell(DELETE)
    wait_until_gone()
    shell(APPLY)
    carries_on("shop/after-walk")


def test_deleting_a_render_that_holds_the_namespace_keeps_the_ca(folder, shell, carries_on):
    def guarded():
        try:
            kubectl("delete", "namespace", CONTROL, "--dry-run=server")
        except Failed:
            return True

    options = "-n", SYSTEM, "--kube-version=1.30.0", "-f", folder / "values.yaml"
    render = run("helm", "template", "egress-proxy", CHART, *options)
    kubectl("apply", "-f-", stdin=render)
    wait_for(guarded, "the policy to load")
    for flags in [], [], ["--ignore-not-found"], ["--force", "--grace-period=0"]:
        with pytest.raises(Failed, match="holds the CA that pods trust, and was kept"):
            kubectl("delete", "-f-", *flags, stdin=render)
        wait_until_gone()
    kubectl("apply", "-f-", stdin=render)
    carries_on("shop/after-delete")
    assert guarded()
    shell(UNGUARD)
    wait_for(lambda: not guarded(), "the policy to go")
