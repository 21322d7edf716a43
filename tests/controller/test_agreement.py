"""For each state of an alias, `check`, `aliases`, `explain`, the condition and a real request agree."""

import json
import subprocess
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

import pytest
import trustme
from click.testing import CliRunner

from egress_proxy.cli import cli
from egress_proxy.ramp.explain import walk
from tests.support.authorities import published
from tests.support.clients import SOURCES, curl, new_source
from tests.support.programs import need
from tests.support.proxy import environment, write_manifests
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, HttpRemote
from tests.support.servers import free_port, start_nginx
from tests.support.services import MARKER, RAMP, core, keys, secret, service, tls_secret
from tests.support.tenants import pod, within
from tests.support.waiting import wait_for

RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces/shop"
RAMP_SERVICE = core("Service", "egress-system/egress-proxy")
LABELS = {"app.kubernetes.io/name": "egress-proxy", "app.kubernetes.io/component": "ramp"}
VENDOR_CA = trustme.CA()
PAST = {"not_before": datetime(2020, 1, 1, tzinfo=UTC), "not_after": datetime(2021, 1, 1, tzinfo=UTC)}
NGINX = """server { listen 127.0.0.1:%d ssl; ssl_verify_client %s; ssl_client_certificate vendor.pem;
  return 200 hello; }"""


class State(NamedTuple):
    """`check` and the condition dial nothing, so they pass what only the remote can show."""

    works: bool
    check: bool
    reason: str | None
    result: str
    words: str  # in what `explain` prints
    remote: str = "plain"
    annotations: dict | None = None
    secret: dict | None = None
    external_name: str = RAMP
    port: int = 443


def token(name, **options):
    return {"annotations": {"credentials": name}, "secret": secret(f"shop/{name}", X_Key=MARKER, **options)}


def cert(name, ca=VENDOR_CA, key_of=None, **validity):
    manifest = tls_secret(f"shop/{name}", ca.issue_cert("shop.test", **validity), key_of)
    return {"annotations": {"client_cert": name}, "secret": manifest}


def kind(name, auth, hosts="*.test", **data):
    return {"annotations": {"credentials": name}, "secret": keys(f"shop/{name}", auth, data, hosts)}


OAUTH = {"token_url": "https://other.test/token", "client_id": "shop", "client_secret": MARKER}
THROUGH = {"mode": "passthrough"}
BAD, FAILS = (False, False, "BadAlias", "bad_alias"), (False, True, "Ready")
STATES = {
    "good": State(True, True, "Ready", "ok", "verified"),
    "typo": State(*BAD, "host-header", annotations={"host_heder": "preserve"}),
    "denied": State(False, False, "HostDenied", "denied", "allowHosts", annotations={"target": "other.test"}),
    "unexposed": State(False, False, "PortNotExposed", "no_port", "chart's ports", port=8443),
    "unsteered": State(False, True, "DnsNotSteered", "connect_failed", RAMP, external_name="remote.test"),
    "bystander": State(False, True, None, "connect_failed", RAMP, "covering", {}, None, "remote.test"),
    "covered": State(True, True, "Ready", "ok", "verifies as covered.shop.svc", "covering", THROUGH),
    "uncovered": State(*FAILS, "remote_untrusted", "reencrypt, or call the real name", "plain", THROUGH),
    "lapsed": State(*FAILS, "remote_untrusted", "expired on 2021", "lapsed", THROUGH),
    "private": State(True, True, "Ready", "unknown", "the client must trust it", "private", THROUGH),
    "private-other": State(*FAILS, "remote_untrusted", "does not cover", "private-other", THROUGH),
    "own-cert": State(*FAILS, "unknown", "client-cert", "1.3", THROUGH),
    "demand-12": State(*FAILS, "connect_failed", "egress-proxy/client-cert", "1.2"),
    "demand-13": State(*FAILS, "connect_failed", "demands a client certificate", "1.3"),
    "demand-nginx": State(*FAILS, "unknown", "egress-proxy/client-cert", "on"),
    "optional": State(True, True, "Ready", "unknown", "asks for a client certificate", "optional"),
    "presented": State(True, True, "Ready", "ok", "presented", "on", **cert("presented")),
    "rejected": State(*FAILS, "connect_failed", "rejected the", "1.3", **cert("rejected", trustme.CA())),
    "foreign": State(*FAILS, "unknown", "none of the CAs", "on", **cert("foreign", trustme.CA())),
    "expired": State(
        False, False, "ClientCertExpired", "connect_failed", "expired on", "on", **cert("expired", **PAST)
    ),
    "wrong-key": State(*BAD, "does not match", **cert("wrong-key", key_of=VENDOR_CA.issue_cert("a.test"))),
    "token": State(True, True, "Ready", "ok", "credentials: token", **token("token")),
    "query": State(True, True, "Ready", "ok", "auth: query", **kind("query", "query", key=MARKER)),
    "issuer": State(False, False, "HostDenied", "denied", "allowHosts", **kind("issuer", "oauth2", **OAUTH)),
    "ungranted": State(False, True, "BadAlias", "bad_alias", "not granted", **token("ungranted")),
    "absent": State(
        False, True, "BadAlias", "bad_alias", "does not exist", "plain", {"credentials": "absent"}
    ),
    "unlisted": State(*BAD, "does not list", **token("unlisted", hosts="other.test")),
}


