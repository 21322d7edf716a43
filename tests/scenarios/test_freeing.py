"""However a connection ends, its memory is freed at once.

The garbage collector does not count: it goes by the number of objects, cannot see what OpenSSL holds
behind them, and so lets ended connections pile up for minutes. The ramp here runs without it.
"""

import os
import signal
import socket

import pytest
import trustme

from tests.support.clients import connect, connect_tls, refusal, tls_context
from tests.support.http2 import H2Peer
from tests.support.messages import read_message, request, response
from tests.support.proxy import write_manifests
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, DeadPort, Remote
from tests.support.services import reencrypt, service
from tests.support.waiting import wait_for

CENSUS = """
import gc, json, os, signal

def census(*_):
    kinds = [type(each) for each in gc.get_objects()]
    ours = [kind.__name__ for kind in kinds if str(kind.__module__).startswith("egress_proxy.connection")]
    counted = "Connection Socket TlsSession Flow Http2Client Http2Remote Fiber Race Framing".split()
    held = sorted(name for name in ours if name in counted)
    # Not print: the next signal can come while that is flushing, and it may not be re-entered.
    os.write(2, json.dumps({"event": "census", "held": held}).encode() + b"\\n")

gc.disable()
gc.collect = lambda *_: 0
signal.signal(signal.SIGUSR1, census)
"""
FORGED_RECORD = b"\x17\x03\x03\x00\x20" + bytes(32)


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(Remote(OWN_NAMES + ALIAS_NAMES))


@pytest.fixture(scope="module")
def aliases(lab, remote):
    return [
        service("shop/passthrough", {443: remote.port}),
        reencrypt("shop/opaque", {443: remote.port}, app_protocol="opaque"),
        reencrypt("shop/http", {443: remote.port}, pool="false"),
        reencrypt("shop/h2", {80: lab.add(Remote(alpn=["h2"])).port}, pool="false"),
        reencrypt("shop/untrusted", {443: lab.add(Remote(ca=trustme.CA())).port}),
        reencrypt("shop/dead", {443: lab.add(DeadPort()).port}),
        reencrypt("shop/raced", {443: lab.add(DeadPort()).port}, fallbacks="other.remote.test"),
        reencrypt("shop/nameless", {443: remote.port}, "missing.invalid"),
    ]


@pytest.fixture(scope="module")
def shared(lab, aliases):
    (lab.folder / "sitecustomize.py").write_text(CENSUS)
    path = os.pathsep.join(filter(None, [str(lab.folder), os.environ.get("PYTHONPATH")]))
    return lab.serve(*aliases, env={"PYTHONPATH": path})


@pytest.fixture
def proxy(shared, remote):
    """Checks afterwards that it holds no more than it did before."""
    remote.forget()
    before = held(shared)
    yield shared
    wait_for(lambda: shared.metric("open_connections") == 0, "the connection to end")
    assert held(shared) == before


def held(proxy):
    taken = len(proxy.events("census"))
    proxy.process.send_signal(signal.SIGUSR1)
    return proxy.wait_for_event("census", taken + 1)["held"]


def asking(proxy, name):
    (client := connect_tls(proxy, name)).send(request(name))
    return client


def exchange(client, server):
    server.read_head()
    server.send(response(b"hello"))
    assert read_message(client).body == b"hello"


def forge(stream):
    stream.socket.sendall(FORGED_RECORD)


def leave_while_sent_to(client, server):
    """The ramp learns of it from a failed write."""
    client.half_close()
    client.socket.shutdown(socket.SHUT_WR)
    server.read_to_end()
    client.abort()
    server.send(response(b"too late"))


ENDINGS = {
    "both close": lambda client, server: None,
    "client resets": lambda client, server: client.abort(),
    "remote resets": lambda client, server: server.abort(),
    "client forges": lambda client, server: forge(client),
    "remote forges": lambda client, server: forge(server),
    "write fails": leave_while_sent_to,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("path", ["passthrough", "opaque", "http"])
def test_a_relayed_connection_is_freed(proxy, remote, path, ending):
    name = f"{path}.shop.svc"
    with asking(proxy, name) as client, remote.accept() as server:
        exchange(client, server)
        assert "Connection" in held(proxy)
        ENDINGS[ending](client, server)
    proxy.logged(client)


@pytest.mark.parametrize("alias", ["untrusted", "dead", "nameless", "raced"])
def test_a_connection_whose_remote_failed_is_freed(proxy, alias):
    with asking(proxy, f"{alias}.shop.svc") as client:
        assert read_message(client).status == 502
    assert proxy.logged(client)["result"] != "ok"


def test_a_refused_connection_is_freed(proxy):
    assert refusal(proxy, "unknown.shop.svc")["result"] == "unknown_alias"


@pytest.mark.parametrize("fault", [b"", b"\0\0\1\1\4\0\0\0\3\xff"], ids=["none", "a bad block"])
def test_an_http2_connection_is_freed(proxy, fault):
    with connect(proxy) as client:
        H2Peer(client, client_side=True).request("h2.shop")
        client.receive()
        client.send(fault)
        client.read_to_end() if fault else client.abort()
    proxy.logged(client)


def test_a_client_that_rejects_our_leaf_is_freed(proxy, lab):
    with connect(proxy, 443) as client, pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        client.start_tls(tls_context(lab.public_ca), server_hostname="http.shop.svc")
    assert proxy.logged(client)["result"] == "client_rejected"


def test_a_connection_that_was_open_during_an_edit_is_freed(proxy, remote, aliases):
    with asking(proxy, "http.shop.svc") as client, remote.accept() as server:
        exchange(client, server)
        with connect_tls(proxy, "opaque.shop.svc") as withdrawn, remote.accept():
            kept = [alias for alias in aliases if alias["metadata"]["name"] != "opaque"]
            write_manifests(proxy.folder / "aliases.yaml", *kept)
            assert proxy.logged(withdrawn)["result"] == "denied"
    proxy.logged(client)
