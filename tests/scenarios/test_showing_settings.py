"""Each setting for requests shows in `check`, `aliases` and `explain`."""

import json

import pytest

from tests.support.proxy import run, write_manifests
from tests.support.remotes import HttpRemote
from tests.support.services import reencrypt, service

SHOWN = "allow-requests: GET /v1/*, POST /v1; rate-limit: 10/s; pool: false; remote-tls: legacy"


@pytest.fixture(scope="module")
def aliases(lab):
    settings = {"allow_requests": "get /v1/*,POST /v1", "rate_limit": "10/s", "pool": "false"}
    port = lab.add(HttpRemote()).port
    return write_manifests(
        lab.folder / "aliases.yaml",
        reencrypt("shop/pay", {443: port}, remote_tls="legacy", allow_namespaces="*", **settings),
        service("bank/pay", None, "pay.shop.svc.cluster.local"),
        service("bank/plain", {443: port, 80: port}, rate_limit="1/s"),
    )


@pytest.fixture(scope="module")
def policy(lab):
    return write_manifests(lab.folder / "policy.yaml", {"namespaces": {"shop": {"logRequests": True}}})


@pytest.fixture
def explain(lab, aliases):
    common = [f"--aliases={aliases}", f"--resolver={lab.dns.address}", f"--upstream-ca={lab.public_ca}"]
    return lambda *arguments: run(
        "explain", *arguments, "--from=shop/web", "--allow-range=127.0.0.0/8", *common
    )


def test_check(aliases, policy):
    assert run("check", aliases, policy).stdout.splitlines() == [
        f"shop/pay: {SHOWN}",
        f"bank/pay: {SHOWN}",
        "bank/plain: rate-limit: 1/s",
        "policy: logRequests: true in shop",
        "ok: 3 aliases, and a policy",
    ]


def test_an_imports_own_bounds_are_shown(aliases, tmp_path):
    narrower = service("ops/pay", None, "pay.shop.svc.cluster.local", allow_requests="GET /v1/1")
    result = run("check", aliases, write_manifests(tmp_path / "import.yaml", narrower))
    assert "the import's allow-requests: GET /v1/1" in result.stdout


def test_aliases(aliases, policy):
    flags = "aliases", f"--aliases={aliases}", f"--policy={policy}"
    head, imported, _, own = run(*flags).stdout.splitlines()
    assert head.split() == ["ALIAS", "REMOTE", "MODE", "READY", "PORTS", "CALLERS", "SETTINGS"]
    assert own[head.index("SETTINGS") :] == f"{SHOWN}; logRequests: true"
    assert SHOWN in imported
    expected = {"allow_requests": ["GET /v1/*", "POST /v1"], "rate_limit": "10/s", "pool": False}
    expected |= {"remote_tls": "legacy", "log_requests": True}
    assert expected.items() <= json.loads(run(*flags, "-ojson").stdout)[-1].items()


def test_explain_shows_the_settings(explain, policy):
    result = explain("pay.shop.svc", f"--policy={policy}")
    assert result.returncode == 0, result.stdout
    assert f"{SHOWN}; logRequests: true" in result.stdout
    assert "10/s for each ready ramp Pod" in result.stdout


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (["--path=/v1/1?a=b"], "ok"),
        (["--method=post", "--path=/v1"], "ok"),
        (["--method=DELETE", "--path=/v1/1"], "denied"),
        (["--path=/v1/%2e%2e"], "denied"),
        (["--method=GET"], "denied"),
    ],
)
def test_explain_judges_a_request(explain, flags, verdict):
    result = explain("pay.bank.svc", *flags)
    assert f"result: {verdict}" in result.stdout
    assert result.returncode == (verdict != "ok")


def test_explain_under_report(explain, tmp_path):
    policy = write_manifests(tmp_path / "policy.yaml", {"enforcement": "report"})
    result = explain("pay.shop.svc", "--path=/admin", f"--policy={policy}")
    assert result.returncode == 0
    assert "would deny: no rule allows 'GET /admin'" in result.stdout


def test_explain_refuses_tls_that_the_ramp_would_not_open(explain):
    assert "To mend: send HTTP; TLS is read only with egress-proxy/mode" in explain("plain.bank.svc").stdout


@pytest.mark.parametrize("flag", ["--path=v1", "--method=G T"])
def test_explain_wants_a_real_method_and_path(explain, flag):
    result = explain("pay.shop.svc", flag)
    assert result.returncode > 0
    assert "such as" in result.stderr
