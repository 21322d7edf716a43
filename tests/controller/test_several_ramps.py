"""Two ramps under one controller and webhook. Each has its own copy of the policy, as in a cluster."""

import json
import re
import socket
import threading
from base64 import b64decode
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from types import SimpleNamespace

import pytest
import trustme

from tests.support.authorities import trust_map
from tests.support.clients import tls_context
from tests.support.csrs import ASKING, ask, decision
from tests.support.proxy import run, write_manifests
from tests.support.remotes import HttpRemote
from tests.support.services import MARKER, RAMP, core, reencrypt, secret, service
from tests.support.tenants import CALLERS, pod, visit, within
from tests.support.waiting import PATIENCE, background, wait_for

VAULT = "egress-proxy-vault.egress-system.svc.cluster.local"
OBJECTS = {"default": "egress-proxy", "vault": "egress-proxy-vault"}
RIGHTS = [("", kind, "get list watch") for kind in ("services", "pods", "configmaps")]
SNIPPET = core("ConfigMap", "kube-system/coredns-custom")
QUICK = {"sources.files.POLL": 0.05}
STEP = 4.0


def policy(**ramps):
    named = {"bank": "vault", "lost": "nowhere"} | ramps
    return CALLERS | {"namespaces": {namespace: {"ramp": ramp} for namespace, ramp in named.items()}}


def grant(cluster, namespace, ramp):
    rbac, metadata = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}", {"name": ramp}
    rule = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}
    subject = {"kind": "ServiceAccount", "namespace": "egress-system", "name": OBJECTS[ramp]}
    cluster.expect("POST", f"{rbac}/roles", {"metadata": metadata, "rules": [rule]})
    binding = {"metadata": metadata, "roleRef": {"kind": "Role", **metadata}, "subjects": [subject]}
    cluster.expect("POST", f"{rbac}/rolebindings", binding)


@pytest.fixture(scope="module")
def cluster(api_server):
    api_server.namespace("egress-control")
    return api_server


def start_ramp(lab, cluster, name):
    ports = [{"name": "http", "port": 80}, {"name": "https", "port": 443}, {"name": "connect", "port": 3128}]
    made = cluster.create(core("Service", f"egress-system/{OBJECTS[name]}", spec={"ports": ports}))
    account, address = cluster.account("egress-system", OBJECTS[name], *RIGHTS, ASKING), within(None)
    path = write_manifests(lab.folder / f"{name}.yaml", policy())
    ramp = lab.serve(
        source=["--kubeconfig", account.kubeconfig, "--policy", path],
        flags=[f"--admin={address}:0", f"--ramp-name={name}", f"--source-address={address}"],
        own_ca=False,
        constants=QUICK | {"connection.http.filters.leaving.STAY": 0.2, "sources.cluster.secrets.RETRY": 0.2},
    )
    ramp.account, ramp.policy, ramp.source, ramp.ip = account, path, address, made["spec"]["clusterIP"]
    admin = int(ramp.wait_for_event("admin listening")["address"].rpartition(":")[2])
    container = {"name": "ramp", "image": "ramp", "ports": [{"name": "admin", "containerPort": admin}]}
    labels = {"app.kubernetes.io/name": OBJECTS[name], "app.kubernetes.io/component": "ramp"}
    cluster.run(pod(f"egress-system/{name}", labels=labels, containers=[container]), address)
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    cluster.expect("PATCH", f"/api/v1/namespaces/egress-system/pods/{name}/status", ready)
    return ramp


