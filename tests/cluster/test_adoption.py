"""A team follows docs/operate/adoption.md, whose commands are read from the page and run as they stand.

The image has pip and curl. Node, npm and git are mounted from the node, on which the tests run too.
"""

import os
import re
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.cluster.support.jobs import wait_for_webhook
from tests.cluster.support.kube import Failed, apply, get, items, kubectl, manifest, run, wait_for
from tests.cluster.support.mirror import FILES, INDEX, THIRD, mirror
from tests.cluster.support.pods import make_namespace, python
from tests.cluster.support.release import CHART, RAMP, alias, pods, settle
from tests.support.programs import need

pytestmark = pytest.mark.skipif("RIG_REMOTE_IP" not in os.environ, reason="pods must reach a server here")

ROOT = CHART.parents[1]
BACK = "### The way back"
TRUSTING = "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "CURL_CA_BUNDLE"


def programs():
    """Each prints the greeting that it fetched."""
    node, npm, git = (f"/node{Path(need(name)).resolve()}" for name in ("node", "npm", "git"))
    libraries = f"LD_LIBRARY_PATH=/node/usr/lib/{sysconfig.get_config_var('MULTIARCH') or 'x86_64-linux-gnu'}"
    helpers = f"GIT_EXEC_PATH=/node{run('git', '--exec-path').strip()}"
    return {
        "pip": f"pip install -q --disable-pip-version-check --index-url https://{INDEX}/simple --target got "
        "greeting && cat got/greeting.txt",
        "npm": f"{libraries} {node} {npm} install --no-audit --no-update-notifier --fetch-retries=0 "
        f"--globalconfig=/dev/null --registry https://{INDEX}/npm/ greeting >&2 && cat node_modules/*/*.txt",
        "git": f"{libraries} {helpers} {git} clone -q https://{INDEX}/greeting.git && cat greeting/*",
        "curl": f"curl -fsSL https://{INDEX}/greeting.txt",
    }


@pytest.fixture
def follow(release, tmp_path):
    """Runs the commands under a heading of the page, or those of its way back."""
    (tmp_path / "manifests").symlink_to(ROOT / "manifests")
    sections = (ROOT / "docs/operate/adoption.md").read_text().split("\n## ")
    folders = [Path(sys.executable).parent, *(Path(need(name)).parent for name in ("kubectl", "helm"))]
    path = ":".join([*map(str, folders), os.environ["PATH"]])

    def follow(heading, back=False):
        [section] = [each for each in sections if each.startswith(heading)]
        script = "".join(re.findall(r"(?s)```sh\n(.*?)```", section.split(BACK)[back]))
        script = script.replace("api.example.com", FILES).replace("cluster.local", release.domain)
        run("env", "-C", tmp_path, f"PATH={path}", "bash", "-euo", "pipefail", "-c", script)

    return follow


@pytest.fixture(scope="module")
def seen(release, remote, tmp_path_factory):
    """The team's Deployment, which knows nothing of the ramp, and the requests that the remotes get."""
    make_namespace("build", level="privileged")
    mounts = {"/node/usr": {"hostPath": {"path": "/usr"}}, "/roots": {"configMap": {"name": "roots"}}}
    for prefix in {Path(need(name)).resolve().parents[1] for name in ("node", "git")}:
        mounts[f"/node{prefix}"] = {"hostPath": {"path": str(prefix)}}
    container = python("-c", "import signal; signal.pause()") | {
        "env": [{"name": name, "value": "/roots/ca.crt"} for name in TRUSTING],
        "volumeMounts": [{"name": f"v{n}", "mountPath": at, "readOnly": True} for n, at in enumerate(mounts)],
    }
    volumes = [{"name": f"v{n}", **source} for n, source in enumerate(mounts.values())]
    template = {
        "metadata": {"labels": (labels := {"app": "builder"})},
        "spec": {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 0},
    }
    spec = {"selector": {"matchLabels": labels}, "template": template}
    apply(
        manifest("ConfigMap", "build/roots", data={"ca.crt": remote.roots}),
        manifest("Deployment", "build/builder", "apps/v1", spec=spec),
    )
    wait_for_webhook()
    kubectl("rollout", "status", "-n", "build", "deployment/builder")
    with mirror(tmp_path_factory.mktemp("mirror"), remote.address, remote.ca) as seen:
        yield seen
    kubectl("delete", "-n", "build", "deployments,services", "--all")
    release.upgrade()


