"""`explain` names the step that fails, with no more rights than the ramp has."""

import re

import pytest
import trustme
from click.testing import CliRunner

from egress_proxy.cli.explain import explain as command
from tests.support.proxy import run
from tests.support.remotes import HttpRemote
from tests.support.services import RAMP, reencrypt
from tests.support.tenants import pod, within

STEPS = ["dns", "alias", "port", "caller", "policy", "addresses", "certificate", "trust"]
TRUSTING = {
    "containers": [
        {"name": "app", "image": "app", "volumeMounts": [{"name": "roots", "mountPath": "/roots"}]}
    ],
    "volumes": [{"name": "roots", "configMap": {"name": "egress-proxy-ca"}}],
}


def in_process(_, *arguments):
    """Saves each case a second of imports."""
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    result.returncode = result.exit_code
    return result


@pytest.fixture(scope="module")
def explain(lab, cluster, ramp_account, remote):
    def alias(name, port=remote.port, target="remote.test"):
        cluster.create(reencrypt(name, {443: port}, RAMP, target=target))

    alias("help/pay")
    alias("elsewhere/pay")
    alias("help/inward", target="127.0.0.9")
    alias("help/forged", lab.add(HttpRemote(ca=trustme.CA())).port)
    alias("help/misnamed", lab.add(HttpRemote(["other.test"])).port)
    cluster.run(pod("help/web", **TRUSTING), within(None))
    cluster.run(pod("help/bare"), within(None))
    cluster.run(pod("help/missed", labels={"egress-proxy/inject": "true"}), within(None))
    cluster.create(pod("help/starting"))
    cluster.run(pod("help/agent", hostNetwork=True, **TRUSTING), within(None))

    def explain(name, *flags, runner=run):
        result = runner(
            "explain",
            name,
            f"--kubeconfig={ramp_account.kubeconfig}",
            f"--resolver={lab.dns.address}",
            f"--upstream-ca={lab.public_ca}",
            "--allow-range=127.0.0.1/32",
            "--cluster-domain=cluster.local",
            *flags,
        )
        result.steps = {step: mark for mark, step in re.findall(r"^(ok|FAIL|-) +(\w+)", result.stdout, re.M)}
        return result

    return explain


def test_a_working_connection_passes_every_step_and_sends_no_request(explain, remote):
    result = explain("pay.help.svc", "--from=help/web")
    assert list(result.steps.items()) == [(step, "ok") for step in STEPS]
    assert (result.returncode, result.stdout.splitlines()[-1], remote.requests) == (0, "result: ok", [])


@pytest.mark.parametrize(
    ("question", "step", "verdict", "cure"),
    [
        ("pay --from=help/web", "alias", "short_name", "pay.help.svc.cluster.local"),
        ("pay.help.svc --from=help/web --http", "port", "no_port", "spec.ports"),
        ("pay.help.svc --from=help/agent", "caller", "unknown_caller", "callers"),
        ("pay.elsewhere.svc --from=help/web", "policy", "denied", "allow-namespaces"),
        ("inward.help.svc --from=help/web", "addresses", "address_denied", "allowRanges"),
        ("forged.help.svc --from=help/web", "certificate", "remote_untrusted", "remote-ca"),
        ("pay.help.svc --from=help/bare", "trust", "client_rejected", "egress-proxy/inject"),
    ],
    ids=STEPS[1:],
)
def test_the_step_that_fails_is_named_with_its_cure(explain, question, step, verdict, cure):
    result = explain(*question.split(), runner=in_process)
    assert [name for name, mark in result.steps.items() if mark == "FAIL"] == [step], result.stdout
    *_, outcome, mend = result.stdout.splitlines()
    assert (result.returncode, outcome) == (1, f"result: {verdict}")
    assert mend.startswith("To mend: ")
    assert cure in mend


@pytest.mark.parametrize(
    ("question", "cure", "needless"),
    [
        ("pay.help.svc --from=help/missed", "recreate the Pod", "inject=true"),
        ("forged.help.svc --from=help/web", "remote-ca", "server-name"),
        ("misnamed.help.svc --from=help/web", "server-name", "remote-ca"),
    ],
)
def test_no_cure_is_given_for_what_is_right_already(explain, question, cure, needless):
    mend = explain(*question.split(), runner=in_process).stdout.splitlines()[-1]
    assert cure in mend and needless not in mend, mend


def test_an_unpublished_address_has_its_own_cause_and_cure(explain):
    result = explain("pay.help.svc", "--from=help/starting", runner=in_process)
    assert re.search(r"^FAIL +caller .*postStart", result.stdout, re.M), result.stdout
    *_, outcome, mend = result.stdout.splitlines()
    assert (outcome, "init container" in mend) == ("result: unknown_caller", True)


def test_a_pod_that_does_not_exist_is_said_plainly(explain):
    result = explain("pay.help.svc", "--from=help/absent")
    assert "Traceback" not in result.stderr
    assert (result.returncode != 0, "help/absent" in result.stderr) == (True, True)


def test_only_ready_ramp_pods_share_a_rate_limit(explain, cluster, remote):
    labels = {"app.kubernetes.io/name": "egress-proxy", "app.kubernetes.io/component": "ramp"}

    def ramp(name, ready="True", labels=labels):
        cluster.run(manifest := pod(name, labels=labels, nodeName="node"), within(None))
        path = "/api/v1/namespaces/{}/pods/{}/status".format(*name.split("/"))
        cluster.expect("PATCH", path, {"status": {"conditions": [{"type": "Ready", "status": ready}]}})
        return manifest

    for name in "ramps/a", "ramps/b", "help/impostor":
        ramp(name)
    ramp("ramps/starting", ready="False")
    ramp("ramps/other", labels={})
    cluster.expect("DELETE", "/api/v1/namespaces/ramps/pods/" + ramp("ramps/going")["metadata"]["name"])
    cluster.create(reencrypt("help/quota", {443: remote.port}, rate_limit="10/s"))
    result = explain("quota.help.svc", "--from=help/web", "--ramp-namespace=ramps")
    assert "5/s for each ready ramp Pod, of which there are 2" in result.stdout