def command(*arguments):
    arguments = [*map(str, arguments), "--cluster-domain=cluster.local"]
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert MARKER not in result.output
    return result


@pytest.fixture(scope="module")
def grants(cluster):
    """Taken back afterwards, since other files share the cluster."""
    metadata, names = {"name": "agreement"}, sorted(STATES.keys() - {"ungranted"})
    rule = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"], "resourceNames": names}
    subject = {"kind": "ServiceAccount", "namespace": "egress-system", "name": "egress-proxy"}
    cluster.expect("POST", f"{RBAC}/roles", {"metadata": metadata, "rules": [rule]})
    binding = {"metadata": metadata, "roleRef": {"kind": "Role", **metadata}, "subjects": [subject]}
    cluster.expect("POST", f"{RBAC}/rolebindings", binding)
    yield
    cluster.expect("DELETE", f"{RBAC}/rolebindings/agreement")


def remote_ports(lab):
    names = (*OWN_NAMES, *ALIAS_NAMES)
    remotes = {
        "plain": HttpRemote(),
        "covering": HttpRemote(names),
        "lapsed": HttpRemote(names, **PAST),
        "private": HttpRemote(names, ca=VENDOR_CA),
        "private-other": HttpRemote(ca=VENDOR_CA),
    }
    for version, number in ("1.2", 0x303), ("1.3", 0x304):
        context = (remotes.setdefault(version, HttpRemote(names))).context
        VENDOR_CA.configure_trust(context)
        context.verify_mode, context.maximum_version = 2, number
    ports = {name: lab.add(remote).port for name, remote in remotes.items()}
    VENDOR_CA.cert_pem.write_to_path(lab.folder / "vendor.pem")
    for verify in "on", "optional":
        ports[verify] = start_nginx(lab, port := free_port(), NGINX % (port, verify))
    return ports


def manifest_of(name, state, ports):
    annotations = {"mode": "reencrypt", "target": "remote.test", **(state.annotations or {})}
    annotations = {} if state.annotations == {} else annotations
    return service(f"shop/{name}", {state.port: ports[state.remote]}, state.external_name, **annotations)


def condition(cluster, name):
    conditions = cluster.get(core("Service", f"shop/{name}"))["status"].get("conditions") or [{}]
    return conditions[0]


def reaches(cluster, name, reason, words=""):
    def current():
        found = condition(cluster, name)
        return found.get("reason") == reason and words in found.get("message", "")

    wait_for(current, f"{reason} and {words!r} on {name}", 20)


