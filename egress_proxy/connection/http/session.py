"""What HTTP/1 and HTTP/2 share: a request is judged first, and then gets a remote."""

from abc import abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Generic, TypeVar

from egress_proxy.connection.http.codec.message import Request
from egress_proxy.connection.http.exchange import MAX_ATTEMPTS, Chain, Exchange, Reply, Retry, Wait
from egress_proxy.connection.http.held_body import HeldBody
from egress_proxy.connection.io.fibers import Fiber
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.ending import Cause
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.connection.relay.rewriter import Rewriter
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.connection.upstream.pool import Borrower, Destination, Pool
from egress_proxy.model.names import AliasId, join_host_port
from egress_proxy.model.results import Outcome, Reason, Refusal, Result
from egress_proxy.model.routing.target import Target
from egress_proxy.report.access import Record
from egress_proxy.report.requests import RequestStats

# A refused request's body is read to its end, so that the client gets as far as reading the answer.
MAX_DRAIN = 256 << 20  # bytes; a second or two, inside a cluster
DRAIN_IDLE = 5.0  # seconds without a byte, as nginx's lingering_timeout

NOWHERE = Destination([Target(AliasId("", ""), "", 0, "")], False, None, bool)
UNPLANNED = Chain((), NOWHERE, RequestStats())  # in the clear, it is the first request that names the alias
UNPLANNED.stale = True

Verdict = Reply | Wait | Retry | None
E = TypeVar("E", bound=Exchange)


