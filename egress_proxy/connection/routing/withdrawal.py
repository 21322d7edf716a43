"""Holds open connections to a change: whoever could no longer open one does not keep it."""

from egress_proxy.connection.routing.router import Router
from egress_proxy.model.aliases.alias import Mode
from egress_proxy.model.callers import Caller, Scope
from egress_proxy.model.facts import Facts
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.model.routing.access import check_ramp, enforced
from egress_proxy.model.routing.lookup import (
    NOT_HTTP,
    UNREADABLE,
    inspects_requests,
    present_route,
    withdrawn,
)
from egress_proxy.model.routing.route import Route, Wire
from egress_proxy.report.access import Record


class AccessRecheck:
    """One round of judging, in which the connections of a scope to a route share a verdict."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._verdicts: dict[tuple[Scope | None, int], Reason | None] = {}
        self._routes: list[Route] = []  # kept, so that no id in a key is given to another

    def objection(self, caller: Caller | None, route: Route, record: Record) -> tuple[Result, Reason] | None:
        """`caller` and `route` are as they were when the connection opened. May raise Refusal instead."""
        router = self._router
        now = router.caller_at(record.caller_address)
        if caller and caller.pod and not (now and now.pod):
            now = caller  # its Pod is going
        elif caller and now and now.scope.namespace != caller.scope.namespace:
            return Result.DENIED, Reason(f"the address now belongs to {now.scope.namespace}")
        if not now and router.facts.identifies:
            return Result.UNKNOWN_CALLER, Reason("its range is not in the policy's callers")
        scope = now.scope if now else None
        if (key := (scope, id(route))) not in self._verdicts:
            self._routes.append(route)
            self._verdicts[key] = withdrawn(router.facts, scope, route)
        if cause := self._verdicts[key]:
            return Result.DENIED, cause
        check_ramp(router.facts, route.effective_alias.id.namespace)
        address = record.remote_address
        if address and (cause := router.guard.objection(route.target, address)):
            return Result.ADDRESS_DENIED, cause
        return None


def check_secrets(facts: Facts, route: Route, port: int, wire: Wire) -> Route | None:
    """What `route` has become, if a Secret has a say in it. Raises Refusal if that no longer allows it."""
    alias = facts.table.get(route.alias)
    if not alias or not (
        route.effective_alias.secrets or alias.secrets or facts.table.followed(alias).secrets
    ):
        return None
    effective = facts.table.effective_alias(alias)  # a mistake in the Service may have cost it an annotation
    if not route.target.tls and route.effective_alias.mode is Mode.REENCRYPT:
        return None  # one of also-hosts, for which the client speaks for itself
    if effective.mode is not Mode.REENCRYPT:
        return None  # such an alias has no Secret
    if effective.id != route.effective_alias.id or not route.target.tls:
        raise Refusal(Result.DENIED, "the alias has another origin or mode now, and a Secret")
    return present_route(facts, alias, port, wire)


def check_unread(facts: Facts, route: Route, now: Route | None) -> Reason | None:
    """For a connection in which the ramp sees no requests. Raises Refusal, or returns what it would deny."""
    if now and now.credentials:
        raise Refusal(Result.DENIED, *NOT_HTTP)
    if not inspects_requests(facts, route.alias, route.effective_alias.id):
        return None
    if route.effective_alias.secrets or enforced(
        facts, facts.table.get(route.alias) or route.effective_alias
    ):
        raise Refusal(Result.DENIED, *UNREADABLE)
    return UNREADABLE
