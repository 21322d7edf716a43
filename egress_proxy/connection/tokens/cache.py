"""Holds each grant's token: one fetch serves all who wait, and the next is made before the token ends.

A worker's source is its supervisor's cache, if it has one. So a ramp Pod fetches once for all of its workers.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic

import structlog
import trio

from egress_proxy.connection.tokens.grants import Grant, Token, failed
from egress_proxy.model.facts import Facts
from egress_proxy.model.results import Refusal
from egress_proxy.single_flight import SingleFlight

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0  # seconds after a failure, doubling
REJECT_EVERY = 10.0  # seconds; a remote that answers 401 to everything must not wear out its token server
UNUSED = 24 * 3600.0  # seconds, after which a token is no longer renewed

Source = Callable[[Grant, bytes | None], Awaitable[Token]]  # it is told of a token that the remote rejected

log = structlog.get_logger()


@dataclass(slots=True, repr=False)
class Held:
    token: Token | None = None
    failure: Refusal | None = None  # of the last fetch
    renew_at: float = 0.0
    pause: float = FIRST_PAUSE
    rejected: bytes | None = None
    rejected_at: float = -REJECT_EVERY
    used_at: float = 0.0
    renewing: trio.CancelScope = field(default_factory=trio.CancelScope)


class Tokens:
    def __init__(self, nursery: trio.Nursery, facts: Facts, source: Source) -> None:
        self._nursery, self._facts, self._source = nursery, facts, source
        self._held: dict[Grant, Held] = {}
        self._fetching = SingleFlight(nursery, self._fetch)

    def at_hand(self, grant: Grant) -> Token | None:
        if held := self._held.get(grant):
            held.used_at = now = monotonic()
            if held.token and now < held.token.expires:
                return held.token
        return None

    async def get(self, grant: Grant, rejected: bytes | None = None) -> Token:
        """It is a Source too. Raises Refusal."""
        if not (held := self._held.get(grant)):
            held = self._held[grant] = Held(used_at=monotonic())
            self._nursery.start_soon(self._keep_fresh, grant, held)
        if rejected:
            self.reject(grant, rejected)
        if held.renew_at <= monotonic():
            await self._fetching.get(grant)
        if token := self.at_hand(grant):
            return token._replace(renew_at=held.renew_at)
        why = held.failure or failed(grant, "gave a token that had ended already")
        raise Refusal(why.result, *why.reason, status=why.status)

    def reject(self, grant: Grant, value: bytes) -> bool:
        """The remote has answered 401 to this token. Whether the next request will have another."""
        if not (held := self._held.get(grant)) or not held.token or held.token.value != value:
            return True
        if (now := monotonic()) < held.rejected_at + REJECT_EVERY:
            return False
        held.token, held.renew_at, held.rejected, held.rejected_at = None, now, value, now
        return True

    async def _fetch(self, grant: Grant) -> None:
        if not (held := self._held.get(grant)):
            return
        try:
            token = held.token = await self._ask(grant, held.rejected)
            held.failure, held.rejected, held.pause, held.renew_at = None, None, FIRST_PAUSE, token.renew_at
        except Refusal as refusal:
            if not held.failure:
                log.warning("token not fetched", alias=str(grant.server.owner), cause=refusal.detail)
            held.failure, held.renew_at = refusal.detached(), monotonic() + held.pause
            held.pause = min(2 * held.pause, LONGEST_PAUSE)

    async def _ask(self, grant: Grant, rejected: bytes | None) -> Token:
        """A fault of ours costs one alias its token, and does not end the process."""
        try:
            return await self._source(grant, rejected)
        except Refusal:
            raise
        except Exception as error:  # its words could hold the key
            raise failed(grant, f"was not asked, because of an internal {type(error).__name__}") from None

    async def _keep_fresh(self, grant: Grant, held: Held) -> None:
        with held.renewing:
            while monotonic() < held.used_at + UNUSED and self._is_wanted(grant):
                if held.renew_at <= monotonic():
                    await self._fetching.get(grant)
                await trio.sleep(max(held.renew_at - monotonic(), FIRST_PAUSE / 5))
            if self._held.get(grant) is held:  # `review` may have come before this task's first step
                del self._held[grant]

    def _is_wanted(self, grant: Grant) -> bool:
        facts, server = self._facts, grant.server
        alias = facts.table.get(server.owner)
        if not alias or facts.policy.forbids(server.owner.namespace, server.host):
            return False
        try:
            return facts.credentials(alias) == grant.credentials
        except Refusal:
            return False

    def review(self) -> None:
        """After a change. A key that was replaced or taken back leaves memory, and so does its token."""
        for grant in [grant for grant in self._held if not self._is_wanted(grant)]:
            self._held.pop(grant).renewing.cancel()
