"""One client's connection: what is known of it so far, its interruptions, its end and its log line."""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import structlog

from egress_proxy.connection.context import WorkerContext
from egress_proxy.connection.downstream import refuse
from egress_proxy.connection.downstream.detect import Opening
from egress_proxy.connection.downstream.limits import Permit
from egress_proxy.connection.http.http1 import Http1
from egress_proxy.connection.http.session import Session
from egress_proxy.connection.io.fibers import Fiber, Interrupted, take_turn
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.plan import Plan
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.connection.routing.claims import TlsProbe
from egress_proxy.connection.routing.withdrawal import AccessRecheck, check_secrets, check_unread
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.callers import Caller, Scope
from egress_proxy.model.names import join_host_port
from egress_proxy.model.results import Outcome, Reason, Refusal, Result
from egress_proxy.model.routing.other_hosts import NO_ALIAS
from egress_proxy.model.routing.route import Wire, draw_for
from egress_proxy.model.routing.target import Target
from egress_proxy.report.access import Record, access_line

Story = Callable[["Connection"], Awaitable[Outcome | None]]  # None for a probe. It may raise Refusal instead.

_AT_REST = Progress.IDLE, Progress.UNUSED, Progress.UNFRAMED

log = structlog.get_logger()


class Connection:
    caller: Caller | None = None
    scope: Scope | None = None
    plan: Plan | None = None
    probe: TlsProbe | None = None
    upstream: Upstream | None = None  # unless it is HTTP, where each request has its own
    session: Session[Any] | None = None
    flow: Flow | None = None
    started = 0.0
    _would_deny: Reason | None = None

    def __init__(
        self,
        worker: WorkerContext,
        story: Story,
        client: Socket,
        port: int,
        number: str,
        over_limit: str | None,
    ) -> None:
        """`over_limit` names the one for which it is to be refused."""
        self.worker, self._story, self.client, self.port = worker, story, client, port
        self.opening = Opening(client)
        self.record = Record(connection=number, caller_address=client.address)
        self.permit = Permit(worker.limits, over_limit)
        self.fiber = Fiber(client.poller, client.tenant)  # it is cancelled with the Outcome to log
        self._changes = worker.router.changes  # of the facts, when it was last held to them
        if not over_limit:
            client.tenant.connections[self] = None

    def start(self) -> None:
        self.fiber.start(self._run())

    async def _run(self) -> None:
        """However the story ends, all its sockets are closed and the outcome is reported."""
        self.started, error_sent = monotonic(), False
        try:
            outcome = await self._story(self)
        except Interrupted:
            outcome = next((why for why in self.fiber.cancelled if isinstance(why, Outcome)), None)
        except Refusal as refusal:
            outcome = refusal.outcome
        except Exception as error:
            log.exception("internal error", alias=self.record.alias)
            outcome = Outcome(Result.RESET, f"internal error: {type(error).__name__}")
        self.fiber.clear_deadline()
        try:
            if outcome and not outcome.orderly and (outcome.result is not Result.OK or self._is_sending()):
                error_sent = await self._break_off(outcome)
        finally:
            self._close(outcome, error_sent, monotonic() - self.started)

    # The steps that every story takes.

    def identify_as(self, caller: Caller) -> None:
        self.caller, self.scope, namespace = caller, caller.scope, caller.scope.namespace
        self.record.caller_namespace, self.record.caller_pod = namespace, caller.pod
        self.permit.count_for(namespace, self.worker.router.max_connections(namespace))
        if self.permit.over_limit:
            self.client.tenant.connections.pop(self, None)

    def plan_for(self, name: str | None, wire: Wire, https_url: bool = False) -> Plan:
        """Raises Refusal. A client that will be refused is heard first, so as to be told in its protocol."""
        if self.permit.over_limit or (not self.scope and self.worker.router.identifies):
            raise self.not_admitted()
        plan = self.follow(self.worker.plans[self.scope, name, self.port, wire, https_url])
        if self.worker.router.changes != self._changes:
            self._recheck(AccessRecheck(self.worker.router))
        return plan

    def follow(self, plan: Plan) -> Plan:
        self.plan, record = plan, self.record
        record.alias, record.mode, record.remote = plan.log_fields
        return plan

    def drawn(self, plan: Plan) -> list[Target]:
        """Its targets under `split`. A PostgreSQL client's request to cancel must find the same server."""
        by_client = plan.route.protocol is Protocol.POSTGRESQL or plan.port == 5432
        return plan.route.order(draw_for(self.client.address if by_client else self.record.connection))

    def hold(self, upstream: Upstream) -> Upstream:
        """For a stream that is not HTTP."""
        self.upstream, record = upstream, self.record
        record.remote_address = upstream.socket.address
        if self.plan and upstream.target is not self.plan.targets[0]:
            record.remote = join_host_port(upstream.target.host, upstream.target.port)
        return upstream

    def relay(
        self, plan: Plan, upstream: Upstream, protocol: str, postgresql_tls: bool = False
    ) -> Awaitable[Outcome]:
        """Likewise. Raises Refusal."""
        worker, client = self.worker, self.client
        self.record.protocol = protocol
        worker.totals.remotes[self.record.alias or "", False] += 1
        if plan.needs_http or worker.router.changes != self._changes:
            self._recheck(AccessRecheck(worker.router))
        if data := self.opening.data:
            client.early = bytes(data)
            data.clear()
        flow = self.flow = Flow(client)
        flow.attach(upstream.socket)
        return worker.relay.carry(flow, postgresql_tls)

    def not_admitted(self) -> Refusal:
        if self.permit.over_limit:
            return Refusal(Result.OVER_LIMIT, self.permit.over_limit)
        return Refusal(
            Result.UNKNOWN_CALLER,
            "no Pod has this address",
            "a Pod's address is unpublished until its first container starts; else add its range to callers",
        )

    # What the worker does to it.

    def turn_away(self) -> None:
        """In place of `start`, for one of a crowd that is over a limit. Waiting would hold a descriptor."""
        self._close(self.not_admitted().outcome, False, 0.0)

    def shed(self, why: str) -> None:
        del self.client.tenant.connections[self]
        self.permit.revoke(why)
        self.fiber.cancel(Outcome(Result.OVER_LIMIT, why))

    def close_if_silent(self) -> None:
        """A client that has sent nothing yet is closed as a probe would be."""
        if not self.client.received and not self.plan and self.client.is_quiet():
            self.fiber.cancel(None)

    def reconsider(self, recheck: AccessRecheck) -> None:
        """Ends the connection if it could not be opened now."""
        try:
            self._recheck(recheck)
        except Refusal as refusal:
            self.fiber.cancel(Outcome(refusal.result, f"withdrawn: {refusal.detail}"))

    def _recheck(self, recheck: AccessRecheck) -> None:
        """Raises Refusal."""
        if not (plan := self.plan):
            return
        facts, self._changes = self.worker.router.facts, self.worker.router.changes
        if objection := recheck.objection(self.caller, plan.route, self.record):
            raise Refusal(objection[0], *objection[1])
        now = check_secrets(facts, plan.route, plan.port, plan.wire)
        if isinstance(self.session, Http1):
            self.session.recheck_upgrade()
        elif self.record.protocol and not self.session:
            self._would_deny = check_unread(facts, plan.route, now) or self._would_deny

    def count_bytes(self) -> Record:
        """Brings the record up to date."""
        record = self.record
        record.bytes_up = self.client.received
        if self.upstream:
            record.bytes_down = self.upstream.socket.received
        elif session := self.session:
            record.bytes_down = session.bytes_down + sum([each.received for each in session.flow.remotes])
        return record

    @property
    def sockets(self) -> list[Socket]:
        remotes = [self.upstream.socket] if self.upstream else self.flow.remotes if self.flow else ()
        return [each for each in (self.client, *remotes) if each.fd >= 0]

    @property
    def activity(self) -> tuple[bool, float]:
        """Whether something is known to be under way, and when a byte last moved."""
        busy = self.session.progress not in _AT_REST if self.session else bool(self.plan and not self.flow)
        return busy, max(each.active for each in self.sockets)

    @property
    def buffered(self) -> int:
        return len(self.opening.data) + (self.session.held if self.session else 0)

    # Its end.

    def _is_sending(self) -> bool:
        remotes = self.flow.remotes if self.flow else ()
        return any(map(Socket.unsent, remotes)) or not self.client.aborted

    async def _break_off(self, outcome: Outcome) -> bool:
        """Says why, if there are words for it. Otherwise delivers what was relayed, ahead of the reset."""
        interrupted, self.fiber.cancelled, words = self.fiber.cancelled, (), b""
        try:
            if self.session:
                words = self.session.last_words(outcome)
            elif not self.flow:
                words = refuse.error_reply(outcome, self.opening.wire)
            if self.flow and not (interrupted or outcome.result is Result.TIMEOUT):
                if busy := [each for each in self.sockets if each.sending]:
                    await refuse.settle(busy, self.worker.half_close_timeout)
            if words:
                await take_turn()  # a timer or a failed look-up ends many at once
                may_upload = bool(
                    self.session and self.record.requests and not (interrupted or self.permit.over_limit)
                )
                await refuse.say(self.client, words, may_upload)
        except Interrupted:
            return False
        return bool(words)

    def _close(self, outcome: Outcome | None, error_sent: bool, seconds: float) -> None:
        worker, record, client = self.worker, self.count_bytes(), self.client
        worker.open.discard(self)
        self.permit.release()
        client.tenant.connections.pop(self, None)
        broke_off = bool(outcome and not outcome.orderly)
        # A side that was sent its FIN has had a true ending, and may still be reading up to it.
        client.close(broke_off and not error_sent and not client.shut)
        if self.upstream:
            worker.connector.close(self.upstream, broke_off and bool(self.flow))
        elif self.session:
            outcome = self.session.close(outcome or Outcome(Result.OK))
            self._would_deny = self.session.would_deny
        if self.probe:
            self.probe.take(None)
        if outcome:
            record.result, record.detail = outcome.result, outcome.detail
            record.duration_ms = int(seconds * 10_000) / 10
            if not (self.plan and record.alias) or self.plan.route.would_deny or self._would_deny:
                self._annotate(record, outcome)
            worker.write_line(access_line(record))
            worker.totals.add(record)

    def _annotate(self, record: Record, outcome: Outcome) -> None:
        record.alias = record.alias or outcome.alias
        if self.plan:
            cause = self.plan.route.would_deny or self._would_deny
            notes = [
                None if record.alias else NO_ALIAS,
                f"would deny: {cause}" if cause else None,
                record.detail,
            ]
            record.detail = "; ".join(filter(None, notes))