@pytest.fixture(scope="module")
def world(lab, cluster, ramp_account, grants):
    ports = remote_ports(lab)
    rules = {"callers": {SOURCES: "shop"}, "allowHosts": list(OWN_NAMES), "otherHosts": "report"}
    policy = write_manifests(lab.folder / "policy.yaml", rules)
    lab.control(cluster, f"--policy={policy}", "--ca-secret=agreement", "--external-webhook")
    address = within(None)
    ramp = lab.serve(
        source=["--kubeconfig", ramp_account.kubeconfig, "--policy", policy],
        flags=[f"--admin={address}:0", "--connect-listen=127.0.0.1:0"],
        own_ca=False,
    )
    admin = int(ramp.wait_for_event("admin listening")["address"].rpartition(":")[2])
    container = {"name": "ramp", "image": "ramp", "ports": [{"name": "admin", "containerPort": admin}]}
    cluster.run(ramp_pod := pod("egress-system/ramp", labels=LABELS, containers=[container]), address)
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    cluster.expect("PATCH", "/api/v1/namespaces/egress-system/pods/ramp/status", ready)
    files = {
        name: list(filter(None, [state.secret, manifest_of(name, state, ports)]))
        for name, state in STATES.items()
    }
    created = [cluster.create(each) for manifests in files.values() for each in manifests]
    for name, state in STATES.items():
        reaches(cluster, name, state.reason)
    roots = lab.folder / "roots.pem"
    roots.write_bytes(
        published(cluster, "egress-system") + lab.public_ca.read_bytes() + VENDOR_CA.cert_pem.bytes()
    )

    def explain(name, *flags, kubeconfig=ramp_account.kubeconfig):
        common = (
            f"--resolver={lab.dns.address}",
            f"--upstream-ca={lab.public_ca}",
            "--allow-range=127.0.0.0/8",
        )
        source = f"--kubeconfig={kubeconfig}", f"--policy={policy}", f"--from={new_source()}"
        return command("explain", name, *source, *common, *flags)

    def aliases(kubeconfig=ramp_account.kubeconfig):
        rows = json.loads(command("aliases", f"--kubeconfig={kubeconfig}", "-ojson").stdout)
        return {row["alias"].removeprefix("shop/"): row for row in rows}

    stranger = cluster.account(
        "shop", "stranger", *(("", r, "get list") for r in ("services", "pods", "configmaps"))
    )
    spec = cluster.get(RAMP_SERVICE)["spec"]
    yield SimpleNamespace(
        ports=ports, policy=policy, ramp=ramp, ramp_pod=ramp_pod, files=files, roots=roots, explain=explain,
        aliases=aliases, stranger=stranger.kubeconfig, admin=f"{address}:{admin}", spec=spec,
    )  # fmt: skip
    cluster.patch(RAMP_SERVICE, {"spec": {"ports": spec["ports"]}})
    for each in created:
        cluster.delete(each)


@pytest.fixture(autouse=True)
def no_cluster_dns(lab, monkeypatch):
    """`explain` asks the machine's own DNS server how a name is steered."""
    real, (host, _, port) = walk.Resolver, lab.dns.address.rpartition(":")
    monkeypatch.setattr(walk, "Resolver", lambda nursery, _, *rest: real(nursery, (host, int(port)), *rest))


@pytest.fixture(scope="module")
def listed(world):
    return world.aliases()


@pytest.fixture(scope="module")
def listed_for_others(world, cluster):
    return {kubeconfig: world.aliases(kubeconfig) for kubeconfig in (world.stranger, cluster.kubeconfig)}


@pytest.mark.parametrize("name", STATES)
def test_all_agree(world, listed, cluster, tmp_path, name):
    state, host = STATES[name], f"{name}.shop.svc"
    file = write_manifests(tmp_path / "alias.yaml", *world.files[name])
    assert (command("check", file, world.policy, "--ramp-ports=80,443").exit_code == 0) == state.check

    row, found = listed[name], condition(cluster, name)
    assert (found.get("reason"), row["ready"]) == (state.reason, state.reason == "Ready")
    assert "not checked" not in found.get("message", "")
    assert (row["callers"], row["ports"][0]["port"]) == (["shop"], state.port)

    explained = world.explain(host, f"--port={state.port}")
    assert f"result: {state.result}\n" in explained.stdout, explained.stdout
    assert state.words in explained.stdout
    assert explained.exit_code == (state.result not in ("ok", "unknown"))

    # What DNS and the ramp's Service would lead to the ramp; no request for the others gets there.
    arrives = state.external_name == RAMP and state.port in (each["port"] for each in world.spec["ports"])
    body = arrives and curl(world.ramp, f"https://{host}", cafile=world.roots).stdout
    assert (body == "hello") == state.works


def test_a_passthrough_condition_gives_the_name_to_call(world, cluster):
    assert "a TLS client must call it as remote.test" in condition(cluster, "uncovered")["message"]


@pytest.mark.parametrize("name", ["token", "ungranted", "absent", "unlisted", "presented", "expired"])
def test_other_rights_than_the_ramps_change_no_answer(world, listed_for_others, name):
    state = STATES[name]
    for kubeconfig, rows in listed_for_others.items():
        row, explained = rows[name], world.explain(f"{name}.shop.svc", kubeconfig=kubeconfig)
        assert (row["ready"], explained.exit_code) == (state.works, not state.works), explained.stdout
        assert ("not granted" in explained.stdout + row["message"]) == (name == "ungranted")