class Session(Rewriter, Generic[E]):
    """One client's connection. The usual request is one call in a subclass. Others go to `_pending`."""

    protocol: str
    needs_attention = False
    would_deny: Reason | None = None
    leave_at = 0.0
    failure: Outcome | None = None  # of the first request that failed
    unreachable: Outcome | None = None  # a dial that was made for the first request has failed already
    bytes_down = 0  # from remotes that it has let go
    _ready_for: Target | None = None  # a request for this very target can leave at once
    _fibers: tuple[Fiber, ...] = ()

    def __init__(
        self,
        client: Socket,
        record: Record,
        pool: Pool,
        remotes: Counter[tuple[str, bool]],
        chain: Chain,
        chain_for: Callable[[Request], Chain],
    ) -> None:
        """`chain_for` is asked when `chain` is stale. `remotes` counts connections, by alias and reuse."""
        self.flow, self.record, self.chain = Flow(client, self), record, chain
        self._pool, self._remotes_given, self._chain_for = pool, remotes, chain_for
        self._who = Borrower(client, (record.caller_pod, client.address), self.protocol)
        self._target = pool.failover.first(chain.destination.targets)
        record.statuses = defaultdict(int)
        self._pending: deque[tuple[E, Verdict]] = deque()
        self._dialling: dict[Target, list[E]] = {}

    # What each version does in its own way.

    @abstractmethod
    def _dispatch(self, exchange: E) -> None:
        """Sends it, on a remote that it has or gets from `_find_remote`."""

    @abstractmethod
    def _adopt(self, upstream: Upstream) -> None: ...

    @abstractmethod
    def _reply(self, exchange: E, reply: Reply) -> None: ...

    @abstractmethod
    def abandon(self, exchange: E, verdict: Reply | Retry) -> None:
        """It has left, and the remote's response is no longer wanted."""

    @abstractmethod
    def hold_body(self, exchange: E) -> HeldBody: ...

    @abstractmethod
    def has_sent(self, exchange: E) -> bool:
        """All of it has gone to a remote, whose turn it is now."""

    @abstractmethod
    def heard(self, exchange: E) -> float: ...

    @abstractmethod
    def unfinished(self) -> Iterable[E]: ...

    @abstractmethod
    def last_words(self, outcome: Outcome) -> bytes:
        """What can still be said to the client, as the connection is broken off."""

    @abstractmethod
    def _release(self, reset: bool) -> None: ...

    @property
    @abstractmethod
    def held(self) -> int:
        """About how many bytes it keeps, beyond what every connection does."""

    # A request's way to its remote.

    def start_with(self, upstream: Upstream) -> None:
        """It was dialled before any request, and the first may have it."""
        targets = self.chain.destination.targets
        self._target = targets[targets.index(upstream.target)]
        self._pool.reserve(self.chain.destination, self._who, upstream)

    def _follow(self, request: Request) -> None:
        self.chain, self._ready_for = self._chain_for(request), None
        targets = self.chain.destination.targets
        stays = self._target in targets and self.flow.remote
        self._target = targets[targets.index(self._target)] if stays else self._pool.failover.first(targets)

    def _advance(self, exchange: E, verdict: Verdict) -> None:
        """Takes it as far as it can go now."""
        if exchange.ended or self.flow.ending:
            return
        if isinstance(verdict, Retry) or (not verdict and exchange.chain.stale and self._replanned(exchange)):
            verdict = self._judge_again(exchange)
        if not verdict:
            self._dispatch(exchange)
        elif isinstance(verdict, Wait):
            self._spawn(partial(self._wait, exchange, verdict))
        else:
            self._reply(exchange, verdict)

    def _replanned(self, exchange: E) -> bool:
        if self.chain.stale:
            self._follow(exchange.request)
        return self.chain is not exchange.chain

    def _judge_again(self, exchange: E) -> Reply | Wait | None:
        self._replanned(exchange)
        if not (exchange.pinned and exchange.target in self.chain.destination.targets):
            exchange.target, exchange.pinned = self._target, False
        return exchange.judge_again(self.chain)

    async def _wait(self, exchange: E, verdict: Wait) -> None:
        reply = await exchange.wait(verdict)
        outdated = reply and exchange.chain.stale and exchange.attempts < MAX_ATTEMPTS  # as by a new Secret
        self._advance(exchange, Retry() if outdated else reply)

    def _find_remote(self, exchange: E, may_be_used: bool = False) -> Upstream | None:
        """One that the pool has at hand. Otherwise the request is advanced again when a dial has ended.

        A dial that never has to wait ends before this returns, so after None the caller does no more.
        """
        where, target = exchange.chain.destination, exchange.target
        if self.unreachable and self.record.requests == 1:
            self._reply(exchange, self.unreachable)
        elif upstream := self._pool.take(where, self._who, target, may_be_used and where.pooled):
            self._attach(upstream)
            return upstream
        elif target in self._dialling:
            self._dialling[target].append(exchange)
        else:
            self._dialling[target] = [exchange]
            targets = [target] if exchange.pinned else exchange.order or where.targets
            self._spawn(partial(self._dial, where, target, targets, may_be_used))
        return None

    async def _dial(
        self, where: Destination, wanted: Target, targets: Sequence[Target], may_be_used: bool
    ) -> None:
        verdict: Verdict = None
        on_connected = self._on_connected if len(targets) == 1 else None
        obtain = partial(self._pool.obtain, where, self._who, may_be_used, on_connected)
        try:
            upstream = await self._pool.failover.connect(targets, obtain)
        except Refusal as refusal:
            verdict = self._dial_failed(refusal)
        else:
            if self.flow.ending:
                return self._pool.connector.close(upstream)
            self._attach(upstream)
            if upstream.target != wanted:  # so the requests were addressed to another host
                self._target, verdict = upstream.target, Retry()
        for exchange in self._dialling.pop(wanted):
            if exchange.order and isinstance(verdict, Retry):  # or its filter would choose the same again
                exchange.target, exchange.pinned = self._target, True
            self._advance(exchange, verdict)

    def _dial_failed(self, refusal: Refusal) -> Reply:
        return refusal.outcome

    def _on_connected(self, remote: Socket) -> None:
        self.record.remote_address = remote.address

    def _attach(self, upstream: Upstream) -> None:
        record, target = self.record, upstream.target
        record.remote_address, record.reused = upstream.socket.address, upstream.used
        if target is not self.chain.destination.targets[0] or self.bytes_down:
            record.remote = join_host_port(target.host, target.port)
        if not upstream.used:  # one of those counts once it has proved to be of use
            self._remotes_given[record.alias or "", False] += 1
        if early := (socket := upstream.socket).early:  # with the handshake came a ticket, or SETTINGS
            upstream.greeting += socket.tls.decrypt(early) if socket.tls else early
            socket.early = b""
        self._adopt(upstream)

    def _detach(self, upstream: Upstream) -> None:
        self.flow.detach(upstream.socket)
        self.bytes_down += upstream.socket.received
        self._ready_for = None

    def _spawn(self, step: Callable[[], Awaitable[None]]) -> None:
        client = self.flow.client
        self._fibers += (fiber := Fiber(client.poller, client.tenant),)
        fiber.start(self._run(fiber, step))

    async def _run(self, fiber: Fiber, step: Callable[[], Awaitable[None]]) -> None:
        try:
            await step()
        except Exception as error:
            self.flow.crash(error)
        self._fibers = tuple([each for each in self._fibers if each is not fiber])
        self.needs_attention = True
        fiber.poller.due.append(self.flow.attend_soon)

    # Its end.

    def fail(self, exchange: E, outcome: Outcome, status: int = 0) -> None:
        """An end that also keeps the connection from being logged as `ok`."""
        if not exchange.ended:
            self.failure = self.failure or outcome
            exchange.end(outcome.result, status)

    def _break_off(self, outcome: Outcome) -> None:
        self.flow.finish(Cause.REFUSED, refusal=outcome)

    def close(self, outcome: Outcome) -> Outcome:
        """Ends the requests that are open, and lets go of the remotes. Returns what to log."""
        for fiber in self._fibers:
            fiber.cancel(None)
        for exchange in list(self.unfinished()):
            unanswered = outcome.result is Result.OK and not exchange.status
            exchange.end(Result.RESET if unanswered else outcome.result)
        self._release(reset=not outcome.orderly)
        self._pending.clear()
        self._dialling.clear()
        self.flow.rewriter = self.flow.client.flow = self.flow.client.rewriter = None
        del self._chain_for
        if (failed := self.failure) and outcome.result is Result.OK:
            return outcome._replace(result=failed.result, detail=failed.detail)
        return outcome
