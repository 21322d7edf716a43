"""`check` on what real tools print, and the ramp's count of ready aliases beside its verdict."""

import subprocess
from pathlib import Path

import pytest
import trustme

from tests.support.programs import need
from tests.support.proxy import run, write_manifests
from tests.support.services import reencrypt, remote_cas, service
from tests.support.waiting import wait_for

MANIFESTS = Path(__file__).parents[2] / "manifests"
LABELLED = service("shop/labelled")
LABELLED["metadata"]["labels"] = {"egress-proxy/mode": "reencrypt"}


def output_of(program, *arguments):
    return subprocess.run([need(program), *arguments], capture_output=True, text=True, check=True).stdout


def verdict(*arguments):
    result = run("check", *arguments)
    return result.returncode, result.stdout + result.stderr


def test_a_misplaced_key_fails_and_its_place_is_named(tmp_path):
    status, text = verdict(write_manifests(tmp_path / "app.yaml", LABELLED))
    assert (status, "app.yaml: shop/labelled: metadata.labels: 'egress-proxy/mode'" in text) == (1, True)


def test_a_kustomization_with_no_kind_is_no_policy(tmp_path):
    files = [write_manifests(tmp_path / "pay.yaml", service("shop/pay"))]
    files.append(write_manifests(tmp_path / "kustomization.yaml", {"resources": ["pay.yaml"]}))
    assert verdict("--strict", tmp_path) == verdict("--strict", *files) == (0, "ok: 1 alias\n")


@pytest.mark.parametrize("content", ["", "---\n# Source: disabled.yaml\n", None], ids=repr)
def test_no_documents_is_a_warning_that_strict_fails_on(tmp_path, content):
    if content is not None:
        (tmp_path / "empty.yaml").write_text(content)
    warning = f"warning: {tmp_path}: no documents, so nothing was checked there\n"
    assert verdict(tmp_path) == (0, f"ok: 0 aliases\n{warning}")
    assert verdict("--strict", MANIFESTS / "examples/pay.yaml", tmp_path) == (1, warning)


def test_helms_output_raises_no_alarm(tmp_path):
    rendered = output_of("helm", "template", "egress-proxy", MANIFESTS / "chart", "--namespace=egress-system")
    (tmp_path / "chart.yaml").write_text(rendered)
    assert verdict("--strict", tmp_path) == (0, "ok: 0 aliases\n")


def test_kubectls_output_raises_no_alarm(api_server, tmp_path):
    cluster = api_server
    cluster.namespace("shop", {"egress-proxy/steer": "true", "egress-proxy/inject": "true"})
    alias = reencrypt("shop/pay", {443: 8443}, app_protocol="https")
    alias["metadata"] |= {"labels": {"egress-proxy/inject": "true"}, "finalizers": ["example.com/keep"]}
    kubectl = "kubectl", f"--kubeconfig={cluster.kubeconfig}", f"--cache-dir={tmp_path}/.cache"
    output_of(*kubectl, "apply", "-f", write_manifests(tmp_path / ".applied.yaml", alias))
    for form in "yaml", "json":
        listed = output_of(*kubectl, "get", "svc,ns", "-A", "--show-managed-fields", "-o", form)
        assert "f:egress-proxy/mode" in listed
        (tmp_path / f"all.{form}").write_text(listed)
    assert verdict("--strict", tmp_path) == (0, "ok: 1 alias\n")


def test_the_metric_counts_as_ready_what_check_passes(lab, tmp_path):
    left, right = (service(f"shop/{name}", {6379: 6379}, claim_ports="true") for name in ("left", "right"))
    others = [
        service("shop/good"),
        service("shop/typo", mode="x"),
        service("shop/far", None, "other.test"),
        service("bank/ungranted", None, "good.shop.svc.cluster.local"),
        reencrypt("shop/rootless", remote_ca="missing"),
        remote_cas("shop"),
        LABELLED,
    ]
    policy = write_manifests(tmp_path / "policy.yaml", {"allowHosts": ["remote.test"]})
    with lab.serve(left, right, *others, flags=["--policy", policy]) as proxy:
        aliases = proxy.folder / "aliases.yaml"

        def counts():
            return [proxy.metric("aliases", state=state) for state in ("ready", "bad")]

        def failed():
            return len(verdict("--cluster-domain=cluster.local", aliases, policy)[1].splitlines())

        assert (counts(), failed()) == ([1, 7], 7)
        write_manifests(aliases, left, *others[:-1], service("shop/labelled"))
        wait_for(lambda: counts() == [3, 4], "the rival and the label to go")
        write_manifests(policy, {"allowHosts": ["*"]})
        wait_for(lambda: counts() == [4, 3], "the wider policy")
        assert failed() == 3


def test_what_the_ramp_would_refuse_is_a_warning_until_the_files_or_flags_allow_it(tmp_path):
    aliases = write_manifests(
        tmp_path / "app.yaml",
        service("shop/address", target="127.0.0.1"),
        service("shop/name", None, "localhost"),
        service("shop/second", fallbacks="127.0.0.2"),
        reencrypt("shop/private", remote_ca="root"),
    )
    status, text = verdict("--strict", aliases)
    assert (status, text.count("is a loopback address"), text.count("egress-proxy-remote-ca")) == (1, 3, 1)
    passed = "shop/second: fallbacks: 127.0.0.2\nok: 4 aliases\n"
    assert verdict(aliases) == (0, passed + text)
    roots = write_manifests(tmp_path / "roots.yaml", remote_cas("shop", root=trustme.CA()))
    assert verdict("--strict", "--allow-range=127.0.0.0/8", aliases, roots) == (0, passed)
