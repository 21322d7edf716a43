"""Connections share the relay's splice pipe and TLS buffers; no byte may cross from one to another."""

import random
import socket
import threading
from contextlib import suppress

import pytest

from tests.support.clients import connect, connect_tls
from tests.support.hellos import client_hello
from tests.support.messages import head, request
from tests.support.remotes import Remote
from tests.support.services import reencrypt, service
from tests.support.waiting import PATIENCE, background, wait_for

SIZE = 6 << 20  # more than the kernel buffers for a reader with a small window
FATES = ["whole", "whole", "stalls", "reader aborts", "stalls then aborts", "writer aborts"]


@pytest.fixture(scope="module")
def raw(lab):
    return lab.add(Remote(names=None))


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(Remote())


@pytest.fixture(scope="module")
def proxy(lab, raw, remote):
    return lab.serve(
        service("shop/passthrough", {443: raw.port}),
        reencrypt("shop/opaque", {443: remote.port}, app_protocol="opaque"),
        reencrypt("shop/http", {443: remote.port}, pool="false"),
    )


def link(proxy, raw, remote, path):
    name = f"{path}.shop.svc"
    if path == "passthrough":  # no TLS after the hello, so that a stray byte is seen for what it is
        client = connect(proxy, 443)
        client.send(hello := client_hello(name))
        server = raw.accept()
        assert server.read(len(hello)) == hello
        return client, server
    client = connect_tls(proxy, name)
    client.send(request(name, f"Content-Length: {SIZE}", line="PUT / HTTP/1.1"))
    (server := remote.accept()).read_head()
    server.send(head("HTTP/1.1 200 OK", f"Content-Length: {SIZE}"))
    client.read_head()
    return client, server


def flow(writer, reader, seed, fate, resume):
    """Moves one flow's own bytes to their fate, checking each one that arrives."""
    dice = random.Random(seed)
    data = dice.randbytes(65521) * (SIZE // 65521)  # a prime period, so that a lost buffer shows
    cut = dice.randrange(SIZE // 8, SIZE // 4)
    received = bytearray()

    def write():
        if fate == "writer aborts":
            writer.send(data[:cut])
            writer.abort()
        else:
            writer.send(data)
            writer.half_close()

    def read(until):
        while len(received) < until and (piece := reader.receive()):
            assert piece == data[len(received) : len(received) + len(piece)], f"foreign bytes in flow {seed}"
            received.extend(piece)

    reader.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 131072)
    writing = background(write)
    if fate == "writer aborts":
        with pytest.raises(ConnectionResetError):
            read(SIZE)
        return "reset"
    read(cut)
    if fate.startswith("stalls"):
        assert resume.wait(4 * PATIENCE)
    if fate.endswith("aborts"):
        reader.abort()
        with suppress(ConnectionError):
            writing.result(PATIENCE)
        return "reset"
    read(SIZE)
    return "intact" if received == data else "damaged"


@pytest.mark.parametrize("paths", [["passthrough"] * 2, ["opaque", "http"]], ids=["spliced", "re-encrypted"])
def test_flows_stay_apart_while_others_stall_and_abort(proxy, raw, remote, paths):
    flows = []

    def start_wave(fates, resume):
        plan = [(path, fate, step) for path in paths for fate in fates for step in (1, -1)]
        links = [link(proxy, raw, remote, path)[::step] for path, _, step in plan]
        for (writer, reader), (_, fate, _) in zip(links, plan, strict=True):
            flows.append((fate, background(guarded, writer, reader, len(flows), fate, resume)))

    def guarded(writer, reader, *arguments):
        with writer, reader:
            return flow(writer, reader, *arguments)

    resume = threading.Event()
    start_wave(FATES, resume)
    wait_for(lambda: all(done.done() for fate, done in flows if "stalls" not in fate), timeout=4 * PATIENCE)
    start_wave(["whole"], resume)  # in full flow when the stalled ones wake or abort
    resume.set()

    for fate, done in flows:
        assert done.result(4 * PATIENCE) == ("reset" if "aborts" in fate else "intact")
    wait_for(lambda: proxy.metric("open_connections") == 0, "every connection to be let go")


@pytest.mark.parametrize("ends", [False, True], ids=["stays open", "then a FIN"])
def test_an_urgent_byte_does_not_stop_a_spliced_flow(proxy, raw, remote, ends):
    client, server = link(proxy, raw, remote, "passthrough")
    with client, server:
        client.send(large := bytes(20_000))
        assert server.read(len(large)) == large
        client.socket.send(b"!", socket.MSG_OOB | socket.MSG_MORE)
        client.socket.send(b"after", socket.MSG_MORE * ends)
        if ends:
            client.half_close()
        assert (server.read_to_end() if ends else server.read(5)) == b"after"
