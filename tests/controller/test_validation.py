"""The webhook for Services, with the chart's own configuration, a real API server and real kubectl."""

import json
from base64 import b64encode
from contextlib import ExitStack, contextmanager

import pytest
import trustme
from click.testing import CliRunner

from egress_proxy.cli.check import check
from tests.support.helm import render, run
from tests.support.services import RAMP, core, reencrypt, service
from tests.support.waiting import wait_for

CA = trustme.CA()
HOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


def good(name, **annotations):
    return service(name, None, RAMP, **{"mode": "reencrypt", "target": "remote.test", **annotations})


def importing(name, origin, **annotations):
    return service(name, None, RAMP, target=f"{origin}.svc.cluster.local", **annotations)


def with_keys(manifest, place, keys):
    manifest["metadata"][place] = manifest["metadata"].get(place, {}) | keys
    return manifest


def ordinary(name):
    return core("Service", name, spec={"ports": [{"port": 80}]})


TYPO = good("desk/new", owner="a")
WRONG = {
    "unknown annotation": TYPO,
    "bad value": good("desk/new", mode="reencrpyt"),
    "needs reencrypt": good("desk/new", mode="passthrough", credentials="token"),
    "import with a timeout": importing("desk/new", "later.desk", timeout="1s"),
    "imports itself": importing("desk/new", "new.desk"),
    "no target": service("desk/new", None, RAMP),
    "label": with_keys(service("desk/new"), "labels", {"egress-proxy/mode": "reencrypt"}),
    "not an ExternalName": with_keys(ordinary("desk/new"), "annotations", {"egress-proxy/mode": "reencrypt"}),
    "steered": service("steered/new", None, "127.1"),
} | {
    key: with_keys(service("desk/new"), "annotations", {key: "reencrypt"})
    for key in (
        "egressproxy/mode",
        "egress-proxy.io/mode",
        "egres-proxy/mode",
        "egress/mode",
        "egress_proxy_mode",
    )
}


@pytest.fixture(scope="module")
def kubectl(cluster):
    cluster.namespace("desk")
    cluster.namespace("steered", {"egress-proxy/steer": "true"})
    for manifest in (
        good("desk/pay"),
        good("desk/broken", a="1", b="2", c="3", d="4"),
        reencrypt("desk/claims", {443: 443}, RAMP, target="remote.test", claim_ports="true"),
        good("ledger/closed"),
        good("ledger/closed-and-bad", mode="secret"),
        good("ledger/open", allow_namespaces="desk"),
        ordinary("ledger/ordinary"),
    ):
        cluster.create(manifest)
    options = f"--kubeconfig={cluster.kubeconfig}", f"--cache-dir={cluster.folder / 'cache'}"

    def kubectl(*arguments):
        """A dry run. Returns whether it was accepted, and what else it printed."""
        given = arguments[0] if isinstance(arguments[0], dict) else None
        arguments = ("create", "--validate=false", "-f-") if given else ("-n", "desk", *arguments)
        done = run("kubectl", *options, *arguments, "--dry-run=server", given=given)
        return done.returncode == 0, done.stderr

    return kubectl


@contextmanager
def registered(cluster, address, **changes):
    configuration = render()["ValidatingWebhookConfiguration", "egress-proxy"]
    roots = b64encode(CA.cert_pem.bytes()).decode()
    for hook in configuration["webhooks"]:
        url = f"https://{address}{hook['clientConfig']['service']['path']}"
        hook |= {"clientConfig": {"url": url, "caBundle": roots}, **changes}
    cluster.expect("POST", HOOKS, configuration)
    try:
        yield
    finally:
        cluster.expect("DELETE", f"{HOOKS}/egress-proxy")


@contextmanager
def webhook(lab, cluster, *flags):
    with lab.admit(cluster, CA, *flags) as process:
        yield process.wait_for_event("webhook listening")["address"]


