"""How long the API server's word on a reader holds."""

import pytest
import trio

from egress_proxy.ramp.admin_guard import FRESH, Reader, Verdicts
from egress_proxy.sources.cluster.api import ApiError

PROMETHEUS, NEWCOMER = Reader(account="monitoring:prometheus"), Reader(account="shop:default")


class Api:
    def __init__(self):
        self.calls, self.answer = 0, True

    async def call(self, method, path, body):
        self.calls += 1
        if self.answer is None:
            await trio.sleep_forever()
        if isinstance(self.answer, ApiError):
            raise self.answer
        return {"status": {"allowed": self.answer}}


@pytest.fixture
def api():
    return Api()


@pytest.fixture
async def verdicts(nursery, api):
    return Verdicts(nursery, api)


async def test_a_right_that_is_taken_back_ends_soon(verdicts, api, autojump_clock):
    assert await verdicts.allows(PROMETHEUS)
    api.answer = False
    assert await verdicts.allows(PROMETHEUS) and api.calls == 1
    await trio.sleep(FRESH)
    assert await verdicts.allows(PROMETHEUS) is False


@pytest.mark.parametrize("outage", [None, ApiError(503, "away")], ids=["silent", "failing"])
async def test_an_outage_stops_no_scraper_and_admits_no_new_one(verdicts, api, outage, autojump_clock):
    assert await verdicts.allows(PROMETHEUS)
    api.answer = outage
    await trio.sleep(3600)
    assert await verdicts.allows(PROMETHEUS)
    assert await verdicts.allows(NEWCOMER) is None


async def test_made_up_tokens_do_not_each_cost_a_review(verdicts, api, autojump_clock):
    for number in range(100):
        assert not await verdicts.allows(Reader(token=str(number)))
    assert api.calls == 1