def builder():
    [pod] = [each for each in items("pods", "build") if "deletionTimestamp" not in each["metadata"]]
    return pod


def in_builder(command):
    """In a new home, so that no cache answers."""
    script = f"export HOME=$(mktemp -d) && cd && {command}"
    return kubectl("exec", "-n", "build", builder()["metadata"]["name"], "--", "sh", "-c", script)


def ramps():
    return {pod["status"]["podIP"] for pod in pods(RAMP)}


def assert_all_work_through_the_ramp(seen):
    addresses = ramps()
    for name, command in programs().items():
        seen.clear()
        assert in_builder(command) == "hello", name
        assert {host for host, _ in seen} == {INDEX, FILES}, name
        assert {source for _, source in seen} <= addresses, name


def assert_goes_direct(seen):
    seen.clear()
    assert in_builder(programs()["curl"]) == "hello"
    assert {source for _, source in seen} == {builder()["status"]["podIP"]}


def wait_for_third_host(passes):
    """Until every ramp has reloaded the policy."""
    curl = f"curl -so /dev/null -w '%{{http_connect}} ' https://{THIRD}/ --proxy"
    command = "; ".join(f"{curl} {address}:3128" for address in ramps()) + "; true"
    wait_for(lambda: {it == "200" for it in in_builder(command).split()} == {passes}, "the policy")


def test_the_four_steps_and_the_way_back(follow, seen, tmp_path):
    assert_goes_direct(seen)

    follow("1.")
    settle(RAMP)
    assert items("services", "build") == []
    assert_all_work_through_the_ramp(seen)

    follow("2.")
    suggested = yaml.safe_load_all((tmp_path / "aliases.yaml").read_text())
    assert len(list(suggested)) == len(items("services", "build")) == 2

    follow("3.")
    wait_for_third_host(passes=False)
    follow("4.")
    assert get("networkpolicy", "build/egress-proxy-only")
    assert_all_work_through_the_ramp(seen)
    seen.clear()
    with pytest.raises(Failed, match=r"CONNECT tunnel failed, response [45]\d\d"):
        in_builder(f"curl -sS https://{THIRD}/greeting.txt")
    assert seen == []

    # The API server answers, with no CONNECT on the way.
    api = "curl -sSk -o /dev/null -w '%{http_connect} '"
    hosts = "$KUBERNETES_SERVICE_HOST", "kubernetes.default.svc", "kubernetes.default.svc.$CLUSTER_DOMAIN"
    assert in_builder(" && ".join(f"{api} https://{host}/version" for host in hosts)) == "000 " * 3

    follow("4.", back=True)
    assert not get("networkpolicy", "build/egress-proxy-only")
    follow("3.", back=True)
    wait_for_third_host(passes=True)
    follow("2.", back=True)
    assert in_builder(programs()["curl"]) == "hello"
    follow("1.", back=True)
    assert_goes_direct(seen)


def test_an_existing_external_name_service_moves_and_moves_back(follow, seen):
    apply(alias("build/legacy", FILES))
    before = get("service", "build/legacy")["spec"]

    def source():
        """This client calls the Service, and verifies the remote's own name."""
        seen.clear()
        in_builder(f"curl -s --noproxy '*' --connect-to ::legacy.build.svc: https://{FILES}/; true")
        return seen[0][1] if seen else None

    own = builder()["status"]["podIP"]
    wait_for(lambda: source() == own, "a direct request")
    follow("Existing")
    wait_for(lambda: source() in ramps(), "a request through the ramp")
    follow("Existing", back=True)
    assert get("service", "build/legacy")["spec"] == before
