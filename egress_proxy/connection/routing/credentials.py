"""Holds an open connection to its alias's Secrets: a key goes only to the alias's present remote."""

from egress_proxy.connection.http.credentials import Authoriser
from egress_proxy.connection.routing.router import Router
from egress_proxy.model.alias import Mode
from egress_proxy.model.facts import Facts
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.route import Route, Wire
from egress_proxy.model.routing import present_route
from egress_proxy.model.secrets import SecretId


def route_now(facts: Facts, route: Route, port: int, wire: Wire) -> Route | None:
    """What `route` has become since an edit; None if no Secret has a say in it. Raises Refusal."""
    alias = facts.table.get(route.alias)
    origin = alias and facts.table.get(facts.table.imported(alias) or alias.id)
    if not alias or not (route.origin.secrets or alias.secrets or (origin and origin.secrets)):
        return None
    origin = facts.table.origin(alias)  # a mistake in the Service may have cost it an annotation
    if not route.target.tls and route.origin.mode is Mode.REENCRYPT:
        return None  # one of also-hosts, for which the client speaks for itself
    if origin.mode is not Mode.REENCRYPT:
        return None  # such an alias has no Secret
    if origin.id != route.origin.id or not route.target.tls:
        raise Refusal(Result.DENIED, "the alias has another origin or mode now, and a Secret")
    return present_route(facts, alias, port, wire)


def has_moved(route: Route, now: Route) -> bool:
    """Whether the connection's remote is none of the alias's, or was verified by other roots."""
    target = route.target._replace(client_cert=now.target.client_cert)
    return target != now.target and target not in now.fallbacks


def authoriser_of(router: Router, now: Route | None, preserves_host: bool) -> Authoriser | None:
    if not now or not now.credentials:
        return None
    secret = router.facts.secrets[SecretId(now.origin.id.namespace, now.origin.credentials or "")]
    return router.authoriser(now.credentials, secret.patterns(now.target.port) if preserves_host else None)
