"""Who may read the admin routes that name tenants. Any Pod can reach that port."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import structlog
import trio

from egress_proxy.model.facts import Facts
from egress_proxy.report.http_server import Peer, Reply
from egress_proxy.single_flight import SingleFlight
from egress_proxy.sources import feeds
from egress_proxy.sources.cluster import grants
from egress_proxy.sources.cluster.api import TIMEOUT, Api, ApiError

URL = "/metrics"  # the right that Prometheus' charts grant it, for the API server's own metrics
AUDIENCE = "egress-proxy"  # so that no scraper is set up to send a ramp a token that the API server takes
OWN_HOST = ("127.0.0.1", "::1")  # where `kubectl exec` and `kubectl port-forward` come from

HOLD = 3.0  # seconds to wait for a Pod to own an address; a kubelet takes one or two to publish it
FRESH = 10.0  # seconds for which a verdict is used without asking again
FORGET = 24 * 3600.0  # seconds after which a reader that has not come back is forgotten
PATIENCE = 5.0  # seconds for a first verdict; Prometheus waits for ten
RECHECK = 1.0  # seconds for a later one, before the last is used
REVIEWS = 4  # at a time, which leaves the API threads to the watches and the certificate requests
TOKEN_PACE = 0.25  # seconds between reviews of unknown tokens, which anybody can make up
WARN_EVERY = 60.0  # seconds

_TENANT = Reply(403, b"this address is a tenant's, by the policy's callers; scrape from one that is not\n")
_NO_POD = Reply(
    403,
    f"no Pod has this address; use kubectl port-forward, or send a bearer token for the audience {AUDIENCE} "
    f"whose account may get the non-resource URL {URL}\n".encode(),
)
_NOT_GRANTED = Reply(403, f"this Pod's ServiceAccount may not get the non-resource URL {URL}\n".encode())
_UNDECIDED = Reply(503, b"the API server has not said whether this caller may read this; try again\n")

log = structlog.get_logger()


class Reader(NamedTuple):
    """One of the two is set."""

    account: str = ""  # NAMESPACE:NAME
    token: str = ""


class Verdict(NamedTuple):
    allowed: bool
    at: float


class Verdicts:
    """What the API server says of each reader. While it is away the last word holds, so scrapes go on."""

    def __init__(self, nursery: trio.Nursery, api: Api) -> None:
        self._api = api
        self._known: dict[Reader, Verdict] = {}
        self._reviews = SingleFlight(nursery, self._review)
        self._limiter = trio.CapacityLimiter(REVIEWS)
        self._next_token = self._next_warning = -math.inf

    async def allows(self, reader: Reader) -> bool | None:
        """None if there is no telling."""
        last, now = self._known.get(reader), trio.current_time()
        if last and now < last.at + FRESH:
            return last.allowed
        if reader.token and not last:
            if now < self._next_token:
                return None
            self._next_token = now + TOKEN_PACE
        with trio.move_on_after(RECHECK if last else PATIENCE):
            await self._reviews.get(reader)
        verdict = self._known.get(reader)
        return verdict.allowed if verdict else None

    async def _review(self, reader: Reader) -> None:
        with trio.move_on_after(TIMEOUT):
            async with self._limiter:
                try:
                    self._remember(reader, await self._ask(reader))
                except ApiError as error:
                    if error.status == 403:  # no outage, so it would last for ever
                        self._known.pop(reader, None)
                    self._warn(error)

    async def _ask(self, reader: Reader) -> bool:
        if reader.account:
            return await grants.may_get(self._api, grants.account_subject(reader.account), URL)
        subject = await grants.token_subject(self._api, reader.token, AUDIENCE)
        return subject is not None and await grants.may_get(self._api, subject, URL)

    def _remember(self, reader: Reader, allowed: bool) -> None:
        now = trio.current_time()
        self._known = {
            each: verdict
            for each, verdict in self._known.items()
            if now < verdict.at + (FORGET if verdict.allowed else FRESH)
        }
        self._known[reader] = Verdict(allowed, now)

    def _warn(self, error: ApiError) -> None:
        if (now := trio.current_time()) >= self._next_warning:
            self._next_warning = now + WARN_EVERY
            log.warning("cannot ask who may read the metrics", cause=str(error))


class AdminGuard:
    def __init__(self, facts: Facts, policy: Sequence[feeds.Source], verdicts: Verdicts | None) -> None:
        """There are no `verdicts` without a cluster."""
        self._facts, self._policy, self._verdicts = facts, policy, verdicts

    async def check(self, peer: Peer) -> Reply | None:
        """The refusal, or None if `peer` may read of every tenant."""
        if peer.address in OWN_HOST:
            return None
        await feeds.all_listed(self._policy)
        if not self._verdicts:
            return _TENANT if self._facts.caller_at(peer.address) else None
        if not peer.token:
            await self._await_caller(peer.address)
        if account := self._facts.pods.account_at(peer.address):
            reader, refusal = Reader(account=account), _NOT_GRANTED
        elif peer.token:
            reader, refusal = Reader(token=peer.token), _NO_POD
        else:
            # Not even a node's will do: every host-network Pod has it, and so has masqueraded traffic.
            return _NO_POD
        return {True: None, False: refusal, None: _UNDECIDED}[await self._verdicts.allows(reader)]

    async def _await_caller(self, address: str) -> None:
        with trio.move_on_after(HOLD):
            while not self._facts.caller_at(address):
                await trio.sleep(0.2)
