"""Who may use an alias. The policy's `callers` makes loopback ranges act as namespaces."""

import pytest

from tests.support.clients import connect, connect_tls
from tests.support.hellos import client_hello
from tests.support.messages import get, request
from tests.support.proxy import write_manifests
from tests.support.remotes import HttpRemote
from tests.support.services import reencrypt, service
from tests.support.tenants import CALLERS, cut_off, opened, visit, within

BASE = CALLERS | {"allowRanges": ["127.0.0.0/8"]}


@pytest.fixture(scope="module")
def aliases(lab):
    shop, bank = ({80: lab.add(HttpRemote(None, body=body)).port} for body in (b"shop's", b"bank's"))
    imported = "closed", "open", "absent", "broken"
    return [
        service("shop/db", shop | {7000: shop[80]}, claim_ports="true"),
        service("bank/db", bank | {7000: bank[80]}, "bank.remote.test", claim_ports="true"),
        service("bank/closed", bank, "closed.remote.test", also_hosts="*.closed.remote.test"),
        service("bank/open", bank, "open.remote.test", allow_namespaces="shop"),
        service("bank/public", bank, "public.remote.test", allow_namespaces="*"),
        service("bank/broken", bank, mode="reencrpyt"),
        service("bank/odd-port", {9: 9}),
        reencrypt("bank/secure", {443: lab.add(HttpRemote()).port}),
        reencrypt("bank/lent", {443: lab.add(HttpRemote()).port}, allow_namespaces="shop"),
        service("shop/borrowed", None, "lent.bank.svc.cluster.local"),
        service("shop/offered", None, "public.bank.svc.cluster.local", allow_namespaces="*"),
        *(service(f"shop/my-{name}", None, f"{name}.bank.svc.cluster.local") for name in imported),
    ]


@pytest.fixture(scope="module")
def proxy(lab, aliases):
    policy = write_manifests(lab.folder / "policy.yaml", BASE)
    proxy = lab.serve(*aliases, flags=["--policy", policy], allow=None, ports=(443, 80, 7000))
    proxy.wait_for_event("policy loaded")
    return proxy


@pytest.fixture(scope="module")
def enforce(lab, proxy):
    current = {}

    def enforce(**rules):
        nonlocal current
        if rules != current:
            count, current = len(proxy.events("policy loaded")), rules
            write_manifests(lab.folder / "policy.yaml", BASE | rules)
            proxy.wait_for_event("policy loaded", count + 1)

    return enforce


def results(proxy, namespace, *hosts):
    return [visit(proxy, within(namespace), host)["result"] for host in hosts]


@pytest.mark.parametrize("namespace", ["shop", "bank"])
def test_bare_names_and_claimed_ports_are_the_callers_own(proxy, enforce, namespace):
    enforce()
    line = visit(proxy, within(namespace), "db")
    assert (line["body"], line["alias"]) == (f"{namespace}'s".encode(), f"{namespace}/db")
    assert (line["caller_namespace"], line["caller_pod"]) == (namespace, None)
    with connect(proxy, 7000, within(namespace)) as client:
        client.send(b"\0nameless")
    assert proxy.logged(client)["alias"] == line["alias"]
    assert results(proxy, "ops", "db") == ["unknown_alias"]


def test_a_real_name_passes_for_those_who_have_or_import_its_alias(proxy, enforce):
    enforce()
    assert [
        results(proxy, each, "open.remote.test", "x.closed.remote.test")
        for each in CALLERS["callers"].values()
    ] == [
        ["ok", "denied"],
        ["ok", "ok"],
        ["denied", "denied"],
    ]


def test_an_import_gets_its_own_leaf_and_is_not_exported_again(proxy, enforce):
    enforce()
    with connect_tls(proxy, "borrowed.shop.svc", source=within("shop")) as client:
        assert get(client, "borrowed.shop.svc").status == 200
    assert results(proxy, "shop", "offered") == ["ok"]
    assert results(proxy, "ops", "public.bank", "offered.shop") == ["ok", "denied"]


@pytest.mark.parametrize(("port", "opening"), [(80, request), (443, client_hello)], ids=["http", "tls"])
def test_a_refused_caller_gets_the_same_bytes_whether_or_not_the_alias_exists(proxy, enforce, port, opening):
    enforce()
    asked = {
        ("shop", "absent.bank.svc"): "unknown_alias",
        ("shop", "closed.bank.svc"): "denied",
        ("shop", "broken.bank.svc"): "denied",
        ("shop", "odd-port.bank.svc"): "denied",
        ("shop", "secure.bank"): "denied",
        ("shop", "x.closed.remote.test"): "denied",
        ("shop", "my-closed.shop.svc"): "denied",
        ("shop", "my-broken.shop.svc"): "denied",
        ("shop", "my-absent.shop.svc"): "bad_alias",
        ("ops", "my-absent.shop.svc"): "denied",
        (None, "public.bank.svc"): "unknown_caller",
        (None, "absent.bank.svc"): "unknown_caller",
    }
    answers, logged = {}, {}
    for namespace, name in asked:
        with connect(proxy, port, within(namespace)) as client:
            client.send(opening(name))
            answers[namespace, name] = client.read_to_end()
        logged[namespace, name] = proxy.logged(client)["result"]
    absent = answers["shop", "absent.bank.svc"]
    assert absent.startswith(b"HTTP/1.1 404" if port == 80 else b"\x15\x03\x03\x00\x02\x02\x70")
    assert answers == dict.fromkeys(asked, absent)
    assert logged == asked


