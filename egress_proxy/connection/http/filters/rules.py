"""Holds requests to the alias's `allow-requests`, and to those of the import which they came by."""

from itertools import product

from egress_proxy.connection.http.codec.message import FieldNames
from egress_proxy.connection.http.exchange import Exchange, Filter, Reply
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.model.aliases.rules import forbids
from egress_proxy.model.results import Reason, Result
from egress_proxy.model.routing.access import enforced


def _spellings(name: bytes) -> list[bytes]:
    """CGI and its heirs read _ as -, and PHP . too."""
    first, *rest = name.split(b"-")
    choices = ([joint + word for joint in (b"-", b"_", b".")] for word in rest)
    return [first + b"".join(ends) for ends in product(*choices)]


_OVERRIDING = b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url"
_OVERRIDES = FieldNames([spelling for name in _OVERRIDING.split() for spelling in _spellings(name)])
_OVERRIDDEN = Reason("a header overrides the request's method or path", "send it without that header")


class RequestRules(Filter):
    def __init__(self, site: Site) -> None:
        facts, route = site.shared.facts, site.route
        self._bounding = [each for each in route.effective_alias.bounding if each.allow_requests]
        self._enforced = enforced(facts, route.effective_alias)
        namespaces = route.alias.namespace, route.effective_alias.id.namespace
        self._shows_paths = site.shared.rehearsal or facts.policy.logs_requests(*namespaces)

    def on_request(self, exchange: Exchange) -> Reply | None:
        request = exchange.request
        cause = _OVERRIDDEN if request.has(_OVERRIDES) else None
        for alias in () if cause else self._bounding:
            if cause := forbids(alias.allow_requests, request.method, request.path, self._shows_paths):
                if len(self._bounding) > 1:  # the other may allow it already
                    cause = cause._replace(cause=f"{alias.id}: {cause.cause}")
                break
        if cause and self._enforced:
            return Reply(Result.DENIED, str(cause), status=403, reason=cause)
        if cause:
            exchange.client.would_deny = exchange.client.would_deny or cause
        return None


def make(site: Site) -> RequestRules | None:
    has_rules = any(each.allow_requests for each in site.route.effective_alias.bounding)
    return RequestRules(site) if has_rules else None
