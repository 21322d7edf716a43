"""`split` and `fail-over-on`: which of the alias's hosts a request goes to, and which it tries next."""

import random

from egress_proxy.connection.http.codec.message import Response
from egress_proxy.connection.http.exchange import Exchange, Filter, Retry
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.model.routing.route import draw_for


class Hosts(Filter):
    def __init__(self, site: Site) -> None:
        self._route, self._shared = site.route, site.shared
        self._statuses = site.route.effective_alias.fail_over_on
        self.retries = bool(self._statuses)

    def on_request(self, exchange: Exchange) -> None:
        route, shared = self._route, self._shared
        left = [each for each in exchange.order if each == route.target or each in route.fallbacks]
        if not left:  # its first attempt, or the alias has been edited since
            draw = draw_for(exchange.client.record.connection) if exchange.stream else random.randrange(100)
            left = shared.unreachable.order(route.order(draw))
            left.sort(key=lambda each: shared.health.passes_over(each, exchange.repeatable))
            shared.health.trying(left[0], exchange.started)
        exchange.order = left
        if not exchange.pinned:
            exchange.target = left[0]

    def on_response(self, exchange: Exchange, response: Response) -> Retry | None:
        if response.status in self._statuses:
            return self.failed(exchange)
        if self._statuses and response.status >= 200:
            self._shared.health.served(exchange.target, exchange.started)
        return None

    def failed(self, exchange: Exchange) -> Retry | None:
        """None if this was its last host, or it cannot be sent again."""
        self._shared.health.failed(exchange.target)
        left = [each for each in exchange.order if each != exchange.target]
        if not (left and exchange.repeatable):
            return None
        exchange.order, exchange.pinned = left, False
        return Retry()


def make(site: Site) -> Hosts | None:
    alias = site.route.effective_alias
    return Hosts(site) if site.route.fallbacks and (alias.split or alias.fail_over_on) else None
