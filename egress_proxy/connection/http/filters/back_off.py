"""`back-off`: once the remote has said when to come back, the ramp says that for it until then."""

import math
import time
from email.utils import mktime_tz, parsedate_tz

from egress_proxy.connection.http.codec.message import FieldNames, Response
from egress_proxy.connection.http.exchange import Exchange, Filter, Reply
from egress_proxy.connection.http.filters.buckets import Buckets
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.results import Result

LONGEST = 300.0  # seconds; a remote's mistake must not close the alias for a day

_RETRY_AFTER = FieldNames([b"retry-after"])
_SENTENCE = "The remote has asked its callers to wait."


class BackOff(Filter):
    def __init__(self, buckets: Buckets, bucket: int, alias: Alias) -> None:
        self._buckets, self._bucket, self._alias = buckets, bucket, alias

    def on_request(self, exchange: Exchange) -> Reply | None:
        left, status = self._buckets.paused(self._bucket)
        if left <= 0 or exchange.attempts:
            return None
        cause = f"{self._alias.id} has egress-proxy/back-off, and its remote answered {status}"
        return Reply(Result.OVER_LIMIT, cause, status=status, retry_after=math.ceil(left), sentence=_SENTENCE)

    def on_response(self, exchange: Exchange, response: Response) -> None:
        if response.status not in (429, 503):
            return
        another_may_serve = response.status in self._alias.fail_over_on and len(exchange.order) > 1
        seconds = min(retry_after(response.values(_RETRY_AFTER).decode("latin-1").strip()), LONGEST)
        if not another_may_serve and seconds > max(self._buckets.paused(self._bucket)[0], 0):
            self._buckets.pause(self._bucket, seconds, response.status)


def retry_after(text: str) -> float:
    """Seconds from now, or 0 if it is neither a number nor a date (RFC 9110, 10.2.3)."""
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return float(text)
    try:
        date = parsedate_tz(text[:64])
        return mktime_tz(date) - time.time() if date else 0
    except (ValueError, OverflowError):
        return 0


def make(site: Site) -> BackOff | None:
    alias, shared = site.route.effective_alias, site.shared
    if not (alias.back_off and shared.buckets):
        return None
    return BackOff(shared.buckets, shared.facts.buckets[alias.id], alias)