def test_the_kind_of_key_is_shown_to_those_who_cannot_read_it(world, cluster, listed_for_others):
    assert "; auth: query" in condition(cluster, "query")["message"]
    assert [rows["query"]["auth"] for rows in listed_for_others.values()] == ["query", "query"]


def test_the_admin_port_tells_a_stranger_nothing(world):
    for body in b"", b"shop/token", b"\xff" * 64, b"0" * 64:
        with build_opener(ProxyHandler({})).open(f"http://{world.admin}/secrets", body) as reply:
            assert reply.read() == b"{}"


def test_stale_host_aliases_are_seen(world, cluster):
    entry = {"ip": "192.0.2.1", "hostnames": ["covered.shop.svc"]}
    cluster.run(pod("shop/stale", {"links": "covered"}, hostAliases=[entry]), within(None))
    explained = world.explain("covered.shop.svc", "--from=shop/stale")
    assert (explained.exit_code, "To mend: recreate the Pod" in explained.stdout) == (1, True)


def test_connect_needs_neither_dns_nor_an_exposed_port(world, cluster, tmp_path):
    port, host = world.ports["plain"], "files.remote.test"
    cluster.create(alias := service("shop/suggested", {port: port}, host, mode="passthrough"))
    env = {"HTTPS_PROXY": f"http://{RAMP}:3128", "NO_PROXY": ".svc,direct.remote.test"}
    container = {"name": "app", "image": "app", "env": [{"name": k, "value": v} for k, v in env.items()]}
    cluster.run(pod("shop/proxied", containers=[container]), within(None))
    question, file = ("--from=shop/proxied", f"--port={port}"), write_manifests(tmp_path / "a.yaml", alias)
    reaches(cluster, "suggested", "PortNotExposed")
    assert "connect.enabled" in world.explain(host, *question).stdout
    assert command("check", file, "--ramp-ports=443").exit_code == 1

    cluster.patch(
        RAMP_SERVICE, {"spec": {"ports": [*world.spec["ports"], {"name": "connect", "port": 3128}]}}
    )
    reaches(cluster, "suggested", "Ready", f"reached as {host}, only by CONNECT")
    assert command("check", file, "--ramp-ports=443,connect").exit_code == 0
    assert world.aliases()["suggested"]["ready"]
    proxy = world.ramp.wait_for_event("connect listening")["address"]
    for name, words in (host, "shop/suggested"), ("new.remote.test", "no alias"):
        for flags in question, ("--connect", question[1]):
            explained = world.explain(name, *flags).stdout
            assert words in explained and explained.endswith("result: ok\n"), explained
        flags = "--proxy", proxy, "--interface", new_source(), "--cacert", world.roots
        arguments = [need("curl"), "--disable", "-s", *flags, f"https://{name}:{port}"]
        assert subprocess.check_output(arguments, env=environment(), timeout=10) == b"hello"
    assert "FAIL dns" in world.explain("direct.remote.test", *question).stdout


def test_a_passthrough_alias_says_how_its_real_name_is_reached(world, lab, cluster):
    cluster.create(service("shop/linked", {443: 443}, "linked.remote.test", claim_ports="true"))
    reaches(cluster, "linked", "Ready", "reached as linked.remote.test, only from Pods that link it")
    lab.dns.records["steered.remote.test"] = [world.spec["clusterIP"]]
    cluster.create(service("shop/real", {80: 80}, "steered.remote.test", claim_ports="true"))
    reaches(cluster, "real", "Ready", "reached as steered.remote.test, only by DNS")


def test_with_no_ramp_to_ask_nothing_vouches_for_a_secret(world, cluster):
    cluster.delete(world.ramp_pod)
    for name, credentials in ("later", "token"), ("later-ungranted", "ungranted"):
        state = STATES["token"]._replace(annotations={"credentials": credentials})
        cluster.create(manifest_of(name, state, world.ports))
    reaches(cluster, "later", "Ready", "its Secret was not checked")
    reaches(cluster, "later-ungranted", "BadAlias", "not granted")
    assert condition(cluster, "absent")["reason"] == "BadAlias"
    assert (world.aliases()["later"]["ready"], world.aliases(world.stranger)["later"]["ready"]) == (
        True,
        None,
    )
    assert "result: unknown" in world.explain("later.shop.svc", kubeconfig=world.stranger).stdout
