"""Holds requests to the alias's `rate-limit`, and to that of the import which they came by."""

import math
from typing import NamedTuple

from egress_proxy.connection.http.exchange import Exchange, Filter, Reply
from egress_proxy.connection.http.filters.buckets import Buckets
from egress_proxy.connection.http.filters.fair_share import number_of
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.model.aliases.rate import Share
from egress_proxy.model.results import Result


class Limit(NamedTuple):
    bucket: int
    share: Share
    caller: int  # 0 if only one namespace may call
    cause: str


class RateLimit(Filter):
    def __init__(self, buckets: Buckets, limits: list[Limit]) -> None:
        self._buckets, self._limits = buckets, limits

    def on_request(self, exchange: Exchange) -> Reply | None:
        for bucket, share, caller, cause in () if exchange.attempts else self._limits:
            if wait := self._buckets.take(bucket, share, caller):
                if bucket != (first := self._limits[0]).bucket:
                    self._buckets.take(first.bucket, first.share, tokens=-1)
                return Reply(Result.OVER_LIMIT, cause, status=429, retry_after=math.ceil(wait))
        return None


def make(site: Site) -> RateLimit | None:
    effective, facts, buckets = site.route.effective_alias, site.shared.facts, site.shared.buckets
    limits = [
        Limit(
            facts.buckets[alias.id],
            alias.rate_limit.share(facts.pod_count(facts.ramp_name or facts.ramp_of(effective))),
            number_of(site.namespace) if alias is effective and alias.allow_namespaces else 0,
            f"{alias.id} is at its egress-proxy/rate-limit, {alias.rate_limit}",
        )
        for alias in effective.bounding
        if alias.rate_limit and buckets
    ]
    return RateLimit(buckets, limits) if limits and buckets else None