@pytest.fixture(scope="module")
def world(lab, cluster):
    remote = lab.add(HttpRemote())
    ports, to = {80: remote.port}, {"target": "remote.test"}
    for manifest in (
        reencrypt("shop/pay", ports, RAMP, **to),
        reencrypt("bank/pay", ports, VAULT, allow_namespaces="shop", **to),
        reencrypt("bank/astray", ports, RAMP, **to),
        reencrypt("bank/keyed", ports, VAULT, credentials="key", **to),
        reencrypt("bank/fixed", None, VAULT, target="fixed.remote.test", intercept="true"),
        service(
            "bank/through",
            {443: 443},
            "through.remote.test",
            allow_namespaces="shop",
            also_hosts="cdn.test,apex.test",
        ),
        service("shop/own", {443: 443}, "own.apex.test"),
        service("shop/borrowed", None, "pay.bank.svc.cluster.local", pool="false"),
        reencrypt("lost/pay", ports),
        reencrypt("ops/moving", ports, credentials="key"),
        *(secret(f"{namespace}/key", X_Key=MARKER) for namespace in ("bank", "ops")),
    ):
        cluster.create(manifest)
    grant(cluster, "ops", "default")
    path = write_manifests(lab.folder / "controller.yaml", policy())
    flags = "--dns-configmap=kube-system/coredns-custom", "--intercept-hosts=fixed.remote.test"
    constants = QUICK | {"model.status.handover.STEP": STEP, "controller.handovers.POLL": 0.6}
    lab.control(cluster, f"--policy={path}", *flags, constants=constants)
    ramps = {name: start_ramp(lab, cluster, name) for name in OBJECTS}
    lab.dns.records["astray.bank.svc.cluster.local"] = [ramps["default"].ip]
    return SimpleNamespace(remote=remote, policy=path, ramps=ramps, **ramps)


def says(cluster, name, reason, words=""):
    def message():
        found = cluster.get(core("Service", name))["status"].get("conditions") or [{}]
        return found[0].get("reason") == reason and words in found[0]["message"] and found[0]["message"]

    return wait_for(message, f"{reason} and {words!r} on {name}", 2 * PATIENCE)


def steered_to(cluster, name):
    """The Service that the snippet gives for an alias's full name."""
    text = (cluster.get(SNIPPET) or {}).get("data", {}).get("egress-proxy.override", "")
    rules = re.findall(r"name regex (\S+) (\S+)\.", text)
    return next((ramp for pattern, ramp in rules if re.match(pattern, f"{name}.svc.cluster.local.")), None)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("pay.shop.svc", "default"),
        ("pay.bank.svc", "vault"),
        ("borrowed.shop.svc", "vault"),
        ("fixed.remote.test", "vault"),
        ("pay.lost.svc", None),
    ],
)
def test_only_its_own_ramp_gets_a_leaf(cluster, world, name, own):
    says(cluster, "bank/fixed", "Ready")
    requests = {each: ask(cluster, ramp.account, name) for each, ramp in world.ramps.items()}
    assert [each for each, request in requests.items() if decision(cluster, request)[1]] == [own] * bool(own)


def test_the_status_and_the_snippet_follow_the_policy(cluster, world):
    assert "recreate any Pod" in says(cluster, "bank/pay", "Ready", "its ramp is vault")
    says(cluster, "bank/astray", "WrongRamp", f"set externalName to {VAULT}")
    says(cluster, "lost/pay", "NoRamp", "extraRamps")
    wait_for(lambda: steered_to(cluster, "pay.lost"), "the snippet")
    names = "pay.bank", "astray.bank", "borrowed.shop", "moving.ops", "pay.lost"
    assert [steered_to(cluster, each) for each in names] == [None, VAULT, VAULT, RAMP, RAMP]


def test_a_secret_is_asked_for_in_its_own_ramps_name(cluster, world):
    account = "--serviceaccount=egress-system:egress-proxy-vault"
    says(cluster, "bank/keyed", "BadAlias", account)
    flags = f"--kubeconfig={cluster.kubeconfig}", f"--policy={world.policy}", "--cluster-domain=cluster.local"
    assert account in run("explain", "keyed.bank.svc", "--http", f"--from={within('bank')}", *flags).stdout
    assert visit(world.default, within("bank"), "keyed")["result"] == "wrong_ramp"
    assert not world.default.events("bad alias")


def test_without_a_policy_the_commands_do_not_guess_the_ramp(cluster, world):
    flags = f"--kubeconfig={cluster.kubeconfig}", "--cluster-domain=cluster.local", "-ojson"
    refused = run("aliases", *flags)
    assert (refused.stdout, "give --policy" in refused.stderr) == ("", True)
    data = {"policy.yaml": world.policy.read_text()}
    cluster.create(core("ConfigMap", "egress-system/egress-proxy-policy", data=data))
    [row] = (each for each in json.loads(run("aliases", *flags).stdout) if each["alias"] == "bank/keyed")
    assert (row["ramp"], row["problem"].rpartition(":")[2]) == ("vault", "egress-proxy-vault")


