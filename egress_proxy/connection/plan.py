"""All that follows from a caller, a name, a port and an opening. It is worked out once, and kept."""

from dataclasses import replace
from functools import cached_property, partial

from egress_proxy.connection.http.exchange import Chain, Exchange, Filter, Reply
from egress_proxy.connection.http.filters.chain import filters_for
from egress_proxy.connection.http.filters.log import Log
from egress_proxy.connection.http.filters.site import Shared, Site
from egress_proxy.connection.http.session import NOWHERE
from egress_proxy.connection.routing.router import Router
from egress_proxy.connection.upstream.pool import Destination
from egress_proxy.model.callers import Scope
from egress_proxy.model.names import normalise
from egress_proxy.model.real_names import Subject
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.lookup import inspects_requests
from egress_proxy.model.routing.route import Route, Wire
from egress_proxy.report.totals import Totals

REMEMBERED = 16384  # plans

# The last says that the client sent an https URL, and left its TLS to us.
Key = tuple[Scope | None, str | None, int, Wire, bool]


class Plan:
    def __init__(self, plans: "Plans", key: Key) -> None:
        """Raises Refusal."""
        self._plans, self.key = plans, key
        scope, name, self.port, self.wire, https_url = key
        route = plans.router.route(scope, name, self.port, self.wire)
        self.targets = [route.target, *route.fallbacks]
        if https_url:
            self.targets = [each._replace(tls=True) for each in self.targets]
            route = replace(route, target=self.targets[0], fallbacks=tuple(self.targets[1:]))
        self.route: Route = route
        self.leaf: Subject = route.real_name or route.alias
        self.splits = bool(route.effective_alias.split)
        self.log_fields = route.label, route.mode, route.remote
        self.needs_http = route.effective_alias.inspects_requests or bool(route.credentials)

    @cached_property
    def chain(self) -> Chain:
        plans, route, (scope, name, port, wire, https_url) = self._plans, self.route, self.key
        name = normalise(name or route.alias.long_names(plans.router.table.domains)[-1])
        tls, namespace = wire is Wire.TLS, scope.namespace if scope else ""
        checks_host = https_url or not tls or bool(route.real_name)
        site = Site(plans.shared, route, namespace, name, port, tls, checks_host)
        still_routed = partial(_still_routed, plans, self.key, route)
        where = Destination(self.targets, route.effective_alias.pool, (route.alias, port, tls), still_routed)
        return Chain(filters_for(site), where, plans.totals.requests[route.label or ""], namespace)

    def expire(self) -> None:
        if chain := self.__dict__.get("chain"):
            chain.stale = True


def _still_routed(plans: "Plans", key: Key, route: Route) -> bool:
    """Whether such a client would get this route now, with every setting the same."""
    try:
        return plans[key].route == route and bool(key[0]) == plans.router.identifies
    except Refusal:
        return False


class _Refuse(Filter):
    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    def on_request(self, exchange: Exchange) -> Reply:
        return self._reply


class Plans(dict[Key, Plan]):
    """Looking one up raises Refusal if there can be none."""

    def __init__(self, router: Router, shared: Shared, totals: Totals) -> None:
        self.router, self.shared, self.totals = router, shared, totals
        router.dependants.append(self._forget)

    def __missing__(self, key: Key) -> Plan:
        if len(self) >= REMEMBERED:
            self._forget()
        plan = self[key] = Plan(self, key)
        return plan

    def _forget(self) -> None:
        for plan in self.values():
            plan.expire()
        self.clear()
        self.shared.prepared.clear()

    def successor(self, old: Plan) -> Plan:
        """For the next request of an open connection. Raises Refusal.

        An edit that spoils the alias may have spoilt a bound, and must not lift it. Where there is neither
        bound nor key the old plan serves on, since whether the caller keeps its access is judged apart.
        """
        facts, route = self.router.facts, old.route
        try:
            new = self[old.key]
            if new.route.alias == route.alias and new.route.target.tls >= route.target.tls:
                return new
            refusal = Refusal(Result.BAD_ALIAS, "the alias has another mode now")
        except Refusal as error:
            refusal = error.detached()
        if refusal.result in (Result.WRONG_RAMP, Result.UNCONFIRMED_CALLER):  # a new connection may do
            raise refusal
        alias, before = facts.table.get(route.alias), route.effective_alias
        keyed = before.secrets or (alias and facts.table.followed(alias).secrets)
        if not (keyed or before.inspects_requests or inspects_requests(facts, route.alias, before.id)):
            return old
        if refusal.result is Result.BAD_ALIAS:
            raise Refusal(Result.BAD_ALIAS, refusal.detail, status=502)
        raise Refusal(Result.DENIED, refusal.detail if alias else "the alias was deleted", status=403)

    def refusing(self, refusal: Refusal, alias: str | None, namespace: str | None) -> Chain:
        """For a request that has no plan. It is counted and logged as any other."""
        namespaces = (alias or "").partition("/")[0], namespace or ""
        log = [Log(self.shared.write_line)] if self.router.facts.policy.logs_requests(*namespaces) else []
        chain = Chain(
            [*log, _Refuse(refusal.outcome)], NOWHERE, self.totals.requests[alias or ""], namespace or ""
        )
        chain.stale = True
        return chain
