"""A policy that a release's chart wrote still means the same. test_controller.py has requireLinks."""

import pytest

from tests.promises.released import RELEASES, STORED, offered
from tests.support.clients import new_source
from tests.support.proxy import run, write_manifests
from tests.support.remotes import HttpRemote
from tests.support.services import reencrypt
from tests.support.tenants import visit


@pytest.fixture(scope="module", params=RELEASES)
def proxy(request, lab, remote):
    lab.dns.records |= {"denied.remote.test": ["127.0.0.2"], "ninth.remote.test": ["127.0.0.9"]}
    ninth = lab.add(HttpRemote(address=("127.0.0.9", 0)))
    ports = {80: remote.port}
    return lab.serve(
        reencrypt("shop/pay", ports, allow_namespaces="*"),
        reencrypt("shop/unlisted", ports, "elsewhere.test"),
        reencrypt("shop/denied", ports, "denied.remote.test"),
        reencrypt("shop/ninth", {80: ninth.port}, "ninth.remote.test"),
        reencrypt("bank/ninth", {80: ninth.port}, "ninth.remote.test"),
        reencrypt("bank/pay", ports),
        reencrypt("full/pay", ports),
        allow=None,
        flags=["--policy", STORED / request.param / "policy.yaml"],
    )


@pytest.mark.parametrize(
    ("key", "caller", "alias", "result"),
    [
        ("allowRanges", "127.1.0.0/16", "pay.shop", "ok"),
        ("allowHosts", "127.1.0.0/16", "unlisted.shop", "denied"),
        ("denyRanges", "127.1.0.0/16", "denied.shop", "address_denied"),
        ("callers", "127.9.0.0/16", "pay.shop", "unknown_caller"),
        ("crossNamespace", "127.3.0.0/16", "pay.shop", "denied"),
        ("shop.exportsTo", "127.2.0.0/16", "pay.shop", "ok"),
        ("shop.allowRanges", "127.1.0.0/16", "ninth.shop", "ok"),
        ("shop.allowRanges", "127.2.0.0/16", "ninth.bank", "address_denied"),
        ("bank.allowHosts", "127.2.0.0/16", "pay.bank", "denied"),
        ("full.maxConnections", "127.4.0.0/16", "pay.full", "over_limit"),
    ],
)
def test_each_key_has_its_effect(proxy, key, caller, alias, result):
    assert visit(proxy, new_source(caller), f"{alias}.svc")["result"] == result, key


def test_every_key_and_keyword_is_accepted(tmp_path):
    for number, policy in enumerate(offered("policies")):
        write_manifests(tmp_path / f"{number}.yaml", policy)
    result = run("check", tmp_path, *STORED.glob("*/policy.yaml"))
    assert (result.returncode, "a policy" in result.stdout) == (0, True), result.stdout + result.stderr
