"""The leaf vouches for the remote: it is verified first, and both legs speak one protocol."""

import socket
import ssl
from datetime import UTC, datetime

import pytest
import trustme
from h2 import events

from tests.support.clients import connect, connect_tls, refusal
from tests.support.http2 import H2Peer
from tests.support.messages import get, request
from tests.support.remotes import PUBLIC_CA, HttpRemote, Remote, server_context
from tests.support.services import reencrypt
from tests.support.streams import Stream
from tests.support.waiting import PATIENCE, background

OFFERS = {"none": [], "h1": ["http/1.1"], "h2": ["h2"], "both": ["h2", "http/1.1"]}


@pytest.fixture(scope="module")
def sites(lab):
    past = {"not_before": datetime(2020, 1, 1, tzinfo=UTC), "not_after": datetime(2021, 1, 1, tzinfo=UTC)}
    return {
        "good": lab.add(HttpRemote()),
        "expired": lab.add(HttpRemote(**past)),
        "untrusted": lab.add(HttpRemote(ca=trustme.CA())),
        "misnamed": lab.add(HttpRemote(["other.test", "*.shop.svc"])),
        "numbered": lab.add(HttpRemote(["127.0.0.1"])),
    }


@pytest.fixture(scope="module")
def speakers(lab):
    return {speaks: lab.add(Remote(alpn=OFFERS[speaks])) for speaks in ("h1", "h2", "both")}


@pytest.fixture(scope="module")
def proxy(lab, sites, speakers):
    ports = {name: {443: site.port, 80: site.port} for name, site in sites.items()}
    return lab.serve(
        *(reencrypt(f"shop/{name}", ports[name]) for name in ("good", "expired", "untrusted", "misnamed")),
        reencrypt("shop/numbered", ports["numbered"], "127.0.0.1"),
        reencrypt("shop/renamed", ports["good"], server_name="other.test"),
        reencrypt("shop/pinned", ports["good"], remote_ca="missing.pem"),
        *(
            reencrypt(f"{host_header}/{speaks}", {443: remote.port}, host_header=host_header, pool="false")
            for speaks, remote in speakers.items()
            for host_header in ("remote", "preserve")
        ),
    )


def fetch(proxy, name):
    with connect_tls(proxy, name) as client:
        body = get(client, name).body
    proxy.logged(client)  # by now the session is there to be resumed
    return body


@pytest.mark.parametrize(
    ("fault", "words"), [("expired", "expired"), ("untrusted", "issuer"), ("misnamed", "mismatch")]
)
def test_a_remote_with_a_bad_certificate_gets_no_request(proxy, sites, fault, words):
    name = f"{fault}.shop.svc"
    for client in connect_tls(proxy, name), connect_tls(proxy, name, alpn=OFFERS["both"]), connect(proxy):
        with client:
            assert get(client, name).status == 502
        line = proxy.logged(client)
        assert line["result"] == "remote_untrusted" and words in line["detail"].lower()
    assert sites[fault].requests == []


def test_a_remote_known_by_its_address_is_verified_by_it(proxy, sites):
    assert fetch(proxy, "numbered.shop.svc") == b"hello"
    assert sites["numbered"].requests.pop().sni is None


def result_of(proxy, name):
    with connect_tls(proxy, name) as client:
        assert get(client, name).status == 502
    return proxy.logged(client)["result"]


def test_a_session_with_a_remote_does_not_vouch_for_another_name(proxy):
    assert fetch(proxy, "good.shop.svc") == b"hello"
    assert result_of(proxy, "renamed.shop.svc") == "remote_untrusted"


def test_an_alias_whose_remote_ca_is_missing_does_not_fall_back_on_the_usual_roots(proxy):
    assert refusal(proxy, "pinned.shop.svc")["result"] in {"bad_alias", "remote_untrusted"}


