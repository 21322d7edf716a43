"""`timeout`: the longest wait for a response's head, from the end of its request."""

from typing import Protocol, cast

from egress_proxy.connection.http.exchange import Exchange, Filter, Reply, Retry
from egress_proxy.connection.http.filters import hosts
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.connection.io.timers import Pending
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.model.results import Result

# A request's last byte passes unseen, so we look for it this often in each period. The 504 is that much late.
LOOKS = 20
SHORTEST_LOOK = 0.01  # seconds


class Sender(Protocol):
    flow: Flow
    needs_attention: bool

    def has_sent(self, exchange: Exchange) -> bool: ...
    def abandon(self, exchange: Exchange, verdict: Reply | Retry) -> None: ...


class Timeout(Filter):
    def __init__(self, seconds: float, fail_over: hosts.Hosts | None) -> None:
        self.seconds, self.fail_over = seconds, fail_over
        cause = f"no response within egress-proxy/timeout, {seconds:g}s"
        self.reply = Reply(Result.TIMEOUT, cause, status=504, sentence="The remote did not answer in time.")
        self.watches: dict[Exchange, Watch] = {}

    def on_request(self, exchange: Exchange) -> None:
        self.on_end(exchange, Result.OK)  # of an earlier attempt
        self.watches[exchange] = Watch(self, exchange)

    def on_end(self, exchange: Exchange, result: Result) -> None:
        if watch := self.watches.pop(exchange, None):
            watch.timer.pop(watch, None)


class Watch:
    """Of one attempt. It is its own timer's callback."""

    timer: Pending

    def __init__(self, timeout: Timeout, exchange: Exchange) -> None:
        self._timeout, self._exchange, self._attempt = timeout, exchange, exchange.attempts
        self._sender, self._sent = cast(Sender, exchange.client), False
        self._wait()

    def _wait(self) -> None:
        seconds = self._timeout.seconds if self._sent else max(self._timeout.seconds / LOOKS, SHORTEST_LOOK)
        self.timer = self._sender.flow.poller.timers.start(seconds, self)

    def __call__(self) -> None:
        timeout, exchange, sender = self._timeout, self._exchange, self._sender
        if exchange.status or exchange.ended or exchange.attempts != self._attempt or sender.flow.ending:
            return timeout.on_end(exchange, Result.OK)
        was_sent, self._sent = self._sent, sender.has_sent(exchange)
        if not (was_sent and self._sent):
            return self._wait()
        timeout.on_end(exchange, Result.OK)
        sender.abandon(exchange, (timeout.fail_over and timeout.fail_over.failed(exchange)) or timeout.reply)
        sender.needs_attention = True
        sender.flow.attend_soon()


def make(site: Site) -> Timeout | None:
    alias = site.route.effective_alias
    if not alias.timeout or site.shared.rehearsal:
        return None
    return Timeout(alias.timeout, hosts.make(site) if alias.fail_over_on else None)
