"""Asks the clients of an alias that is moving to another ramp to connect again, and so to follow DNS."""

import math

from egress_proxy.connection.http.exchange import Exchange, Filter
from egress_proxy.connection.http.filters.site import Site

STAY = 5.0  # seconds for each connection. DNS may lead it back here for a while, and a handshake is dear.


class Leaving(Filter):
    def on_request(self, exchange: Exchange) -> None:
        client = exchange.client
        client.leave_at = client.leave_at or exchange.started + STAY
        if exchange.started >= client.leave_at:
            client.leave_at = math.inf
            client.wind_down()


def make(site: Site) -> Leaving | None:
    return Leaving() if site.shared.facts.is_leaving(site.route.effective_alias.id.namespace) else None
