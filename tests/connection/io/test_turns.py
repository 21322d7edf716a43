"""Turns between tenants: who is served in each, and how much one read takes."""

import socket
import time
from collections import Counter
from contextlib import ExitStack
from select import EPOLLIN

import pytest
import trio
import trio.testing

from egress_proxy.connection.io import poller as poller_module
from egress_proxy.connection.io.buffers import CHUNK, FIRST_READ, LEAST_READ
from egress_proxy.connection.io.fibers import TENANT, take_turn
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.turns import LONE_SLICE, SHARED_SLICE, STEP
from egress_proxy.connection.upstream import resolve
from egress_proxy.model.results import Refusal
from tests.support.resolver import Resolver
from tests.support.waiting import PATIENCE


class Busy:
    """In a Flow's place. It reads nothing, so its socket stays ready, and each event uses up a slice."""

    def __init__(self, served):
        self.served = served

    def ready(self, source, events):
        self.served.append(source)
        source.tenant.charge(LONE_SLICE)


@pytest.fixture
def ready_socket():
    with ExitStack() as stack:

        def make(poller, tenant, flow):
            near, far = map(
                stack.enter_context, socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            )
            far.send(bytes(100_000))
            sock = Socket(poller, near.detach(), "", poller.turns.nobody)
            sock.tenant, sock.flow = poller.turns.tenant(tenant), flow
            sock.watch(EPOLLIN)
            return sock

        yield make


def test_a_quiet_tenant_is_served_in_every_turn_and_a_busy_ones_sockets_take_theirs(ready_socket):
    poller, served = Poller(), []
    crowd = [ready_socket(poller, "busy", Busy(served)) for _ in range(100)]
    quiet = ready_socket(poller, "quiet", Busy(served))
    for turn in range(1, 201):
        poller._serve(None, 0)
        assert (len(served), served.count(quiet)) == (2 * turn, turn)
    assert [served.count(each) for each in crowd] == [2] * 100


def test_slices_are_short_only_while_there_is_someone_to_share_with():
    turns = Poller().turns
    held = [turns.tenant("one"), turns.tenant("one"), turns.tenant("two")]
    turns.begin()
    assert turns.slice == SHARED_SLICE
    held.pop()
    turns.begin()
    assert turns.slice == LONE_SLICE


async def test_a_crowd_that_wakes_at_once_goes_on_a_few_at_a_time(nursery):
    async def step(name):
        TENANT.set(tenants[name])
        await take_turn()
        done[name] += 1

    turns, done = Poller().turns, Counter()
    tenants = {name: turns.tenant(name) for name in ("busy", "quiet")}
    turns.begin()
    for name in ["busy"] * 500 + ["quiet"]:
        nursery.start_soon(step, name)
    await trio.testing.wait_all_tasks_blocked()
    assert done["quiet"] == 1
    assert 0 < done["busy"] <= SHARED_SLICE / STEP + 1
    while turns.begin():
        before = done["busy"]
        await trio.testing.wait_all_tasks_blocked()
        assert 0 < done["busy"] - before <= SHARED_SLICE / STEP
    assert done["busy"] == 500


def test_reads_shrink_while_they_are_slow_to_work_through(ready_socket):
    class Slow:
        def ready(self, source, events):
            sizes.append(len(source.read()))
            time.sleep(2 * poller_module.LONG_READ)

    poller, sizes = Poller(), []
    sock = ready_socket(poller, "one", Slow())
    for _ in range(4):
        poller._serve(None, 0)
    assert sizes == [FIRST_READ, FIRST_READ // 4, LEAST_READ, LEAST_READ]
    assert not sock.bounded  # which could not be undone
    for _ in range(10):
        sock.resize(0)
    assert sock.read_size == CHUNK


async def test_a_name_that_a_busy_tenant_asked_for_first_does_not_wait_in_its_queue(lab, nursery):
    async def look_up(tenant):
        TENANT.set(tenant)
        return await resolver.resolve("remote.test")

    turns, resolver = Poller().turns, resolve.Resolver(nursery, lab.add(Resolver()).server)
    busy = turns.tenant("busy")
    busy.enqueue(int)  # and no turn comes
    nursery.start_soon(look_up, busy)
    await trio.testing.wait_all_tasks_blocked()
    with trio.fail_after(PATIENCE):
        assert await look_up(turns.tenant("quiet")) == ["127.0.0.1"]


async def test_one_tenants_silent_names_leave_room_for_anothers(lab, nursery, monkeypatch):
    async def look_up(tenant, name):
        TENANT.set(poller.turns.tenant(tenant))
        return await resolver.resolve(name)

    async def in_vain(name):
        with pytest.raises(Refusal):
            await look_up("busy", name)

    monkeypatch.setattr(resolve, "MAX_TENANT_QUERIES", 4)
    dns, poller = lab.add(Resolver()), Poller()
    silent = [f"n{number}.remote.test" for number in range(6)]
    dns.losses = dict.fromkeys(silent, float("inf"))
    resolver = resolve.Resolver(nursery, dns.server, timeout=2)
    nursery.start_soon(poller.run)
    with trio.fail_after(2 * PATIENCE):
        async with trio.open_nursery() as crowd:
            for name in silent:
                crowd.start_soon(in_vain, name)
            await trio.testing.wait_all_tasks_blocked()
            assert await look_up("quiet", "remote.test") == ["127.0.0.1"]
            assert len({name for name, _ in dns.queries} & {*silent}) <= 2
    assert {name for name, _ in dns.queries} >= {*silent}
