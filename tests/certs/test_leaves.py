from datetime import UTC, datetime

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256

from egress_proxy.certs.leaves import RETRY, Leaves
from egress_proxy.certs.profiles import BACKDATE, pem
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import Refusal, Result

A, B, C = (AliasId("shop", name) for name in "abc")
LIFE = 400


def clock():
    return 2_000_000_000 + trio.current_time()


class Issuer:
    """Takes a second, and dates its certificates by the virtual clock."""

    def __init__(self):
        self.asked, self.down = [], False

    async def issue(self, alias, key):
        self.asked.append(alias)
        await trio.sleep(1)
        if self.down:
            raise Refusal(Result.NO_CERTIFICATE, "the signer is down")
        name = x509.Name.from_rfc4514_string("O=test")
        start, end = (datetime.fromtimestamp(clock() + offset, UTC) for offset in (0, LIFE))
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start - BACKDATE, end)
        return pem(builder.sign(key, SHA256()))


@pytest.fixture
def issuer():
    return Issuer()


@pytest.fixture
async def leaves(nursery, issuer):
    leaves = Leaves(nursery, issuer, limit=2, clock=clock)
    nursery.start_soon(leaves.keep_fresh, lambda alias: alias != C)
    return leaves


async def test_simultaneous_callers_share_one_issue_though_the_first_leaves(leaves, issuer, autojump_clock):
    got = []

    async def call(patience):
        with trio.move_on_after(patience):
            got.append(await leaves.get(A))

    await call(0.1)
    async with trio.open_nursery() as callers:
        for _ in range(20):
            callers.start_soon(call, 5)
    assert issuer.asked == [A]
    assert got == [got[0]] * 20


async def test_the_least_recently_used_makes_room(leaves, issuer, autojump_clock):
    for alias in (A, B, A, C, A, B):
        await leaves.get(alias)
    assert (issuer.asked, len(leaves)) == ([A, B, C, B], 2)


async def test_at_half_life_an_idle_leaf_is_renewed_and_an_unwanted_one_dropped(
    leaves, issuer, autojump_clock
):
    first = await leaves.get(A)
    await leaves.get(C)
    await trio.sleep(LIFE * 0.44)
    assert issuer.asked == [A, C]
    await trio.sleep(LIFE * 0.08)
    assert (issuer.asked, len(leaves)) == ([A, C, A], 1)
    assert (await leaves.get(A)).expires > first.expires


async def test_an_outage_is_ridden_out_with_paced_retries(leaves, issuer, autojump_clock):
    first = await leaves.get(A)
    issuer.down = True
    await trio.sleep(LIFE * 0.9)
    assert await leaves.get(A) is first
    assert 5 < len(issuer.asked) <= LIFE / 2 / RETRY
    issuer.down = False
    await trio.sleep(RETRY + 3)
    assert await leaves.get(A) is not first


async def test_an_expired_leaf_is_not_served_and_the_failure_is_not_kept(leaves, issuer, autojump_clock):
    await leaves.get(A)
    issuer.down = True
    await trio.sleep(LIFE)
    with pytest.raises(Refusal, match="signer is down"):
        await leaves.get(A)
    issuer.down = False
    assert (await leaves.get(A)).expires > clock()


async def test_the_namespace_with_most_leaves_makes_room(nursery, issuer, autojump_clock):
    leaves, quiet = Leaves(nursery, issuer, limit=2, clock=clock), AliasId("bank", "a")
    for alias in (quiet, A, B, C):
        await leaves.get(alias)
    assert list(leaves) == [quiet, C]