def test_a_pod_is_led_to_the_ramp_of_each_link(lab, cluster, world):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(roots := lab.folder / "webhook.pem")

    def admit(manifest):
        request = {"uid": "1", "namespace": manifest["metadata"]["namespace"], "operation": "CREATE"}
        request |= {"kind": {"kind": "Pod"}, "object": manifest}
        with closing(HTTPSConnection(address, context=tls_context(roots), timeout=PATIENCE)) as connection:
            connection.request("POST", "/inject", json.dumps({"request": request}))
            patch = json.loads(b64decode(json.load(connection.getresponse())["response"]["patch"]))
        added = {each["path"].rpartition("/")[2]: each["value"] for each in patch}
        pinned = {name: each["ip"] for each in added.get("hostAliases", ()) for name in each["hostnames"]}
        return pinned, {each["name"]: each.get("value") for each in added["env"]}

    early = write_manifests(lab.folder / "webhook.yaml", policy(red="vault"))  # before DNS has changed
    lab.dns.records["steered.red.svc.cluster.local"] = [world.default.ip]
    cluster.create(reencrypt("red/steered"))
    says(cluster, "red/steered", "Ready")
    with lab.admit(cluster, ca, f"--policy={early}") as webhook:
        address = webhook.wait_for_event("webhook listening")["address"]
        assert admit(pod("red/web", {"links": "steered"}))[0] == {}
        pinned, env = admit(pod("shop/web", {"links": "bank/through", "proxy-env": "true"}))
        assert (pinned["through.remote.test"], env["HTTPS_PROXY"]) == (world.vault.ip, f"http://{RAMP}:3128")
        exempt = set(env["NO_PROXY"].split(","))
        assert {"through.remote.test", "cdn.test"} <= exempt
        assert "apex.test" not in exempt  # or own.apex.test would go round the ramp
        pinned, env = admit(pod("bank/web", {"links": "astray", "proxy-env": "true"}))
        assert (pinned["astray"], env["HTTPS_PROXY"]) == (world.vault.ip, f"http://{VAULT}:3128")
        pinned, env = admit(pod("lost/web", {"links": "pay", "proxy-env": "true"}))
        assert (pinned["pay"], env["HTTPS_PROXY"]) == (
            world.default.ip,
            f"http://{RAMP}:3128",
        )  # to be refused


def test_a_move_loses_no_request(cluster, world):
    done, by_name = threading.Event(), {RAMP: world.default, VAULT: world.vault}

    class Client(HTTPConnection):
        def connect(self):
            ramp = by_name[steered_to(cluster, "moving.ops")]
            self.sock = socket.create_connection(ramp.address(80), PATIENCE, (within("ops"), 0))

    def call(headers):
        statuses = set()
        with closing(Client("moving.ops")) as client:
            while not done.wait(0.05):
                client.request("POST", "/", b"once", headers)
                with client.getresponse() as reply:
                    statuses.add((reply.status, reply.read()))
        return statuses

    def record():
        return json.loads(
            cluster.get(trust_map("egress-system"))["metadata"]["annotations"]["egress-proxy/steering"]
        )

    wait_for(lambda: steered_to(cluster, "moving.ops"), "the snippet")
    grant(cluster, "ops", "vault")
    world.remote.requests.clear()
    calls = [background(call, headers) for headers in ({}, {"Connection": "close"})]
    try:
        wait_for(lambda: len(world.remote.requests) > 2, "traffic")
        # The worst order: the old ramp hears first, and the new one only after it has taken the traffic.
        write_manifests(world.default.policy, policy(ops="vault"))
        world.default.wait_for_event("policy loaded", 2)
        write_manifests(world.policy, policy(ops="vault"))
        wait_for(lambda: record().get("ops") == ["vault", {}], "the end of the move", 3 * PATIENCE)
        wait_for(lambda: visit(world.default, within("ops"), "moving")["result"] == "wrong_ramp", "a refusal")
    finally:
        done.set()
    assert [each.result(PATIENCE) for each in calls] == [{(200, b"hello")}] * 2
    first, *_, last = (each.stream.peer for each in world.remote.requests)
    assert (first, last) == (world.default.source, world.vault.source)
    assert {each["x-key"] for each in world.remote.requests} == {MARKER}
