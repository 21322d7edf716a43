"""Remembering the addresses that failed."""

from contextlib import closing

import pytest

from egress_proxy.connection.io.fibers import in_fiber
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.upstream import failures
from egress_proxy.connection.upstream.failures import MAX_FAILURES, MEMORY, Failures
from egress_proxy.connection.upstream.tcp import Dialer
from egress_proxy.model.names import Endpoint
from egress_proxy.model.results import Refusal
from tests.support.remotes import DeadPort, Remote

BOTH = FIRST, SECOND = ["127.0.0.1", "127.0.0.2"]


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(failures, "monotonic", lambda: now[0])
    return (now := [0.0])


@pytest.fixture
async def dial(nursery):
    nursery.start_soon((poller := Poller()).run)
    dialer = Dialer(poller)

    async def dial(port):
        with closing(await in_fiber(poller, dialer.dial([Endpoint(each, port) for each in BOTH]))) as remote:
            return remote.address

    return dial


def test_one_connection_tries_an_address_again_later(clock):
    memory = Failures()
    memory.add(FIRST)
    assert memory.order(BOTH) == [SECOND, FIRST]
    clock[0] += MEMORY
    assert memory.order(BOTH) == BOTH
    memory.trying(FIRST)
    assert memory.order(BOTH) == [SECOND, FIRST]


def test_the_oldest_failure_makes_room():
    memory = Failures()
    for number in range(MAX_FAILURES + 1):
        memory.add(number)
    assert (memory.order([0, "other"]), memory.order([1, "other"])) == ([0, "other"], ["other", 1])


async def test_a_mended_address_gets_its_place_back(clock, dial):
    with closing(Remote(names=None, address=(SECOND, 0))) as second:
        with closing(DeadPort((FIRST, second.port), silent=True)):
            assert await dial(second.port) == SECOND
        with closing(Remote(names=None, address=(FIRST, second.port))):
            assert await dial(second.port) == SECOND
            clock[0] += MEMORY
            assert [await dial(second.port) for _ in range(2)] == [FIRST] * 2


async def test_a_remote_whose_every_address_failed_is_still_tried(dial):
    with closing(DeadPort((FIRST, 0))) as first:
        with closing(DeadPort((SECOND, first.port))), pytest.raises(Refusal):
            await dial(first.port)
        with closing(Remote(names=None, address=(SECOND, first.port))):
            assert await dial(first.port) == SECOND
