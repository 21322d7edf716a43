"""The namespace `treasury` gets a ramp of its own, and `shop` keeps the default one."""

import json

import pytest

from tests.cluster.support.kube import Failed, apply, get, kubectl, named, wait_for, wait_for_reason
from tests.cluster.support.leaves import ask
from tests.cluster.support.pods import Client, make_namespace
from tests.cluster.support.release import RAMP, SYSTEM, alias, pods, settle, with_token_of

OWN = f"{SYSTEM}/egress-proxy-own"
EXTRA = {"own": {"replicas": 1}}


def addresses(deployment):
    return {pod["status"]["podIP"] for pod in pods(deployment)}


def seen_from(reply):
    return json.loads(reply["body"])["peer"]


@pytest.fixture(scope="module")
def moved(release, remote, dns):
    """`treasury` is moved under traffic that DNS steers. Yields its client, and each reply."""
    make_namespace("treasury")
    name, ports = release.name("treasury/steered"), {443: remote.port}
    apply(alias("treasury/steered", "unused.remote.test", ports, mode="reencrypt", target=remote.host))
    dns.steer("treasury")
    (client := Client("treasury/client")).reach(name)
    policy = release.values["policy"]
    policy = policy | {
        "namespaces": policy["namespaces"] | {"treasury": {"ramp": "own"}, "ledger": {"ramp": "own"}}
    }
    with client.steadily(name, path="/peer", every=0.05) as replies:
        release.upgrade(extraRamps=EXTRA, policy=policy)
        settle(OWN)
        dns.steer("egress-proxy-own")
        wait_for(
            lambda: seen_from(client.reach(name, path="/peer")) in addresses(OWN),
            "DNS to lead to the new ramp",
        )
        client.reach(name)
    yield client, replies
    kubectl("delete", "services", "--all", "-n", "treasury")
    dns.unload()
    release.upgrade()
    kubectl("delete", "namespace", "treasury", "--wait=false")


@pytest.fixture(scope="module")
def keyed(release, remote, moved):
    """An alias of a namespace that has only ever had that ramp, made as `new` prints it."""
    make_namespace("ledger")
    made = in_default_ramp("new", "keyed", f"{remote.host}:{remote.port}", "-nledger", "--auth=headers")
    kubectl(
        "apply", "-f-", stdin=made.replace("Authorization:", "Authorization: Bearer only-for-its-own-ramp")
    )
    wait_for_reason("ledger/keyed", "Ready")
    yield release.name("ledger/keyed")
    kubectl("delete", "namespace", "ledger", "--wait=false")


def in_default_ramp(*arguments):
    return kubectl("exec", *named("deployment", RAMP), "--", "egress-proxy", *arguments)


def test_a_move_that_dns_steers_loses_no_request(moved):
    _, replies = moved
    assert [reply for reply in replies if reply["status"] != 200] == []
    assert (seen_from(replies[0]) in addresses(RAMP), seen_from(replies[-1]) in addresses(OWN)) == (
        True,
        True,
    )
    [condition] = get("service", "treasury/steered")["status"]["conditions"]
    assert "its ramp is own" in condition["message"]


def test_each_namespace_leaves_from_its_own_ramp_and_the_other_refuses(client, pay, keyed):
    caller = Client("ledger/caller")
    assert seen_from(client.reach(pay, path="/peer")) in addresses(RAMP)
    assert seen_from(caller.reach(keyed, path="/peer")) in addresses(OWN)
    for who, name, right, wrong in (caller, keyed, OWN, RAMP), (client, pay, RAMP, OWN):
        reply = who.get(name, address=get("service", wrong)["spec"]["clusterIP"])
        assert "ACCESS_DENIED" in reply["error"]
        reply = who.get(name, address=get("service", wrong)["spec"]["clusterIP"], port=80, tls=False)
        assert (reply["status"], f"{right.partition('/')[2]}.{SYSTEM}.svc" in reply["body"]) == (421, True)
    explained = in_default_ramp("explain", keyed, "--from=ledger/caller")
    assert "exec service/egress-proxy-own" in explained and "result: unknown" in explained
    there = kubectl(
        "exec", *named("service", OWN), "--", "egress-proxy", "explain", keyed, "--from=ledger/caller"
    )
    assert "result: ok" in there


def test_a_stolen_ramp_gets_neither_leaves_nor_secrets_of_the_other(pay, keyed, tmp_path_factory):
    default, own = (with_token_of(each, tmp_path_factory.mktemp("ramp")) for each in (RAMP, OWN))
    assert "certificate" in ask(own, keyed)
    for thief, name in (default, keyed), (own, pay):
        status = ask(thief, name)
        assert ("certificate" in status, status["conditions"][0]["reason"]) == (False, "WrongRamp")
    own("get", *named("secret", "ledger/keyed"))
    with pytest.raises(Failed, match="is forbidden"):
        default("get", *named("secret", "ledger/keyed"))
    with pytest.raises(Failed, match="ValidatingAdmissionPolicy"):
        ask(own, keyed, signer="example.com/other")
