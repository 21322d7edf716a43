"""Gives a connection its Exchange, and keeps that one's users as the alias and the policy now have them."""

from functools import partial

from egress_proxy.connection.downstream import refuse
from egress_proxy.connection.downstream.detect import Detector
from egress_proxy.connection.http.exchange import Exchange
from egress_proxy.connection.http.http1 import Http1
from egress_proxy.connection.http.http1_pooled import PooledHttp1, Trial
from egress_proxy.connection.http.http2 import Http2
from egress_proxy.connection.http.names import Names
from egress_proxy.connection.relay.rewriter import Rewriter
from egress_proxy.connection.routing.bounds import Bounds
from egress_proxy.connection.routing.credentials import authoriser_of, has_moved, route_now
from egress_proxy.connection.steps import Steps
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import normalise
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.route import Route, Wire
from egress_proxy.model.routing import NOT_HTTP
from egress_proxy.report.access import Record
from egress_proxy.report.requests import RequestLog

_CLEAR_HTTP = Wire.HTTP, Wire.H2C


class Requests:
    """It stands for a connection that is not HTTP too, since a bound must then refuse that."""

    exchange: Exchange | None = None
    rewriter: Http1 | Http2 | None = None
    bounds: Bounds | None = None
    outdated = False  # the remote was shown a certificate that has since been replaced
    moved_to: Route | None = None  # where further requests belong, if that is another remote

    def __init__(self, steps: Steps, route: Route, record: Record, detector: Detector, port: int) -> None:
        self._steps, self._route, self._record = steps, route, record
        self._detector, self._port, self._wire = detector, port, detector.wire

    def read(
        self, client_tls: bool, alpn: str | None, pooled: bool = False, trial: Trial | None = None
    ) -> Rewriter:
        """The connection has turned out to be HTTP."""
        steps, route, detector = self._steps, self._route, self._detector
        name = normalise(detector.name or route.alias.long_names(steps.router.table.domains)[-1])
        names = Names(route, name, self._port, client_tls)
        exchange = self.exchange = Exchange(names, steps.totals.requests[self._record.alias or ""])
        if detector.wire is Wire.H2C:
            self.rewriter = Http2(exchange, detector.acknowledged)
        elif alpn == "h2":
            self.rewriter = Http2(exchange)
        else:
            self.rewriter = PooledHttp1(exchange, trial) if pooled else Http1(exchange)
        self._choose_log(exchange)
        return self.rewriter

    def follow_edits(self) -> None:
        """Raises Refusal, as `hold_to_alias` does."""
        if self.exchange:
            self._choose_log(self.exchange)
        self.hold_to_alias(edited=True)

    def fall_back(self, route: Route) -> None:
        self._route = route
        if self.exchange and isinstance(self.rewriter, PooledHttp1):
            self.rewriter.readdress(partial(self.exchange.names.fall_back, route))

    def _choose_log(self, exchange: Exchange) -> None:
        route, record = self._route, self._record
        namespaces = route.alias.namespace, route.origin.id.namespace, record.caller_namespace or ""
        logs = self._steps.router.logs_requests(*namespaces)
        exchange.log = RequestLog(record, self._steps.write_line) if logs else None

    def hold_to_alias(self, edited: bool) -> None:
        """Raises Refusal if the connection carries what the alias's Secrets or bounds do not allow."""
        router, route = self._steps.router, self._route
        if edited or route.credentials or route.target.client_cert:
            self._hold_to_secrets(router.facts, edited)
        if router.bounded(route.alias, route.origin.id):
            self._hold_to_bounds(router.facts)

    def _hold_to_secrets(self, facts: Facts, edited: bool) -> None:
        route, http = self._route, self.rewriter
        now = route_now(facts, route, self._port, self._wire) if edited else route
        if now and now.credentials and not http:
            raise Refusal(Result.DENIED, *NOT_HTTP)
        if now and http and (self.moved_to or (edited and has_moved(route, now))):
            self.moved_to, self.outdated = now, isinstance(http, Http2)
            return http.move()
        self.outdated = (now and now.target.client_cert) != route.target.client_cert
        if http:
            http.authorise_with(authoriser_of(self._steps.router, now, route.origin.preserve_host))

    def arrive(self, route: Route) -> None:
        """An HTTP/1 client's next request is about to go to `route`, which may be out of date already."""
        assert self.exchange
        self._route, self.moved_to, names = route, None, self.exchange.names
        self.exchange.names = Names(route, names.dialled, self._port, self._wire is Wire.TLS)
        self.hold_to_alias(edited=True)

    def _hold_to_bounds(self, facts: Facts) -> None:
        bounds = self.bounds = self.bounds or Bounds(facts, self._steps.buckets, self._route)
        if not self.exchange:
            return bounds.check_opaque()
        self.exchange.check = bounds.check
        if isinstance(self.rewriter, Http1) and (request := self.rewriter.upgrade):
            bounds.check_upgraded(request)

    def close(self, outcome: Outcome, told: bool) -> Outcome:
        """Ends the requests that are open. `told`: the client was sent an error. Returns what to log."""
        if not self.rewriter and self._detector.wire not in _CLEAR_HTTP:
            return outcome
        status = refuse.status_for(outcome) if told else 0
        if isinstance(self.rewriter, Http2) and outcome.status != 502:
            status = 0  # a GOAWAY answers no stream
        elif not self.rewriter:
            self.read(False, None).up(bytes(self._detector.data))  # it never left, but it counts
        assert self.exchange and self.rewriter
        self.exchange.on_close(outcome.result, status)
        self._record.requests = self.exchange.count
        self.rewriter.release()
        if (failed := self.exchange.failure) and outcome.result is Result.OK:
            return outcome._replace(result=failed.result, detail=failed.detail)
        return outcome
