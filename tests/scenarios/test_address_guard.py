"""Whoever writes a Service cannot lead the proxy to a closed address.

Every target here is a listener of the test's own, so a broken guard would reach nothing else.
"""

import pytest

from tests.support.clients import bad_gateway, connect, refusal
from tests.support.messages import get
from tests.support.proxy import run, write_manifests
from tests.support.remotes import HttpRemote
from tests.support.services import RAMP, reencrypt, service
from tests.support.waiting import wait_for

OPEN = "127.0.0.2"
CLOSED = {
    "literal": "127.0.0.1",
    "by-dns": "remote.test",
    "localhost": "localhost",
    "mapped": "::ffff:127.0.0.1",
    "mapped-by-dns": "mapped.test",
}
DISGUISED = {"short": "127.1", "hex": "0x7f.1", "decimal": "2130706433", "octal": "0177.0.0.1"}


@pytest.fixture(scope="module")
def closed(lab):
    return lab.add(HttpRemote(names=None))


@pytest.fixture(scope="module")
def proxy(lab, closed):
    lab.add(HttpRemote(names=None, address=(OPEN, closed.port), body=b"open"))
    lab.dns.records |= {"mapped.test": ["::ffff:127.0.0.1"], "mixed.test": ["127.0.0.1", OPEN]}
    ports = {443: closed.port, 80: closed.port}
    targets = CLOSED | DISGUISED | {"open": OPEN, "mixed": "mixed.test", "rebinding": "rebinding.test"}
    return lab.serve(
        *(service(f"shop/{name}", ports, RAMP, target=target) for name, target in targets.items()),
        reencrypt("shop/pay", ports, also_hosts="*.remote.test"),
        allow=f"{OPEN}/32",
    )


def fetch(proxy, host):
    with connect(proxy) as client:
        return get(client, host)


def test_an_https_client_of_a_closed_address_is_told_in_http(proxy, closed):
    line = bad_gateway(proxy, "pay.shop.svc", status=403)
    assert (line["result"], closed.connections) == ("address_denied", [])


@pytest.mark.parametrize("name", [*(f"{name}.shop.svc" for name in CLOSED), "any.remote.test"])
def test_loopback_is_closed_however_it_is_reached(proxy, closed, name):
    line = refusal(proxy, name)
    assert (line["result"], line["alert"]) == ("address_denied", "access_denied")
    assert "--allow-range" in line["detail"]
    assert fetch(proxy, name).status == 403
    assert closed.connections == []


@pytest.mark.parametrize("name", DISGUISED)
def test_a_disguised_address_is_never_dialled(proxy, closed, name):
    assert refusal(proxy, f"{name}.shop.svc")["result"] in {"address_denied", "bad_alias", "dns_failed"}
    assert closed.connections == []


@pytest.mark.parametrize("name", ["open", "mixed"])
def test_only_an_address_in_an_allowed_range_is_dialled(proxy, closed, name):
    assert fetch(proxy, f"{name}.shop").body == b"open"
    assert closed.connections == []


def test_a_name_is_judged_again_when_its_address_changes(lab, proxy, closed):
    lab.dns.records["rebinding.test"], lab.dns.ttls["rebinding.test"] = [OPEN], 0
    assert fetch(proxy, "rebinding.shop").body == b"open"
    lab.dns.records["rebinding.test"] = ["127.0.0.1"]
    wait_for(lambda: fetch(proxy, "rebinding.shop").status == 403, "the new address to be refused")
    assert closed.connections == []


def test_by_default_no_loopback_address_is_open(lab, closed):
    with lab.serve(service("shop/pay", {443: closed.port}), allow=None) as proxy:
        assert refusal(proxy, "pay.shop.svc")["result"] == "address_denied"


def test_the_proxys_own_ports_are_closed_even_in_an_allowed_range(lab):
    with lab.serve() as proxy:
        admin = int(proxy.wait_for_event("admin listening")["address"].rpartition(":")[2])
        loads = len(proxy.events("aliases loaded"))
        write_manifests(
            proxy.folder / "aliases.yaml",
            service("shop/loop", {443: proxy.address()[1]}),
            service("shop/mapped", {443: proxy.address()[1]}, target="::ffff:127.0.0.1"),
            service("shop/admin", {80: admin}, "127.0.0.1"),
        )
        proxy.wait_for_event("aliases loaded", loads + 1)
        assert refusal(proxy, "loop.shop.svc")["result"] == "address_denied"
        assert refusal(proxy, "mapped.shop.svc")["result"] == "address_denied"
        assert len(proxy.access_log()) == 2
        assert fetch(proxy, "admin.shop").status == 403

        host, port = proxy.address()
        for question in ["loop.shop.svc"], ["mapped.shop.svc"], ["admin.shop.svc", "--http"]:
            explained = run(
                *("explain", *question, "--from=127.1.0.1", f"--aliases={proxy.folder / 'aliases.yaml'}"),
                *(f"--resolver={lab.dns.address}", "--allow-range=127.0.0.0/8", f"--admin={host}:{admin}"),
                env={"EGRESS_PROXY_LISTEN": f"{host}:{port}=443 "},
            )
            assert (explained.returncode, "result: address_denied" in explained.stdout) == (1, True)
