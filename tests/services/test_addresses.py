"""What a firewall sees: the address that the ramp dials from, and IPv6 on both sides."""

import socket

import pytest

from tests.support.clients import bad_gateway, connect_tls, roots, tls_context
from tests.support.messages import get
from tests.support.proxy import run, write_manifests
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, HttpRemote
from tests.support.services import reencrypt, service
from tests.support.streams import Stream
from tests.support.waiting import PATIENCE

SOURCE = "127.0.0.77"  # the kernel would choose 127.0.0.1


class Firewalled(HttpRemote):
    """Keeps the address that each connection came from."""

    def __init__(self, host):
        self.peers = []
        super().__init__((*OWN_NAMES, *ALIAS_NAMES, host), address=(host, 0))

    def _serve(self, stream):
        self.peers.append(stream.socket.getpeername()[0])
        super()._serve(stream)


@pytest.fixture(scope="module")
def lab(lab):
    lab.dns.records |= {"six.remote.test": ["::1"], "both.remote.test": ["::1", "127.0.0.1"]}
    return lab


@pytest.fixture(scope="module")
def four(lab):
    return lab.add(Firewalled("127.0.0.1"))


@pytest.fixture(scope="module")
def six(lab):
    return lab.add(Firewalled("::1"))


@pytest.fixture(scope="module")
def aliases(four, six):
    return [
        service("shop/passed", {443: four.port}),
        reencrypt("shop/opened", {443: four.port}),
        reencrypt("shop/both", {443: four.port}, "both.remote.test"),
        service("shop/passed6", {443: six.port}, "six.remote.test"),
        reencrypt("shop/opened6", {443: six.port, 80: six.port}, "six.remote.test"),
        reencrypt("shop/literal6", {443: six.port}, target="::1"),
    ]


@pytest.fixture(scope="module")
def ipv4_source(lab, aliases):
    return lab.serve(*aliases, flags=[f"--source-address={SOURCE}", "--allow-range=::1/128"])


@pytest.fixture(scope="module")
def dual(lab, aliases):
    """Listens on IPv6 only, knows its caller by an IPv6 range, and has a source of each family."""
    policy = {"callers": {"::1/128": "shop"}, "allowRanges": ["::1/128"]}
    flags = [
        *("--listen=[::1]:0=443", "--listen=[::1]:0=80"),
        *(f"--source-address={SOURCE}", "--source-address=::1"),
        f"--policy={write_manifests(lab.folder / 'policy.yaml', policy)}",
    ]
    return lab.serve(*aliases, ports=(), flags=flags)


def connect6(proxy, port):
    return Stream(socket.create_connection(("::1", proxy.address(port)[1]), PATIENCE))


@pytest.mark.parametrize("alias", ["passed", "opened", "both"])
def test_the_remote_sees_the_source_address(ipv4_source, four, alias):
    four.peers.clear()
    with connect_tls(ipv4_source, name := f"{alias}.shop.svc") as client:
        assert get(client, name).status == 200
    assert four.peers == [SOURCE]


def test_a_family_without_a_source_address_is_not_dialled(ipv4_source, six):
    six.peers.clear()
    line = bad_gateway(ipv4_source, "opened6.shop.svc")
    assert line["result"] == "connect_failed"
    assert "--source-address" in line["detail"]
    assert six.peers == []


@pytest.mark.parametrize(
    "addresses",
    [["ramp.test"], ["203.0.113.9"], ["127.0.0.2", "203.0.113.9"]],
    ids=["no address", "not this host's", "one of two"],
)
def test_an_unusable_source_address_stops_the_start(tmp_path, addresses):
    flags = [f"--aliases={tmp_path}", "--listen=127.0.0.1:0=443", "--admin=127.0.0.1:0"]
    result = run("serve", *flags, *(f"--source-address={each}" for each in addresses))
    assert result.returncode != 0
    assert "--source-address" in result.stderr
    assert "Traceback" not in result.stderr


def test_explain_dials_from_the_source_address(lab, ipv4_source, four):
    four.peers.clear()
    result = run(
        *("explain", "opened.shop.svc", "--from=shop/web", f"--aliases={ipv4_source.folder}/aliases.yaml"),
        *(f"--resolver={lab.dns.address}", f"--upstream-ca={lab.public_ca}", "--allow-range=127.0.0.0/8"),
        *("--cluster-domain=cluster.local", f"--source-address={SOURCE}"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert four.peers == [SOURCE]


@pytest.mark.parametrize(
    ("alias", "host"),
    [("passed6", "passed6.shop.svc"), ("opened6", "six.remote.test:{}"), ("literal6", "[::1]:{}")],
)
def test_ipv6_on_both_sides(dual, six, alias, host):
    six.peers.clear()
    name = f"{alias}.shop.svc"
    with connect6(dual, 443).start_tls(tls_context(roots(dual)), server_hostname=name) as client:
        assert get(client, name).status == 200
    assert six.peers == ["::1"]
    assert six.requests[-1]["host"] == host.format(six.port)
    line = dual.wait_for_line(1, sni=name)
    assert (line["result"], line["caller_address"], line["caller_namespace"]) == ("ok", "::1", "shop")


def test_plain_http_over_ipv6_is_lifted_to_tls(dual, six):
    with connect6(dual, 80) as client:
        assert get(client, "opened6").status == 200
    assert six.requests[-1].sni == "six.remote.test"


def test_an_ipv6_client_reaches_an_ipv4_remote_from_that_familys_source(dual, four):
    four.peers.clear()
    with connect6(dual, 443).start_tls(tls_context(roots(dual)), server_hostname="opened.shop.svc") as client:
        assert get(client, "opened.shop.svc").status == 200
    assert four.peers == [SOURCE]
