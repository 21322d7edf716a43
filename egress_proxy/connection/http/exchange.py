"""One request and its response, in either HTTP version, and the filters that it passes."""

from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any, Protocol

from msgspec import Struct

from egress_proxy.connection.http.codec.message import FieldNames, FixedFields, Request, Response
from egress_proxy.connection.http.held_body import HeldBody
from egress_proxy.connection.http.screen import BodyScreen, Keys
from egress_proxy.connection.upstream.pool import Destination
from egress_proxy.model.results import Outcome, Reason, Refusal, Result
from egress_proxy.model.routing.target import Target
from egress_proxy.report.access import Record
from egress_proxy.report.requests import LATE, RAMP, REMOTE, RequestStats, grpc_name

IDEMPOTENT = (b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE")  # RFC 9110, 9.2.2
MAX_ATTEMPTS = 16  # more than an alias has hosts, and so only a bound on a filter that never gives up
STALL = 10.0  # seconds of silence in a response; few clients wait much longer

_OK = Result.OK
_CONTENT_TYPE, _DEADLINE = FieldNames([b"content-type"]), FieldNames([b"grpc-timeout"])

Reply = Outcome  # the ramp answers. With a status it costs that request, and with none the connection.


class Wait(Struct):
    """The request is held while `step` runs in a fiber. Unless that replies, the next filter follows."""

    step: Callable[[], Awaitable[Reply | None]]
    rest: Sequence["OnRequest"] = ()


class Retry(Struct):
    """The request passes the filters again, and gets another remote. Ignored unless it is `repeatable`."""


OnRequest = Callable[["Exchange"], Reply | Wait | None]


class Filter:
    """It serves every request of one plan. Only the methods that it overrides are called.

    One that raises Refusal has replied with that.
    """

    retries = False  # it may return Retry, so no request is pipelined
    screens = False  # it may set an exchange's `screen`

    def on_request(self, exchange: "Exchange") -> Reply | Wait | None:
        """Before a remote is chosen, and again for each further attempt, on the request as it came."""

    def on_response(self, exchange: "Exchange", response: Response) -> Reply | Retry | None:
        """In the opposite order. A 1xx may come ahead of the final one."""

    def on_end(self, exchange: "Exchange", result: Result) -> None:
        """Exactly once."""


class Chain:
    """What the requests of one plan go through, and where they go."""

    stale = False  # the facts have changed, so the next request must ask for a new one

    def __init__(
        self, filters: Sequence[Filter], destination: Destination, stats: RequestStats, namespace: str = ""
    ) -> None:
        """`namespace` is the callers'."""

        def using(method: str) -> list[Filter]:
            return [each for each in filters if getattr(type(each), method) is not getattr(Filter, method)]

        self.on_request = [each.on_request for each in using("on_request")]
        self.on_response = [each.on_response for each in reversed(using("on_response"))]
        self.on_end = [each.on_end for each in using("on_end")]
        self.retries = any(each.retries for each in filters)
        self.screens = any(each.screens for each in filters)
        self.destination, self.stats, self.namespace = destination, stats, namespace


class Client(Protocol):
    """The connection that a request came on."""

    record: Record
    would_deny: Reason | None  # the first thing that only `enforcement: report` let through
    leave_at: float  # when it is to be wound down, if its alias is moving to another ramp

    def wind_down(self) -> None:
        """Asks the client to move to a new connection."""

    def heard(self, exchange: Any) -> float:
        """When a part of its response last came."""

    def hold_body(self, exchange: Any) -> HeldBody:
        """Starts to read it, though it has no remote. Only for the step of a `Wait`."""


class Exchange(Struct, eq=False, gc=False):
    chain: Chain
    client: Client
    request: Request
    host: bytes | None  # as the client sent it
    target: Target  # a filter may choose another, ahead of the one that maps names
    started: float
    stream: int = 0  # the client's, in HTTP/2
    pinned: bool = False  # no other target will do if this one cannot be reached
    order: Sequence[Target] = ()  # those that it may still try, if a filter chooses among them
    attempts: int = 0  # earlier passes through the filters
    sent: bool = False  # it has left before, so it gets no used connection now
    credentials: FixedFields | None = None  # which no trailer may contradict
    keys: Keys | None = None  # which the response must not hold
    screen: BodyScreen | None = None
    body: HeldBody | None = None  # if a filter has asked for its hash, until it has left
    status: int = 0  # the one that the client was sent
    heard: float = 0.0  # when a part of its response last came, in HTTP/2
    grpc: int | None = None
    ended: bool = False

    @property
    def repeatable(self) -> bool:
        request = self.request
        return request.method in IDEMPOTENT and not request.has_body and self.attempts < MAX_ATTEMPTS

    @property
    def silence(self) -> float:
        """Seconds since a byte of its response came; 0 for what is meant to stay open, and may be quiet."""
        request = self.request
        if request.values(_CONTENT_TYPE).startswith(b"application/grpc") and not request.has(_DEADLINE):
            return 0
        return (
            0 if self.status == 101 or request.method == b"CONNECT" else monotonic() - self.client.heard(self)
        )

    def judge(self, filters: Sequence[OnRequest]) -> Reply | Wait | None:
        try:
            for each in filters:
                if verdict := each(self):
                    if isinstance(verdict, Wait):
                        return Wait(verdict.step, filters[filters.index(each) + 1 :])
                    return verdict
        except Refusal as refusal:
            return refusal.outcome
        return None

    async def wait(self, verdict: Reply | Wait | None) -> Reply | None:
        """Until no filter waits any more."""
        while isinstance(verdict, Wait):
            try:
                verdict = await verdict.step() or self.judge(verdict.rest)
            except Refusal as refusal:
                return refusal.outcome
        return verdict

    def judge_again(self, chain: Chain) -> Reply | Wait | None:
        self.chain, self.request = chain, self.request.as_it_came()
        self.credentials = self.keys = self.screen = None
        self.attempts += 1
        return self.judge(chain.on_request)

    def on_response(self, response: Response) -> Reply | Retry | None:
        """None if the response goes on to the client."""
        try:
            for each in self.chain.on_response:
                if (verdict := each(self, response)) and (self.repeatable or not isinstance(verdict, Retry)):
                    return verdict
        except Refusal as refusal:
            return refusal.outcome
        if not self.status and (response.status >= 200 or response.status == 101):
            self.status = status = response.status
            self.client.record.statuses[status] += 1
            self.chain.stats.answered(self.chain.namespace, status, monotonic() - self.started)
        return None

    def take_back_status(self) -> None:
        """The head of its response was withheld after all."""
        self.chain.stats.counts[self.chain.namespace, self.status, REMOTE] -= 1
        statuses = self.client.record.statuses
        statuses[self.status] -= 1
        if not statuses[self.status]:
            del statuses[self.status]
        self.status = 0

    def end(self, result: Result = Result.OK, status: int = 0) -> None:
        """The response is whole, or will never be. `status` is the ramp's own, if it has answered."""
        if not self.ended:
            self.ended = True
            if self.grpc or result is not _OK or not self.status:
                self._count_failure(status)
            for each in self.chain.on_end:
                each(self, result)

    def _count_failure(self, status: int) -> None:
        counts, namespace = self.chain.stats.counts, self.chain.namespace
        if not self.status:
            counts[namespace, status, RAMP] += 1
            if status:
                self.client.record.statuses[status] += 1
        elif self.grpc:
            counts[namespace, grpc_name(self.grpc), LATE] += 1
        else:
            counts[namespace, "stalled" if self.silence > STALL else "cut", LATE] += 1
        self.status = status or self.status
