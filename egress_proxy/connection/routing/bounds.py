"""Holds one connection to its alias's `allow-requests` and `rate-limit`, as they stand at each request."""

import math
from itertools import product

from egress_proxy.connection.http.message import FieldNames, Request
from egress_proxy.connection.routing.buckets import Buckets
from egress_proxy.model.access import enforced
from egress_proxy.model.alias import Alias
from egress_proxy.model.facts import Facts
from egress_proxy.model.rate import Share
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.model.route import Route
from egress_proxy.model.routing import UNREADABLE
from egress_proxy.model.rules import forbids


def _spellings(name: bytes) -> list[bytes]:
    """CGI and its heirs read _ as -, and PHP . too."""
    first, *rest = name.split(b"-")
    choices = ([joint + word for joint in (b"-", b"_", b".")] for word in rest)
    return [first + b"".join(ends) for ends in product(*choices)]


_OVERRIDING = b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url"
_OVERRIDES = FieldNames([spelling for name in _OVERRIDING.split() for spelling in _spellings(name)])
_OVERRIDDEN = Reason("a header overrides the request's method or path", "send it without that header")


class Bounds:
    def __init__(self, facts: Facts, buckets: Buckets, route: Route) -> None:
        self._facts, self._buckets, self._route = facts, buckets, route
        self.would_deny: Reason | None = None  # the first thing that only `enforcement: report` let through
        self._version = -1  # of the facts that these four were read from
        self._origin, self._bucket = route.origin, 0
        self._share: Share | None = None
        self._shows_paths = False

    def check(self, request: Request) -> None:
        """Raises Refusal. The rules come first, so that a denied request spends no token."""
        if self._version != self._facts.version:
            self._read_settings()
        origin = self._origin
        self._check_rules(origin, request)
        if self._share and (wait := self._buckets.take(self._bucket, self._share)):
            cause = f"{origin.id} is at its egress-proxy/rate-limit, {origin.rate_limit}"
            raise Refusal(Result.OVER_LIMIT, cause, status=429, retry_after=math.ceil(wait))

    def check_opaque(self) -> None:
        """For a connection in which the ramp sees no requests. Raises Refusal."""
        self._deny(UNREADABLE)

    def check_upgraded(self, request: Request) -> None:
        """It lasts for as long as the rules allow the request that began it. Raises Refusal."""
        table = self._facts.table
        if origin := table.get(self._route.origin.id):
            self._check_rules(table.get(table.imported(origin) or origin.id) or origin, request)

    def _check_rules(self, origin: Alias, request: Request) -> None:
        if rules := origin.allow_requests:
            if request.has(_OVERRIDES):
                self._deny(_OVERRIDDEN)
            elif cause := forbids(rules, request.method, request.path, self._shows_paths):
                self._deny(cause)

    def _read_settings(self) -> None:
        """An edit that spoils the alias may have spoilt a bound, and must not lift it."""
        table = self._facts.table
        alias, origin = table.get(self._route.alias), table.get(self._route.origin.id)
        if not alias or not origin:
            raise Refusal(Result.DENIED, "the alias was deleted", status=403)
        try:
            table.origin(alias)
            origin = table.origin(origin)  # it may have become an import
        except Refusal as refusal:
            raise Refusal(Result.BAD_ALIAS, refusal.detail, status=502) from None
        self._origin, self._share, self._version = origin, None, self._facts.version
        self._shows_paths = self._facts.policy.logs_requests(alias.id.namespace, origin.id.namespace)
        if rate := origin.rate_limit:
            self._bucket, self._share = self._facts.buckets[origin.id], rate.share(self._facts.ramp_count)

    def _deny(self, cause: Reason) -> None:
        facts, route = self._facts, self._route
        if route.origin.secrets or enforced(facts, facts.table.get(route.alias) or route.origin):
            raise Refusal(Result.DENIED, *cause, status=403)
        self.would_deny = self.would_deny or cause
