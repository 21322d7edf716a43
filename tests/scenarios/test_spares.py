"""Connections that the ramp dials ahead, so that a request which no used one may take does not wait."""

import threading
import time

import pytest

from tests.support.clients import connect, connect_tls
from tests.support.messages import read_message, request
from tests.support.proxy import write_manifests
from tests.support.remotes import HttpRemote
from tests.support.services import reencrypt
from tests.support.waiting import wait_for

PAY = "pay.shop.svc"


@pytest.fixture
def site(lab):
    return lab.add(HttpRemote(alpn=["http/1.1"]))


def serve(lab, site, **annotations):
    """A spare of any age will do, or a busy machine would decide which is taken."""
    alias = reencrypt("shop/pay", {443: site.port, 80: site.port}, **annotations)
    return lab.serve(alias, constants={"connection.upstream.spares.SAFE_AGE": 60})


def post(proxy, site, port=443):
    """From a new client. Returns the remote's end of the connection that it went on."""
    with connect_tls(proxy, PAY, alpn=["http/1.1"]) if port == 443 else connect(proxy) as client:
        client.send(request(PAY, "Content-Length: 2", line="POST / HTTP/1.1") + b"hi")
        assert read_message(client).status == 200
    line = proxy.logged(client)
    assert (line["result"], line["reused"], site.requests[-1].body) == ("ok", False, b"hi")
    return site.requests[-1].stream


def make_spare(proxy, site):
    post(proxy, site), post(proxy, site)
    return wait_for(lambda: site.connections[2:], "a spare")[0]


def is_closed(stream):
    return stream.socket.fileno() < 0


@pytest.mark.parametrize("port", [443, 80])
def test_a_post_takes_one(lab, site, port):
    with serve(lab, site) as proxy:
        spare = make_spare(proxy, site)
        assert post(proxy, site, port) is spare
        for _ in range(20):
            post(proxy, site, port)
        assert len(site.connections) <= 1.1 * len(site.requests) + 2


@pytest.mark.parametrize(("count", "annotations"), [(1, {}), (5, {"pool": "false"})], ids=["lone", "off"])
def test_there_is_none(lab, site, count, annotations):
    with serve(lab, site, **annotations) as proxy:
        baseline = proxy.open_files()
        for _ in range(count):
            post(proxy, site)
        wait_for(lambda: proxy.open_files() <= baseline, "every socket to be closed", timeout=3)
    assert len(site.connections) == count


def test_one_that_nobody_takes_is_closed_and_not_replaced(lab, site):
    with serve(lab, site) as proxy:
        spare = make_spare(proxy, site)
        wait_for(lambda: is_closed(spare), "it to expire")
        assert post(proxy, site) is site.connections[3]


def test_one_that_the_remote_has_closed_is_not_taken(lab, site):
    with serve(lab, site) as proxy:
        spare = make_spare(proxy, site)
        wait_for(lambda: spare.tls and spare.tls.version(), "its handshake")
        spare.half_close()
        wait_for(lambda: is_closed(spare), "the ramp to close it too")
        assert post(proxy, site) is not spare


def test_one_is_not_taken_after_an_edit_of_its_target(lab, site):
    with serve(lab, site) as proxy:
        make_spare(proxy, site)
        edited = reencrypt("shop/pay", {443: site.port}, server_name="other.remote.test")
        write_manifests(proxy.folder / "aliases.yaml", edited)
        proxy.wait_for_event("aliases loaded", 2)
        assert post(proxy, site).sni == "other.remote.test"


class Impatient(HttpRemote):
    """It gives a first request a second. Its close is slow to arrive, as from far away."""

    def handle(self, stream):
        if stream.has_bytes(1):
            return super().handle(stream)
        time.sleep(1)
        stream.close()


def test_none_is_taken_at_an_age_that_its_remote_has_not_been_seen_to_allow(lab):
    site = lab.add(Impatient(alpn=["http/1.1"]))
    with lab.serve(reencrypt("shop/pay", {443: site.port})) as proxy:
        spare = make_spare(proxy, site)
        time.sleep(1.2)
        assert post(proxy, site) is not spare


class Stalling(HttpRemote):
    """Its third handshake waits for `go`."""

    def __init__(self):
        self.go = threading.Event()
        super().__init__(alpn=["http/1.1"])

    def _serve(self, stream):
        if self.connections.index(stream) == 2:
            self.go.wait()
        super()._serve(stream)


def test_one_that_is_on_its_way_is_not_claimed_after_an_edit_of_how_it_is_secured(lab):
    site = lab.add(Stalling())
    lab.callback(site.go.set)
    with serve(lab, site) as proxy:
        spare = make_spare(proxy, site)
        edited = reencrypt("shop/pay", {443: site.port}, remote_tls="legacy")
        write_manifests(proxy.folder / "aliases.yaml", edited)
        proxy.wait_for_event("aliases loaded", 2)
        assert post(proxy, site) is not spare