@pytest.mark.parametrize(
    ("rules", "permits"),
    [
        ({}, True),
        ({"crossNamespace": "approved", "namespaces": {"bank": {"exportsTo": ["shop"]}}}, True),
        ({"crossNamespace": "approved", "namespaces": {"bank": {"exportsTo": ["ops"]}}}, False),
        ({"crossNamespace": "never", "namespaces": {"bank": {"exportsTo": ["shop"]}}}, False),
    ],
    ids=["granted", "approved", "approved for another", "never"],
)
def test_owner_and_policy_must_both_agree_to_direct_use_or_an_import(proxy, enforce, rules, permits):
    enforce(**rules)
    assert results(proxy, "shop", "open.bank", "my-open") == ["ok" if permits else "denied"] * 2
    assert results(proxy, "shop", "closed.bank", "my-closed") == ["denied"] * 2
    assert results(proxy, "ops", "open.bank") == ["denied"]
    assert results(proxy, "bank", "open", "closed") == ["ok"] * 2


def test_the_longest_range_names_the_caller(proxy, enforce):
    enforce(callers={"127.0.0.0/8": "ops", "127.2.0.0/16": "bank", "127.0.0.0/9": "shop"})
    assert [visit(proxy, within(each), "db")["caller_namespace"] for each in ("bank", None)] == [
        "bank",
        "shop",
    ]


def test_a_namespace_narrows_the_hosts_of_its_aliases_whoever_calls(proxy, enforce):
    bank = {"allowHosts": ["public.remote.test", "remote.test"]}
    enforce(allowHosts=["*.remote.test"], namespaces={"bank": bank, "shop": {"allowHosts": ["remote.test"]}})
    assert results(proxy, "shop", "public.bank", "offered") == ["ok"] * 2
    assert results(proxy, "shop", "open.bank", "my-open", "db") == ["denied"] * 3


def test_a_namespaces_ranges_open_only_its_own_aliases(proxy, enforce):
    enforce(allowRanges=[], namespaces={"bank": {"allowRanges": ["127.0.0.1/32"]}})
    assert results(proxy, "shop", "open.bank", "my-open", "db") == ["ok", "ok", "address_denied"]


def test_report_mode_lets_through_only_what_would_be_denied(proxy, enforce):
    enforce(enforcement="report", allowHosts=["*.remote.test"])
    for host, setting in ("closed.bank", "allow-namespaces"), ("db", "allowHosts"):
        line = visit(proxy, within("shop"), host)
        assert (line["result"], "would deny" in line["detail"], setting in line["detail"]) == (
            "ok",
            True,
            True,
        )
    assert not visit(proxy, within("shop"), "open.bank")["detail"]
    assert results(proxy, None, "public.bank") == ["unknown_caller"]
    enforce(enforcement="report", allowRanges=[])
    assert results(proxy, "shop", "db") == ["address_denied"]


def test_a_namespace_at_its_limit_does_not_hurt_another(proxy, enforce):
    enforce(namespaces={"shop": {"maxConnections": 2}})
    with opened(proxy, within("shop"), "db"):
        with opened(proxy, within("shop"), "open.bank") as second:
            assert results(proxy, "shop", "db", "db", "public.bank") == ["over_limit"] * 3
            assert results(proxy, "bank", "db") + results(proxy, "ops", "public.bank") == ["ok"] * 2
        proxy.logged(second)
        assert results(proxy, "shop", "db", "db") == ["ok"] * 2


@pytest.mark.parametrize(
    ("rules", "result"),
    [
        ({"crossNamespace": "never"}, "denied"),
        ({"namespaces": {"bank": {"allowHosts": ["bank.remote.test"]}}}, "denied"),
        ({"denyRanges": ["127.0.0.1/32"]}, "address_denied"),
        ({"callers": {"127.2.0.0/16": "bank"}}, "unknown_caller"),
    ],
    ids=["crossNamespace", "allowHosts", "denyRanges", "callers"],
)
def test_a_policy_that_withdraws_access_ends_open_connections(proxy, enforce, rules, result):
    enforce()
    doomed = [opened(proxy, within("shop"), host) for host in ("open.bank", "my-open", "open.remote.test")]
    with opened(proxy, within("bank"), "db") as bystander:
        enforce(**rules)
        assert [cut_off(proxy, client)["result"] for client in doomed] == [result] * 3
        if result != "address_denied":
            assert get(bystander, "db").status == 200


def test_an_owner_who_withdraws_ends_open_connections(proxy, enforce, aliases):
    enforce()
    doomed = [
        opened(proxy, within("shop"), host) for host in ("open.bank", "my-open", "public.bank", "offered")
    ]
    with opened(proxy, within("bank"), "open") as owner:
        others = [each for each in aliases if each["metadata"]["name"] not in ("open", "public")]
        [port] = next(each for each in aliases if each["metadata"]["name"] == "open")["spec"]["ports"][:1]
        ports = {port["port"]: port["targetPort"]}
        write_manifests(
            proxy.folder / "aliases.yaml", *others, service("bank/open", ports, "moved.remote.test")
        )
        assert [cut_off(proxy, client)["result"] for client in doomed] == ["denied"] * 4
        assert get(owner, "open").body == b"bank's"
