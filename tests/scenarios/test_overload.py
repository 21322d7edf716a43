"""Who gives way when the ramp is short of connections or memory."""

import resource
import socket
from contextlib import ExitStack, suppress

import hpack
import pytest
import trustme

from egress_proxy.connection.http.codec.http2_framing import END_HEADERS, HEADERS, PREFACE, SETTINGS, frame
from tests.support.clients import connect, connect_tls, roots, tls_context
from tests.support.messages import get, head, request
from tests.support.proxy import write_manifests
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, HttpRemote, Remote
from tests.support.services import reencrypt, service, tls_secret
from tests.support.tenants import CALLERS, cut_off, opened, within
from tests.support.waiting import wait_for

MIB = 1 << 20


class Endless(Remote):
    def handle(self, stream):
        stream.read_head()
        stream.socket.settimeout(None)
        stream.send(head("HTTP/1.1 200 OK", f"Content-Length: {1 << 40}"))
        while True:
            stream.send(bytes(65536))


class Site(HttpRemote):
    def handle(self, stream):
        stream.socket.settimeout(None)  # a test may leave its connections idle for long
        super().handle(stream)


class Mute(Remote):
    def handle(self, stream):
        stream.socket.settimeout(None)
        stream.send(frame(SETTINGS, 0, 0))  # any number of streams
        while stream.receive():
            pass


@pytest.fixture(scope="module")
def serve(lab):
    site, endless = lab.add(Site()), lab.add(Endless(OWN_NAMES + ALIAS_NAMES))
    aliases = [
        *(reencrypt(f"{name}/site", {80: site.port}) for name in ("shop", "bank", "ops")),
        reencrypt("shop/mute", {443: lab.add(Mute(alpn=["h2"])).port}),
        service("shop/passthrough", {443: endless.port}),
        reencrypt("shop/opaque", {443: endless.port}, app_protocol="opaque"),
        reencrypt("shop/http", {443: endless.port}),
    ]

    def start(*flags, **policy):
        file = write_manifests(lab.folder / "policy.yaml", CALLERS | policy)
        return lab.serve(*aliases, flags=[f"--policy={file}", *flags])

    return start


def hold(stack, proxy, namespace, count):
    return [stack.enter_context(opened(proxy, within(namespace), f"site.{namespace}")) for _ in range(count)]


def status(proxy, namespace):
    with connect(proxy, source=within(namespace)) as client:
        return get(client, f"site.{namespace}").status


def stall(stack, proxy, alias):
    client = stack.enter_context(connect_tls(proxy, f"{alias}.shop.svc", source=within("shop")))
    client.send(request(f"{alias}.shop.svc"))
    client.read_head()
    return client


def test_a_full_ramp_admits_a_namespace_up_to_its_share(serve):
    with serve("--max-connections=6") as proxy, ExitStack() as stack:
        shop = hold(stack, proxy, "shop", 6)
        assert status(proxy, "shop") == 503
        for client in shop[:2] + shop[3:]:
            get(client, "site.shop")

        bank = hold(stack, proxy, "bank", 1)
        line = cut_off(proxy, shop[2])  # the idlest
        assert (line["result"], line["caller_namespace"]) == ("over_limit", "shop")
        assert "bank" not in line["detail"]

        bank += hold(stack, proxy, "bank", 2)
        assert [status(proxy, "bank"), status(proxy, "shop")] == [503, 503]
        assert [get(client, "site.bank").status for client in bank] == [200] * 3
        assert proxy.metric("overload_total", limit="connections", action="shed") == 3
        assert proxy.metric("open_connections") == 6
        assert proxy.wait_for_event("overloaded")["holds_most"] == "shop"


def test_small_namespaces_do_not_shrink_anothers_share(serve):
    with serve("--max-connections=13") as proxy, ExitStack() as stack:
        hold(stack, proxy, "ops", 1)
        hold(stack, proxy, "shop", 12)
        hold(stack, proxy, "bank", 6)
        assert status(proxy, "bank") == 503


def test_a_request_under_way_is_shed_last(serve):
    with serve("--max-connections=3") as proxy, ExitStack() as stack:
        waiting = stack.enter_context(connect_tls(proxy, "http.shop.svc", source=within("shop")))
        waiting.send(b"GET / HTTP/1.1\r\n")
        wait_for(lambda: proxy.metric("open_connections") == 1)
        silent = stack.enter_context(connect(proxy, source=within("shop")))
        hold(stack, proxy, "shop", 1)
        hold(stack, proxy, "bank", 1)
        assert cut_off(proxy, silent)["result"] == "over_limit"


def test_unanswered_streams_count_against_their_own_namespace(serve):
    block = hpack.Encoder().encode({":method": "GET", ":scheme": "https", ":path": "/"})
    streams = b"".join(frame(HEADERS, END_HEADERS, 2 * n + 1, block) for n in range(16000))
    with serve("--memory-limit=80Mi") as proxy, ExitStack() as stack:
        bank = hold(stack, proxy, "bank", 30)
        for _ in range(12):
            with suppress(OSError):
                client = connect_tls(proxy, "mute.shop.svc", source=within("shop"), alpn=["h2"])
                stack.enter_context(client).send(PREFACE + frame(SETTINGS, 0, 0) + streams)
        assert proxy.wait_for_event("overloaded")["holds_most"] == "shop"
        assert {get(client, "site.bank").status for client in bank} == {200}


