"""Holds requests to the alias's `rate-limit`."""

import math

from egress_proxy.connection.http.exchange import Exchange, Filter, Reply
from egress_proxy.connection.http.filters.buckets import Buckets
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.model.aliases.rate import Share
from egress_proxy.model.results import Result


class RateLimit(Filter):
    def __init__(self, buckets: Buckets, bucket: int, share: Share, cause: str) -> None:
        self._buckets, self._bucket, self._share, self._cause = buckets, bucket, share, cause

    def on_request(self, exchange: Exchange) -> Reply | None:
        if not exchange.attempts and (wait := self._buckets.take(self._bucket, self._share)):
            return Reply(Result.OVER_LIMIT, self._cause, status=429, retry_after=math.ceil(wait))
        return None


def make(site: Site) -> RateLimit | None:
    alias, facts, buckets = site.route.effective_alias, site.shared.facts, site.shared.buckets
    if not (alias.rate_limit and buckets):
        return None
    cause = f"{alias.id} is at its egress-proxy/rate-limit, {alias.rate_limit}"
    return RateLimit(buckets, facts.buckets[alias.id], alias.rate_limit.share(facts.ramp_count), cause)
