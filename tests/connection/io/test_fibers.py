"""A fiber's waits, its steps in Trio, and how each is interrupted."""

import socket
from functools import partial

import pytest
import trio
import trio.testing

from egress_proxy.connection.io.fibers import Fiber, Interrupted, current_tenant, in_trio, move_on_after
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream.resolve import Resolver
from tests.support.resolver import Resolver as Nameserver
from tests.support.waiting import PATIENCE


@pytest.fixture(params=["replace_trios_wait", "run"])
async def fiber(request, nursery):
    poller = Poller()
    nursery.start_soon(getattr(poller, request.param))
    await trio.testing.wait_all_tasks_blocked()
    return Fiber(poller, poller.turns.tenant("shop"))


@pytest.fixture
def ends(fiber):
    near, far = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with near, far:
        yield Socket(fiber.poller, near.detach(), "", fiber.poller.turns.nobody), far


def start(fiber, *steps):
    """Returns a function that waits for what each step gave or raised."""
    seen = []

    async def story():
        for step in steps:
            try:
                seen.append(await step())
            except (Exception, Interrupted) as error:
                seen.append(type(error))

    async def results():
        with trio.fail_after(PATIENCE):
            while len(seen) < len(steps):
                await trio.sleep(0.001)
        return seen

    fiber.start(story())
    return results


async def test_a_step_in_trio_returns_raises_and_keeps_the_tenant(fiber, ends):
    @in_trio
    async def name():
        with trio.move_on_after(0.001):
            await ends[0].receive()
        ends[1].send(b"late")
        return current_tenant().name

    @in_trio
    async def fail():
        raise KeyError

    assert await start(fiber, name, fail, ends[0].receive)() == ["shop", KeyError, b"late"]


@pytest.mark.parametrize("waiting_in", ["the poller", "trio"])
async def test_once_cancelled_every_wait_raises(fiber, ends, waiting_in):
    first = ends[0].receive if waiting_in == "the poller" else in_trio(trio.sleep_forever)
    results = start(fiber, first, ends[0].receive, in_trio(trio.sleep_forever))
    fiber.cancel(None)
    assert await results() == [Interrupted] * 3


async def test_what_a_step_made_as_it_was_cancelled_is_not_lost(fiber):
    @in_trio
    async def connect():
        fiber.cancel(None)
        return "a socket"

    assert await start(fiber, connect, connect)() == ["a socket", Interrupted]


async def test_a_fiber_that_is_cancelled_in_its_queue_still_runs_to_clean_up(fiber, ends):
    fiber.cancel(None)
    await trio.sleep(0.05)
    assert await start(fiber, ends[0].receive)() == [Interrupted]


async def test_a_time_limit_ends_only_its_own_block(fiber, ends):
    async def nested():
        with move_on_after(0.002):
            with move_on_after(PATIENCE):
                await ends[0].receive()
            return "the inner one caught it"
        ends[1].send(b"late")
        return await ends[0].receive()

    assert await start(fiber, nested)() == [b"late"]


async def test_a_deadline_that_is_set_again_replaces_the_last(fiber, ends):
    fiber.set_deadline(0.001, "first")
    fiber.set_deadline(0.01, "second")
    assert (await start(fiber, ends[0].receive)(), fiber.cancelled) == ([Interrupted], ("second",))


async def test_calling_trio_directly_is_an_error_and_not_a_hang(fiber):
    assert await start(fiber, trio.lowlevel.cancel_shielded_checkpoint)() == [RuntimeError]


async def test_fibers_that_want_one_name_at_once_share_its_queries(lab, nursery, fiber):
    dns = lab.add(Nameserver())
    look_up = partial(Resolver(nursery, dns.server).resolve, "remote.test")
    for results in [start(Fiber(fiber.poller, fiber.tenant), look_up) for _ in range(30)]:
        assert await results() == [["127.0.0.1"]]
    assert sorted(dns.queries) == [("remote.test", "A"), ("remote.test", "AAAA")]
