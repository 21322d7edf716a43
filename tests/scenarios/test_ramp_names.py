"""Two ramps with one policy, and the commands that must name the right one."""

import json

import pytest
import yaml

from tests.support.clients import refusal
from tests.support.proxy import run, write_manifests
from tests.support.remotes import HttpRemote
from tests.support.services import reencrypt, service
from tests.support.tenants import CALLERS, cut_off, opened, visit, within

BANKS = "egress-proxy-vault.egress-system.svc.cluster.local"
POLICY = CALLERS | {"otherHosts": "report", "namespaces": {"bank": {"ramp": "vault"}}}


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote(None))


@pytest.fixture(scope="module")
def manifests(remote):
    ports = {80: remote.port}
    return [
        service("shop/db", ports, "shop.remote.test"),
        service("bank/db", ports, "bank.remote.test", allow_namespaces="shop"),
        service("shop/borrowed", None, "db.bank.svc.cluster.local"),
        reencrypt("bank/secure", allow_namespaces="shop"),
    ]


@pytest.fixture(scope="module")
def start(lab, manifests, remote, tmp_path_factory):
    def start(name, **policy):
        path = write_manifests(tmp_path_factory.mktemp("policy") / "policy.yaml", POLICY | policy)
        flags = [f"--policy={path}", f"--ramp-name={name}"]
        ramp = lab.serve(*manifests, flags=flags, ports=(80, 443, remote.port))
        ramp.policy = path
        return ramp

    return start


@pytest.fixture(scope="module")
def ramps(start):
    return {name: start(name) for name in ("default", "vault")}


@pytest.mark.parametrize(
    ("caller", "host", "own"),
    [
        ("shop", "db", "default"),
        ("bank", "db", "vault"),
        ("bank", "bank.remote.test", "vault"),
        ("shop", "db.bank", "vault"),
        ("shop", "borrowed", "vault"),
    ],
)
def test_an_alias_and_its_imports_are_served_by_one_ramp(ramps, caller, host, own):
    results = {name: visit(ramp, within(caller), host)["result"] for name, ramp in ramps.items()}
    assert results == {name: "ok" if name == own else "wrong_ramp" for name in ramps}


def test_the_other_names_the_right_service_and_dials_nothing(ramps, remote):
    before, line = len(remote.connections), visit(ramps["default"], within("bank"), "db")
    assert (BANKS in line["detail"], BANKS.encode() in line["body"], line["alias"]) == (True, True, "bank/db")
    assert len(remote.connections) == before
    line = refusal(ramps["default"], "secure.bank.svc")
    assert (line["result"], line["alert"]) == ("wrong_ramp", "access_denied")
    assert ramps["default"].metric("leaves") == 0


def test_a_stranger_cannot_tell_that_the_alias_exists(ramps):
    closed, missing = (
        visit(ramps["default"], within("ops"), host) for host in ("db.bank.svc", "no.bank.svc")
    )
    assert (closed["result"], closed["body"]) == ("denied", missing["body"])


def test_a_host_with_no_alias_leaves_only_from_its_callers_ramp(ramps, remote):
    results = [
        visit(ramps["vault"], within(each), "other.remote.test", remote.port) for each in ("bank", "shop")
    ]
    assert [line["result"] for line in results] == ["ok", "wrong_ramp"]


def test_each_counts_its_own_aliases(ramps):
    assert [ramp.metric("aliases") for ramp in ramps.values()] == [1, 3]


def test_report_does_not_relax_it_and_an_open_connection_is_withdrawn(start):
    with start("default", enforcement="report") as ramp:
        assert visit(ramp, within("bank"), "db")["result"] == "wrong_ramp"
        client = opened(ramp, within("shop"), "db")
        write_manifests(ramp.policy, CALLERS | {"namespaces": {"*": {"ramp": "vault"}}})
        assert cut_off(ramp, client)["result"] == "wrong_ramp"


def test_explain_follows_the_alias_unless_it_is_told_the_ramp(lab, ramps):
    ramp = ramps["default"]
    flags = [f"--aliases={ramp.folder}/aliases.yaml", f"--policy={ramp.policy}", "--allow-range=127.0.0.0/8"]
    flags += [f"--resolver={lab.dns.address}", "--cluster-domain=cluster.local", "--from=bank/web", "--http"]
    followed = run("explain", "db.bank.svc", *flags).stdout
    assert "egress-system/egress-proxy-vault" in followed and "result: ok" in followed
    told = run("explain", "db.bank.svc", *flags, "--ramp-name=default").stdout
    assert "result: wrong_ramp" in told and BANKS in told
    rows = json.loads(run("aliases", *flags[:2], "--cluster-domain=cluster.local", "-ojson").stdout)
    assert {row["alias"]: row["ramp"] for row in rows if row["alias"].startswith("shop")} == {
        "shop/db": "default",
        "shop/borrowed": "vault",
    }


@pytest.mark.parametrize("by", ["policy", "name", "both"])
def test_new_points_at_the_right_ramp_and_grants_it(ramps, by):
    policy, name = f"--policy={ramps['default'].policy}", "--ramp-name=vault"
    flags = {"policy": [policy, "-nbank"], "name": [name], "both": [policy, "-nshop", name]}[by]
    printed = run("new", "pay", "api.test", "--auth=headers", "--cluster-domain=cluster.local", *flags)
    made = {each["kind"]: each for each in yaml.safe_load_all(printed.stdout)}
    assert made["Service"]["spec"]["externalName"] == BANKS
    assert [each["name"] for each in made["RoleBinding"]["subjects"]] == ["egress-proxy-vault"]


def test_new_does_not_guess_the_namespace_among_several_ramps(ramps):
    printed = run("new", "pay", "api.test", f"--policy={ramps['default'].policy}")
    assert (printed.stdout, "give --namespace" in printed.stderr) == ("", True)