@pytest.mark.parametrize("host_header", ["remote", "preserve"])
@pytest.mark.parametrize("speaks", ["h1", "h2", "both"])
@pytest.mark.parametrize("offers", OFFERS)
def test_both_legs_agree_on_a_protocol_or_fail_cleanly(proxy, speakers, offers, speaks, host_header):
    common = [name for name in OFFERS[speaks] if name in OFFERS[offers]]
    name = f"{speaks}.{host_header}.svc"
    speakers[speaks].forget()
    with connect_tls(proxy, name, alpn=OFFERS[offers]) as client:
        assert client.alpn == next(iter(common or OFFERS[offers]), None)
        if client.alpn == "h2":
            (peer := H2Peer(client, client_side=True)).request(name)
        else:
            client.send(request(name))
        if client.alpn == "h2" and not common:
            assert dict(peer.wait_for(events.ResponseReceived).headers)[b":status"] == b"502"
            return
        with speakers[speaks].accept() as server:
            assert (server.alpn or "http/1.1") == (client.alpn or "http/1.1")
            assert server.read(3) == (b"PRI" if client.alpn == "h2" else b"GET")


def test_what_a_remote_sends_with_the_end_of_its_handshake_is_not_lost(lab):
    listener = lab.add(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(PATIENCE)
    context = server_context(PUBLIC_CA.issue_cert("remote.test"), ["h2"])
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # in which the server has the last word
    with (
        lab.serve(reencrypt("shop/site", {443: listener.getsockname()[1]})) as proxy,
        connect_tls(proxy, "site.shop.svc", alpn=["h2"]) as stream,
    ):
        (client := H2Peer(stream, client_side=True)).request("site.shop.svc")
        with Stream(listener.accept()[0]) as remote:
            remote.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
            server = H2Peer(remote.start_tls(context, server_side=True), client_side=False)
            remote.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
            server.wait_for(events.RequestReceived)
            server.h2.send_headers(1, [(":status", "204")], end_stream=True)
            server.flush()
            assert client.response()[b":status"] == b"204"


def test_clients_with_different_offers_do_not_race(proxy, speakers):
    def agreed(offers):
        with connect_tls(proxy, "both.preserve.svc", alpn=OFFERS[offers]) as client:
            return client.alpn

    assert agreed("h2") == "h2"
    handshakes = [background(agreed, offers) for offers in ["both", "h1", "none"] * 10]
    assert [done.result(PATIENCE) for done in handshakes] == ["h2", "http/1.1", None] * 10


@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
@pytest.mark.parametrize("curve", ["X25519", "prime256v1"])
def test_a_remote_with_one_curve_keeps_working_and_has_its_sessions_resumed(lab, curve, version):
    site = lab.add(HttpRemote())
    site.context.set_ecdh_curve(curve)
    site.context.maximum_version = ssl.TLSVersion[version]
    with lab.serve(reencrypt("shop/site", {443: site.port}, pool="false")) as proxy:
        assert [fetch(proxy, "site.shop.svc") for _ in range(5)] == [b"hello"] * 5
    assert [stream.tls.session_reused for stream in site.connections[2:]] == [True] * 3


def test_a_remote_that_gives_up_x25519_is_dialled_again(lab):
    site = lab.add(HttpRemote())
    site.context.set_ecdh_curve("X25519")
    stock = {"OPENSSL_CONF": "/dev/null"}  # a system may prefer other curves
    with lab.serve(reencrypt("shop/site", {443: site.port}, pool="false"), env=stock) as proxy:
        assert fetch(proxy, "site.shop.svc") == b"hello"
        site.context.set_ecdh_curve("prime256v1")
        assert [fetch(proxy, "site.shop.svc") for _ in range(3)] == [b"hello"] * 3
    assert site.connections[-1].tls.session_reused  # the session was not blamed


def test_remotes_with_one_name_and_port_do_not_share_what_is_remembered(lab):
    first = lab.add(HttpRemote(address=("127.0.0.2", 0), body=b"first"))
    second = lab.add(HttpRemote(address=("127.0.0.3", first.port), body=b"second"))
    first.context.set_ecdh_curve("X25519")
    second.context.set_ecdh_curve("prime256v1")
    aliases = [
        reencrypt(f"{namespace}/site", {443: first.port}, address, server_name="remote.test", pool="false")
        for namespace, address in [("shop", "127.0.0.2"), ("bank", "127.0.0.3")]
    ]
    with lab.serve(*aliases, env={"OPENSSL_CONF": "/dev/null"}) as proxy:
        bodies = [fetch(proxy, f"site.{namespace}.svc") for namespace in ["shop", "bank"] * 4]
    assert bodies == [b"first", b"second"] * 4
    for site in first, second:  # no handshake was tried and lost, and each kept its own session
        assert (len(site.connections), site.connections[-1].tls.session_reused) == (4, True)
