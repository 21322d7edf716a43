"""The relay's rare turns, which a client cannot bring about at will. They hold with or without the C part."""

import os
import socket
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import outcome
import pytest
import trio
import trio.testing

from egress_proxy.connection.io.compiled import load as compiled
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.flow import LARGE, Flow
from egress_proxy.connection.relay.relay import Relay
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.model.results import Result
from tests.support.tls_sessions import session
from tests.support.waiting import PATIENCE

NONBLOCKING = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
pytestmark = pytest.mark.usefixtures("deadline")


@pytest.fixture
async def deadline():
    with trio.fail_after(PATIENCE):
        yield


@pytest.fixture
async def carry(nursery):
    """Relays between two new sockets. Gives their far ends, and a channel for the ending."""
    poller, relay = Poller(), Relay(60, 60)
    nursery.start_soon(poller.replace_trios_wait)

    async def run(sockets, rewriter, endings):
        endings.send_nowait(await outcome.acapture(relay.carry, flow_between(*sockets, rewriter)))

    async def start(rewriter=None, sessions=(None, None), pair=lambda: socket.socketpair(type=NONBLOCKING)):
        pairs = [pair(), pair()]
        sockets = [
            Socket(poller, stack.enter_context(near).detach(), "", poller.turns.nobody) for near, _ in pairs
        ]
        sockets[0].tls, sockets[1].tls = sessions
        endings, ending = trio.open_memory_channel(1)
        nursery.start_soon(run, sockets, rewriter, endings)
        await trio.testing.wait_all_tasks_blocked()
        return *(stack.enter_context(trio.socket.from_stdlib_socket(far)) for _, far in pairs), ending

    with ExitStack() as stack:
        yield start


def narrow_tcp_pair():
    """The first end can send the second only a few KiB before that must read."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        near = socket.create_connection(listener.getsockname())
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        near.setblocking(False)
        return near, listener.accept()[0]


async def passes(writer, reader, data):
    await writer.send(data)
    received = b""
    while len(received) < len(data):
        received += await reader.recv(1 << 20)
    return received == data


def rewriter(up):
    return SimpleNamespace(up=up, needs_attention=False, progress=Progress.UNFRAMED)


def flow_between(client, remote, rewriter=None):
    (flow := Flow(client, rewriter)).attach(remote)
    client.rewrite = rewriter and rewriter.up
    return flow


async def test_the_compiled_part_does_the_forwarding_unless_it_is_turned_off(carry, monkeypatch):
    wanted = os.environ.get("EGRESS_PROXY_PURE_PYTHON") != "1"
    if wanted and not compiled.IN_USE and not os.environ.get("CI"):
        pytest.skip(f"forwarding is {compiled.STATE}")
    calls, ready = [], Flow.ready
    monkeypatch.setattr(Flow, "ready", lambda *arguments: calls.append(ready(*arguments)))
    client, remote, _ = await carry()
    assert await passes(client, remote, b"up") and await passes(remote, client, b"down")
    assert len(calls) == (0 if wanted else 2)


async def test_a_sink_that_breaks_during_a_splice_leaves_nothing_for_the_next_flow(carry):
    (client, remote, ending), (next_client, next_remote, _) = await carry(), await carry()
    assert await passes(client, remote, bytes(LARGE)) and await passes(next_client, next_remote, bytes(LARGE))
    remote.shutdown(socket.SHUT_RD)
    await client.send(b"secret")
    await trio.testing.wait_all_tasks_blocked(0.01)
    assert await passes(next_client, next_remote, b"mine")
    remote.shutdown(socket.SHUT_WR)
    assert (await ending.receive()).unwrap().result is Result.RESET


@pytest.mark.parametrize("goodbye", [False, True])
@pytest.mark.parametrize("leaver", ["client", "remote"])
async def test_a_reset_that_loses_the_end_of_a_finished_stream_is_a_failure(carry, leaver, goodbye):
    (clients_tls, front), (back, remotes_tls) = session(), session()
    client, remote, ending = await carry(sessions=(front, back), pair=narrow_tcp_pair)
    ends = [(client, clients_tls), (remote, remotes_tls)]
    (leaving, leaving_tls), (sending, sending_tls) = ends if leaver == "client" else reversed(ends)
    await leaving.send(bytes(leaving_tls.encrypt(b"all")) + (leaving_tls.close_notify() if goodbye else b""))
    await trio.testing.wait_all_tasks_blocked(0.01)
    await sending.send(bytes(sending_tls.encrypt(bytes(LARGE))) + sending_tls.close_notify())
    await trio.testing.wait_all_tasks_blocked(0.01)
    assert front.closed + back.closed == 1 + goodbye and not ending.statistics().current_buffer_used
    leaving.close()  # with bytes unread, which resets
    ended = (await ending.receive()).unwrap()
    assert ended and ended.result is Result.RESET and leaver in ended.detail


@pytest.mark.parametrize(("up", "error"), [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: 7, TypeError)])
async def test_a_bug_in_a_rewriter_costs_one_connection(carry, up, error):
    (client, _, ending), (other_client, other_remote, _) = await carry(rewriter(up)), await carry()
    await client.send(b"x")
    with pytest.raises(error):
        (await ending.receive()).unwrap()
    assert await passes(other_client, other_remote, b"still here")


async def test_other_threads_run_while_the_relay_is_never_idle(nursery):
    poller, relay = Poller(), Relay(60, 60)
    nursery.start_soon(poller.replace_trios_wait)
    with ExitStack() as stack:
        async with trio.open_nursery() as flows:
            for _ in range(32):  # in each, one byte goes round and round
                ends = [stack.enter_context(end) for end in socket.socketpair(type=NONBLOCKING)]
                ends[0].send(b"x")
                flows.start_soon(
                    relay.carry,
                    flow_between(*(Socket(poller, end.detach(), "", poller.turns.nobody) for end in ends)),
                )
            await trio.to_thread.run_sync(
                lambda: [time.sleep(1e-4) for _ in range(1000)], abandon_on_cancel=True
            )
            assert sum(getattr(side, "received", 0) > 1 for side in poller.handlers.values()) == 32
            flows.cancel_scope.cancel()


@pytest.mark.parametrize("size", [100, 2 * LARGE])
async def test_forwarding_keeps_no_object(carry, size):
    client, remote, _ = await carry(rewriter(lambda data: data))
    blocks = []
    for _ in range(2):
        for _ in range(500):
            assert await passes(client, remote, bytes(size))
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 250