def test_by_default_only_an_edit_that_spoils_a_good_alias_is_refused(lab, cluster, kubectl):
    """And no Service waits for a webhook that is away."""
    annotate = "annotate", "svc", "pay", "egress-proxy/owner=a"
    spoiling = "mode=reencrpyt", "target-", "rate-limit=fast", "owner=a"
    with ExitStack() as configuration:
        with webhook(lab, cluster) as address:
            configuration.enter_context(registered(cluster, address))
            wait_for(lambda: kubectl(*annotate)[1], "the API server to call the webhook")
            for edit in spoiling:
                accepted, printed = kubectl("annotate", "--overwrite", "svc", "pay", f"egress-proxy/{edit}")
                assert not accepted and "desk/pay: this edit would take a good alias down: " in printed
            assert kubectl("annotate", "svc", "pay", "egress-proxy/pool=false") == (True, "")
            assert kubectl("annotate", "svc", "broken", "egress-proxy/e=5")[0]
            accepted, printed = kubectl(TYPO)
        assert kubectl(*annotate) == (True, "")
    assert accepted
    assert printed.startswith("Warning: egress-proxy: desk/new: unknown annotation 'egress-proxy/owner'; ")
    with registered(cluster, address, failurePolicy="Fail"):  # which shows what is sent
        wait_for(lambda: not kubectl(TYPO)[0], "the API server to call the webhook")
        labels = {"app": "egress-proxy", "egress-proxy/inject": "true", "ingress-proxy/mode": "a"}
        for manifest in (
            service("desk/new"),
            ordinary("steered/new"),
            with_keys(ordinary("desk/new"), "labels", labels),
        ):
            assert kubectl(manifest) == (True, "")


@pytest.fixture(scope="class")
def refusing(lab, cluster, kubectl):
    with webhook(lab, cluster, "--refuse-bad-aliases") as address, registered(cluster, address):
        wait_for(lambda: "denied the request" in kubectl(TYPO)[1], "the API server to call the webhook")
        yield


@pytest.mark.usefixtures("refusing")
class TestRefusing:
    @pytest.mark.parametrize("case", WRONG)
    def test_what_is_wrong_in_itself_is_refused_in_checks_words(self, kubectl, tmp_path, case):
        (file := tmp_path / "service.json").write_text(json.dumps(WRONG[case]))
        [line] = CliRunner().invoke(check, [str(file)]).output.splitlines()
        accepted, printed = kubectl(WRONG[case])
        assert not accepted
        assert printed.rstrip().endswith(f"denied the request: {line.removeprefix(f'{file}: ')}")

    def test_a_port_that_the_chart_may_yet_expose_is_only_a_warning(self, kubectl):
        accepted, printed = kubectl(reencrypt("desk/new", {8443: 443}))
        assert accepted and "does not expose port 8443" in printed

    @pytest.mark.parametrize(
        "manifest",
        [
            good("desk/new", credentials="later"),
            good("desk/new", remote_ca="later"),
            importing("desk/new", "later.desk"),
            importing("desk/new", "broken.desk"),
            reencrypt("desk/new", {443: 443}, claim_ports="true"),
            importing("desk/new", "open.ledger"),
            service("steered/new", None, "ordinary.ledger.svc.cluster.local"),
        ],
    )
    def test_what_only_another_object_could_spoil_passes_in_silence(self, kubectl, manifest):
        assert kubectl(manifest) == (True, "")

    @pytest.mark.parametrize("annotations", [{}, {"mode": "typo"}, {"claim_ports": "true"}])
    def test_nothing_tells_what_another_namespace_has(self, kubectl, annotations):
        answers = {
            kubectl(importing("desk/new", f"{name}.ledger", **annotations))[1].replace(name, "NAME")
            for name in ("absent", "closed", "closed-and-bad", "ordinary")
        }
        assert len(answers) == 1

    @pytest.mark.parametrize(
        ("change", "accepted"),
        [
            ("annotate svc broken team=a", True),
            ("annotate svc broken egress-proxy/a-", True),  # which uncovers the fourth
            ("annotate svc broken egress-proxy/e=5", False),
            ("label svc broken egress-proxy/pool=false", False),
            ("delete svc broken", True),
            ("annotate svc claims egress-proxy/pool=false", True),
            ("annotate svc pay egress-proxy/owner=a", False),
            ("annotate svc pay egress-proxy/mode- egress-proxy/target-", False),
        ],
    )
    def test_an_update_is_refused_only_if_it_makes_things_worse(self, kubectl, change, accepted):
        done, printed = kubectl(*change.split())
        assert done == accepted, printed
        assert "claims port" not in printed  # it is no rival of itself