def test_nobody_is_shed_for_a_client_that_would_be_refused(serve):
    with (
        serve("--max-connections=6", namespaces={"bank": {"maxConnections": 1}}) as proxy,
        ExitStack() as stack,
    ):
        hold(stack, proxy, "shop", 5)
        hold(stack, proxy, "bank", 1)
        assert status(proxy, "bank") == 503
        with connect(proxy, source=within(None)) as stranger:
            assert get(stranger, "site.shop").status == 503
        assert proxy.metric("overload_total", action="shed") == 0


def test_each_worker_makes_room(serve):
    with serve("--max-connections=60", "--workers=2") as proxy, ExitStack() as stack:
        hold(stack, proxy, "shop", 60)
        hold(stack, proxy, "bank", 5)
        assert proxy.metric("overload_total", action="shed") == 5


def test_a_crowd_over_the_limit_holds_few_descriptors(serve):
    with serve("--max-connections=2") as proxy, ExitStack() as stack:
        hold(stack, proxy, "shop", 2)
        before = proxy.open_files()
        for _ in range(100):
            with suppress(ConnectionResetError):
                stack.enter_context(
                    socket.create_connection(proxy.address(80), source_address=(within("shop"), 0))
                )
        wait_for(lambda: proxy.metric("overload_total", action="refused") == 100)
        assert proxy.open_files() <= before + 34
        proxy.wait_for_line(100, result="over_limit", caller_namespace="shop")


@pytest.mark.parametrize("alias", ["passthrough", "opaque", "http"])
def test_a_stalled_download_holds_at_most_a_mebibyte(serve, alias):
    with serve() as proxy, ExitStack() as stack:
        stall(stack, proxy, alias)
        before = proxy.metric("memory_bytes")
        for _ in range(20):
            stall(stack, proxy, alias).read(4 * MIB)  # so that every buffer has had the chance to grow
        seen = [-1]
        wait_for(lambda: seen.append(proxy.metric("bytes_total")) or seen[-1] == seen[-2], "the stall")
        assert 0.25 * MIB < (proxy.metric("memory_bytes") - before) / 20 <= MIB


def test_near_the_memory_limit_the_namespace_that_holds_most_gives_way(serve):
    with serve("--memory-limit=100Mi") as proxy, ExitStack() as stack:
        bank = hold(stack, proxy, "bank", 30)  # more connections at first, and far less memory
        with ExitStack() as downloads:
            waiting = [
                downloads.enter_context(connect_tls(proxy, "http.shop.svc", source=within("shop")))
                for _ in range(120)
            ]
            for client in waiting:
                client.send(request("http.shop.svc"))
            line = proxy.wait_for_line(1, result="over_limit")
            assert "memory" in line["detail"]
            wait_for(lambda: proxy.metric("memory_bytes") < 90 * MIB)
            assert proxy.metric("overload_total", limit="memory", action="shed") > 0
            assert status(proxy, "ops") == 200
            assert {get(client, "site.bank").status for client in bank} == {200}
            assert proxy.wait_for_event("overloaded")["holds_most"] == "shop"
        assert {line["caller_namespace"] for line in proxy.access_log(result="over_limit")} == {"shop"}
        wait_for(lambda: status(proxy, "shop") == 200, "recovery")


def test_idle_connections_are_refused_before_any_is_shed(serve):
    with serve("--memory-limit=80Mi") as proxy, ExitStack() as stack:
        with pytest.raises(AssertionError, match="503"):
            hold(stack, proxy, "shop", 900)
        assert status(proxy, "bank") == 200
        assert proxy.metric("overload_total", limit="memory", action="refused") == 1
        assert proxy.metric("overload_total", action="shed") == 0


def test_a_limit_that_the_file_limit_cannot_carry_is_said_at_start(serve):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with serve(f"--max-connections={hard}") as proxy:
        said = proxy.wait_for_event("--max-connections is more than the file limit can carry")
        assert said["wanted"] == hard
        assert said["using"] == proxy.metric("max_connections") < hard / 2


@pytest.mark.parametrize(("count", "client_certs"), [(500, False), (50, True)])
def test_what_one_tenant_left_in_the_caches_keeps_nobody_out(lab, count, client_certs):
    ports, vendor = {443: lab.add(HttpRemote()).port}, trustme.CA()
    names = [f"a{number}" for number in range(count)]
    if client_certs:
        many = [reencrypt(f"shop/{name}", ports, client_cert=name) for name in names]
        many += [tls_secret(f"shop/{name}", vendor.issue_cert(f"{name}.test")) for name in names]
    else:
        many = [reencrypt(f"shop/{name}", ports) for name in names]
    policy, site = write_manifests(lab.folder / "callers.yaml", CALLERS), reencrypt("bank/site", ports)
    with lab.serve(site, *many) as idle:
        limit = int(idle.metric("memory_bytes")) + (14 << 20)  # less than 500 leaves take
    with lab.serve(site, *many, flags=[f"--policy={policy}", f"--memory-limit={limit >> 20}Mi"]) as proxy:
        context = tls_context(roots(proxy))

        def leaf(name, namespace):
            host = f"{name}.{namespace}.svc"
            with connect_tls(proxy, host, context=context, source=within(namespace)) as client:
                assert get(client, host).status == 200
                return client.tls.getpeercert(binary_form=True)

        first = leaf("site", "bank")
        for name in names:
            leaf(name, "shop")
        assert leaf("site", "bank") == first
        assert proxy.metric("overload_total") == 0
        assert client_certs or proxy.metric("leaves") < count
        write_manifests(proxy.folder / "aliases.yaml", site)
        wait_for(lambda: proxy.metric("leaves") == 1, "the deleted aliases' leaves to go")
