"""Nothing that befalls one alias's token ends the process."""

from types import SimpleNamespace

import pytest
import trio.testing

from egress_proxy.connection.tokens.cache import Tokens
from egress_proxy.connection.tokens.grants import Grant
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import Refusal
from egress_proxy.model.routing.target import Target
from egress_proxy.model.secrets.credentials import Credentials
from tests.support.services import MARKER

GRANT = Grant(Credentials(()), Target(AliasId("shop", "pay"), "auth.test", 443, "auth.test"))


async def broken(grant, rejected):
    raise ValueError(MARKER)


async def test_an_error_in_a_fetch_is_a_refusal_without_its_words(nursery, monkeypatch):
    monkeypatch.setattr(Tokens, "_is_wanted", lambda *_: True)
    with pytest.raises(Refusal, match="internal ValueError") as raised:
        await Tokens(nursery, Facts(("cluster.local",)), broken).get(GRANT)
    assert MARKER not in raised.value.detail


async def test_a_key_may_be_taken_back_before_its_renewal_has_begun(nursery):
    def start_and_review(*task):
        nursery.start_soon(*task)
        tokens.review()

    tokens = Tokens(SimpleNamespace(start_soon=start_and_review), Facts(("cluster.local",)), broken)
    with pytest.raises(Refusal):
        await tokens.get(GRANT)
    await trio.testing.wait_all_tasks_blocked()
