"""What surrounds a connection's story: its start, its interruptions, its end and its log line."""

from abc import ABC, abstractmethod
from time import monotonic

import structlog

from egress_proxy.connection.downstream import refuse
from egress_proxy.connection.downstream.detect import Detector
from egress_proxy.connection.downstream.limits import Permit
from egress_proxy.connection.io.fibers import Fiber, Interrupted, take_turn
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.connection.requests import Requests
from egress_proxy.connection.routing.claims import TlsQuestion
from egress_proxy.connection.routing.withdrawal import Review
from egress_proxy.connection.steps import Steps
from egress_proxy.connection.upstream.lease import Lease
from egress_proxy.model.callers import Caller
from egress_proxy.model.other_hosts import NO_ALIAS
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.route import Route, Wire
from egress_proxy.report.access import Record, access_line

_AT_REST = Progress.IDLE, Progress.UNUSED, Progress.UNFRAMED

log = structlog.get_logger()


class BaseConnection(ABC):
    def __init__(self, steps: Steps, client: Socket, port: int, connection_id: str, over: str | None) -> None:
        """`over`: the limit for which it is to be refused."""
        self._steps = steps
        self._client = client
        self._port = port
        self._detector = Detector(client)
        self._record = Record(connection=connection_id, caller_address=client.address)
        self._permit = Permit(steps.limits, over)
        if not over:
            client.tenant.connections[self] = None
        self._caller: Caller | None = None
        self._route: Route | None = None
        self._lease: Lease | None = None
        self._requests: Requests | None = None
        self._question: TlsQuestion | None = None
        self._relayed = False
        self._fiber = Fiber(client.poller, client.tenant)  # Deadlines or `interrupt` cancels it
        self._why = Result.TIMEOUT, ""  # what it means if that is cancelled

    @abstractmethod
    async def _story(self) -> Outcome | None:
        """None for a probe. It may raise Refusal instead."""

    def start(self) -> None:
        self._fiber.start(self._serve())

    async def _serve(self) -> None:
        """However the story ends, both sockets are closed and the outcome is reported."""
        started, fiber, told = monotonic(), self._fiber, False
        try:
            outcome = await self._story()
        except Interrupted:
            outcome = None if self._why[0] is Result.OK else Outcome(*self._why)
        except Refusal as refusal:
            outcome = refusal.outcome
        except Exception as error:
            log.exception("internal error", alias=self._record.alias)
            outcome = Outcome(Result.RESET, f"internal error: {type(error).__name__}")
        self._steps.deadlines.at.pop(fiber, None)
        try:
            if outcome and not outcome.orderly and not (self._relayed and fiber.cancelled):
                fiber.cancelled = False
                told = await self._break_off(outcome)
        except Interrupted:
            pass
        finally:
            self._close(outcome, told, monotonic() - started)

    def turn_away(self) -> None:
        """In place of `start`, for one of a crowd that is over a limit. Waiting would hold a descriptor."""
        if caller := self._steps.router.caller_at(self._client.address):
            self._record.caller_namespace, self._record.caller_pod = caller.scope.namespace, caller.pod
        self._close(self._not_admitted().outcome, False, 0.0)

    def shed(self, why: str) -> None:
        del self._client.tenant.connections[self]
        self._permit.revoke(why)
        self.interrupt(Result.OVER_LIMIT, why)

    def reconsider(self, review: Review) -> None:
        """Ends the connection if its access was withdrawn."""
        if self._route and (objection := review.objection(self._caller, self._route, self._record)):
            result, cause = objection
            self.interrupt(result, f"withdrawn: {cause}")
        elif self._requests and self._record.protocol:  # until that is known, the story has yet to ask
            try:
                self._requests.follow_edits()
            except Refusal as refusal:
                self.interrupt(refusal.result, f"withdrawn: {refusal.detail}")
            if isinstance(flow := self._client.flow, Flow):
                if self._requests.outdated:
                    self._steps.relay.retire(flow)
                if flow.rewriter and flow.rewriter.needs_attention and not flow.ending:
                    flow.attend(flow.client)

    def longest_wait(self) -> float:
        exchange = self._requests and self._requests.exchange
        return exchange.longest_wait() if exchange else 0.0

    def interrupt(self, result: Result, detail: str) -> None:
        self._why = result, detail
        self._fiber.cancel()

    def close_if_silent(self) -> None:
        """A client that has sent nothing yet is closed as a probe would be."""
        if not self._client.received and not self._route and self._client.is_quiet():
            self.interrupt(Result.OK, "")

    @property
    def record(self) -> Record:
        """As it stands now."""
        record = self._record
        record.bytes_up = self._client.received
        if self._lease and self._lease.socket:
            record.bytes_down = self._lease.socket.received
        return record

    @property
    def sockets(self) -> list[Socket]:
        return [each for each in (self._client, self._lease and self._lease.socket) if each and each.fd >= 0]

    @property
    def activity(self) -> tuple[bool, float]:
        """Whether something is known to be under way, and when a byte last moved."""
        rewriter = self._requests and self._requests.rewriter
        busy = rewriter.progress not in _AT_REST if rewriter else bool(self._route and not self._relayed)
        return busy, max(each.active for each in self.sockets)

    @property
    def reencrypts(self) -> bool:
        return bool(self._route and self._route.target.tls)

    @property
    def buffered(self) -> int:
        rewriter = self._requests and self._requests.rewriter
        return len(self._detector.data) + (rewriter.held if rewriter else 0)

    def _allow(self, seconds: float, otherwise: str, result: Result = Result.TIMEOUT) -> None:
        self._steps.deadlines.at[self._fiber] = monotonic() + seconds
        if not self._fiber.cancelled:
            self._why = result, otherwise

    def _not_admitted(self) -> Refusal:
        if self._permit.over:
            return Refusal(Result.OVER_LIMIT, self._permit.over)
        return Refusal(
            Result.UNKNOWN_CALLER,
            "no Pod has this address",
            "a Pod's address is unpublished until its first container starts; else add its range to callers",
        )

    async def _break_off(self, outcome: Outcome) -> bool:
        """Says why, if there are words for it. Otherwise delivers what was relayed, ahead of the reset."""
        words, busy = b"", []
        if not self._relayed:
            await take_turn()  # a timer or a failed look-up ends many at once
            words = refuse.error_reply(outcome, self._detector.wire, self._detector.stream)
        elif outcome.result is not Result.TIMEOUT:
            if rewriter := self._requests and self._requests.rewriter:
                if outcome.result is Result.CONNECT_FAILED:
                    await refuse.await_request(self._client, rewriter)
                own = rewriter.error_reply(outcome)
                words = refuse.error_reply(outcome, Wire.HTTP) if own is None else own
            busy = [each for each in self.sockets if each.sending]
        if words or busy:
            await refuse.deliver(busy, self._steps.half_close_timeout, self._client, words)
        return bool(words)

    def _close(self, outcome: Outcome | None, told: bool, seconds: float) -> None:
        record, client = self.record, self._client
        self._steps.open.discard(self)
        self._permit.release()
        client.tenant.connections.pop(self, None)
        broke_off = bool(outcome and not outcome.orderly)
        # A side that was sent its FIN has had a true ending, and may still be reading up to it.
        client.close(reset=broke_off and not told and not client.shut)
        if self._lease:
            self._lease.end(reset=broke_off and self._relayed)
        if self._question:
            self._question.take(None)
        if not outcome:
            return
        if requests := self._requests:
            outcome = requests.close(outcome, told)
        record.result, record.detail = outcome.result, outcome.detail
        record.duration_ms = int(seconds * 10_000) / 10
        record.alias = record.alias or outcome.alias
        bounds = requests and requests.bounds
        if cause := (self._route and self._route.would_deny) or (bounds and bounds.would_deny):
            record.detail = "; ".join(filter(None, [f"would deny: {cause}", record.detail]))
        if self._route and not record.alias:
            record.detail = "; ".join(filter(None, [NO_ALIAS, record.detail]))
        self._steps.write_line(access_line(record))
        self._steps.totals.add(record)
