"""On a system that is not Linux, every command that carries no traffic works."""

import json
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from egress_proxy.cli import cli
from tests.support.proxy import environment, write_manifests
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, DeadPort, HttpRemote
from tests.support.services import reencrypt, service, tls_secret

VENDOR_CA = trustme.CA()


@pytest.fixture(scope="module")
def laptop():
    """Runs a command there, and gives its status, output and errors."""

    def run(*arguments):
        print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    command = [sys.executable, "-P", Path(__file__).with_name("laptop.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        yield run
        process.kill()


@pytest.fixture(scope="module")
def manifests(lab):
    remote, vendor = lab.add(HttpRemote(OWN_NAMES + ALIAS_NAMES)), lab.add(HttpRemote())
    VENDOR_CA.configure_trust(vendor.context)
    vendor.context.verify_mode = ssl.CERT_REQUIRED
    return write_manifests(
        lab.folder / "aliases.yaml",
        reencrypt("shop/pay", {443: remote.port}),
        service("shop/passed", {443: remote.port}),
        reencrypt("shop/dead", {443: lab.add(DeadPort()).port}),
        reencrypt("shop/vendor", {443: vendor.port}, client_cert="identity"),
        tls_secret("shop/identity", VENDOR_CA.issue_cert("shop.test")),
    )


@pytest.mark.parametrize("command", ["", *cli.commands])
def test_help(laptop, command):
    status, printed, _ = laptop(*command.split(), "--help")
    assert (status, printed.startswith(f"Usage: egress-proxy {command}")) == (0, True)


@pytest.mark.parametrize("command", ["demo", "serve", "serve --workers=auto"])
def test_what_carries_traffic_says_in_one_line_that_it_needs_linux(laptop, command):
    status, printed, errors = laptop(*command.split())
    assert (status, printed, errors.count("\n"), "need Linux" in errors) == (1, "", 1, True)


def test_check_and_aliases(laptop, manifests):
    status, printed, errors = laptop("check", manifests)
    assert (status, printed.splitlines()[-1], errors) == (0, "ok: 4 aliases", "")
    rows = json.loads(laptop("aliases", "--aliases", manifests, "-ojson")[1])
    assert [row["ready"] for row in rows] == [True] * 4


def test_a_cluster_is_dialled(laptop, lab):
    cluster = {"name": "a", "cluster": {"server": f"https://127.0.0.1:{lab.add(DeadPort()).port}"}}
    contexts = [{"name": "a", "context": {"cluster": "a"}}]
    config = {"clusters": [cluster], "contexts": contexts, "current-context": "a"}
    status, _, errors = laptop("aliases", "--kubeconfig", write_manifests(lab.folder / "kubeconfig", config))
    assert (status, "refused" in errors) == (1, True), errors


def test_suggest(laptop, tmp_path):
    line = {"result": "ok", "alias": None, "caller_namespace": "shop", "remote": "api.remote.test:443"}
    (log := tmp_path / "access.log").write_text(json.dumps(line) + "\n")
    status, printed, errors = laptop("suggest", log)
    assert (status, "api.remote.test" in printed, errors) == (0, True, "")


def test_ca(laptop, tmp_path):
    folder = tmp_path / "ca"
    assert laptop("ca", "init", folder)[0] == 0
    first = (folder / "ca.crt").read_text()
    assert laptop("ca", "renew", folder, "--root-key", folder / "offline/root.key")[0] == 0
    assert [laptop("ca", "rotate", step, folder)[0] for step in ("add", "switch", "drop")] == [0, 0, 0]
    assert first not in (folder / "ca.crt").read_text()


@pytest.mark.parametrize(
    ("alias", "said", "result"),
    [
        ("pay", "verified as remote.test", "ok"),
        ("passed", "connected to 127.0.0.1", "ok"),
        ("vendor", "ok   client-cert", "ok"),
        ("dead", "Connection refused", "connect_failed"),
    ],
)
def test_explain_dials_the_remote(laptop, lab, manifests, alias, said, result):
    flags = f"--resolver={lab.dns.address}", f"--upstream-ca={lab.public_ca}", "--allow-range=127.0.0.0/8"
    _, printed, _ = laptop("explain", f"{alias}.shop.svc", "--from=shop/web", "--aliases", manifests, *flags)
    assert said in printed and f"result: {result}\n" in printed, printed
