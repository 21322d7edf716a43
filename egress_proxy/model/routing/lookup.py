"""Which name routes where."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from egress_proxy.model.aliases.alias import Alias, Mode, Protocol
from egress_proxy.model.callers import Scope
from egress_proxy.model.facts import Facts, takes_login
from egress_proxy.model.names import AliasId, is_host_name, normalise, parse_long_name, patterns_for, quote
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.model.routing.access import check_ramp, claimants, contenders, denial, enforced, intercepted
from egress_proxy.model.routing.other_hosts import other_host
from egress_proxy.model.routing.route import WEB_PORTS, Route, Wire
from egress_proxy.model.routing.target import Target
from egress_proxy.model.secrets.credentials import Auth

UNREADABLE = Reason(
    "the alias has settings for requests, and the ramp cannot read this connection as HTTP",
    "send HTTP; TLS is read only with egress-proxy/mode reencrypt, on a port whose appProtocol is https",
)
BLOCKED = Reason("the Pod is blocked", "remove its annotation egress-proxy/blocked")
UNCONFIRMED = Reason(
    "the API server is away and this address has been quiet, so it may be another Pod's now",
    "an alias with a Secret serves it again when the API server is back",
)
NOT_POSTGRESQL = Reason(
    "the alias has a PostgreSQL login, and this connection is not PostgreSQL",
    "give the port the appProtocol postgresql",
)
NOT_HTTP = Reason(
    "the alias has credentials, and the ramp cannot read this connection as HTTP",
    "send HTTP; it is read only on a port with an HTTP appProtocol or none",
)


def claimed_protocol(facts: Facts, scope: Scope | None, port: int) -> Protocol | None:
    """What a client that sends no name to `port` would speak; None if it would be refused."""
    try:
        return find_route(facts, scope, None, port, Wire.RAW).protocol or (
            Protocol.HTTP if port in WEB_PORTS else Protocol.OPAQUE
        )
    except Refusal:
        # A client that awaits a greeting would wait in vain, and be logged as a timeout.
        ports = [alias.port(port) for alias in claimants(facts, port, scope.namespace if scope else None)]
        spoken = {each.protocol if each else None for each in ports}
        return spoken.pop() if spoken and all(p and p.server_speaks_first for p in spoken) else None


def sole_claim(facts: Facts, scope: Scope | None, port: int) -> Route | None:
    """The route of a nameless client, if it passes through and the caller has no other alias on the port."""
    try:
        route = find_route(facts, scope, None, port, Wire.RAW)
    except Refusal:
        return None
    shared = not scope and len(facts.table.listing(port, None)) > 1  # with no identity, all are its own
    return None if route.target.tls or shared else route


def find_route(facts: Facts, scope: Scope | None, name: str | None, port: int, wire: Wire) -> Route:
    """Decides for a client that sent `name`, or no name, to `port`. Raises Refusal.

    `scope` is None where callers have no identity.
    """
    table = facts.table
    if scope and scope.blocked:
        raise Refusal(Result.DENIED, *BLOCKED)
    if name is None:
        rivals = claimants(facts, port, scope.namespace if scope else None)
        if not (claimant := _only(rivals, Result.NO_NAME, f"claim port {port}")):
            raise Refusal(Result.NO_NAME, f"the client sent no name, and no alias claims port {port}")
        if others := contenders(facts, claimant, port, scope):
            clash = f"{claimant.id} claims port {port}, which {others[0].id} lists too"
            raise Refusal(Result.NO_NAME, f"the client sent no name, and {clash}", "give one another port")
        return _through(facts, scope, claimant, port, wire)

    name = normalise(name)
    if alias_id := parse_long_name(name, table.domains):
        if alias := table.get(alias_id):
            return _through(facts, scope, alias, port, wire)
    elif alias := _intercepting(facts, scope, name, port):
        return _intercepted(facts, _through(facts, scope, alias, port, wire), alias)
    elif alias := _by_real_name(facts, scope, name, port):
        return _through(facts, scope, alias, port, wire, real_name=name)
    elif route := _unaliased(facts, scope, name, port):
        return route
    elif alias := _by_short_name(facts, scope, name):
        route = _through(facts, scope, alias, port, wire)
        if wire is Wire.TLS and route.mode is Mode.REENCRYPT:
            full = alias.id.long_names(table.domains)[-1]
            reason = Reason(f"no certificate may be issued for {name}", f"dial {full}")
            raise Refusal(Result.SHORT_NAME, *reason, alias=str(alias.id))
        return route
    elif scope and (closed := next(_passing(facts, scope, name), None)):
        return _through(facts, scope, closed[1][0], port, wire, real_name=name)
    elif scope and (alias := next(filter(None, map(table.any_passing, _patterns(name))), None)):
        cause = Reason(f"{name} passes only for other namespaces", "add, import or link an alias for it")
        return _through(facts, scope, alias, port, wire, real_name=name, cause=cause)
    raise Refusal(Result.UNKNOWN_ALIAS, f"no alias is named {quote(name)}")


def _intercepting(facts: Facts, scope: Scope | None, name: str, port: int) -> Alias | None:
    """Two aliases may have different keys for one host, so a caller of both must link one."""
    table = facts.table
    if not (found := table.intercepting(name)):
        return None
    if scope:
        found = [alias for host, alias in intercepted(facts, scope.namespace) if host == name]
    on_port = [alias for alias in found if table.followed(alias).port(port)]
    if not on_port:
        return None if not found or _by_real_name(facts, scope, name, port) else found[0]
    linked = [alias for alias in on_port if scope and alias.id in (scope.links or ())]
    return _only(linked or on_port, Result.UNKNOWN_ALIAS, f"intercept {name}")


def _intercepted(facts: Facts, route: Route, alias: Alias) -> Route:
    if not (real_name := facts.real_name(alias)):
        cause = f"{route.effective_alias.real_name} has no root yet"
        raise Refusal(Result.NO_CERTIFICATE, cause, "the alias's status says why", alias=str(alias.id))
    return replace(route, real_name=real_name, hosts=frozenset())


def _unaliased(facts: Facts, scope: Scope | None, name: str, port: int) -> Route | None:
    """Routes a host with no alias. Others' private aliases are ignored, or they could block it."""
    if not scope or not facts.policy.reports_other_hosts(scope.namespace):
        return None
    short = _by_short_name(facts, scope, name)
    if short and not denial(facts, scope._replace(links=None), short):
        return None
    return None if any(_passing(facts, scope, name)) else other_host(facts, scope, name, port)


def withdrawn(facts: Facts, scope: Scope | None, route: Route) -> Reason | None:
    """Why a connection that was let through would now be denied. Other edits leave it alone."""
    if scope and scope.blocked:
        return BLOCKED
    if not route.label:  # it goes on if the host has been given an alias
        try:
            find_route(facts, scope, route.target.host, route.target.port, Wire.RAW)
        except Refusal as refusal:
            return refusal.reason
        return None
    alias, effective = facts.table.get(route.alias), facts.table.get(route.effective_alias.id)
    if not alias or not effective:
        return Reason("the alias was deleted")
    if route.real_name and facts.real_name(alias) != route.real_name:
        return Reason(f"{route.real_name.host} is no longer intercepted under that root")
    if not (enforced(facts, alias) or enforced(facts, effective) or route.effective_alias.secrets):
        return None
    as_routed = replace(
        alias,
        target=route.effective_alias.id.long_names(())[0] if effective is not alias else route.target.host,
    )
    return denial(facts, scope, as_routed) or _forbidden_host(facts, route)


def present_route(facts: Facts, alias: Alias, dialled: int, wire: Wire) -> Route:
    """Where the alias leads now, for a caller that has been authorised already. Raises Refusal."""
    route = _route(facts, alias, dialled, wire, None)
    if enforced(facts, alias) and (cause := _forbidden_host(facts, route)):
        raise Refusal(Result.DENIED, *cause)
    return route


def inspects_requests(facts: Facts, alias_id: AliasId, effective_id: AliasId) -> bool:
    """Whether a connection with that route is held to bounds now, whatever held when it opened."""
    alias, effective = facts.table.get(alias_id), facts.table.get(effective_id)
    imported = effective and facts.table.get(facts.table.imported(effective) or effective.id)
    return any(each and each.inspects_requests for each in (alias, effective, imported))


def _unreadable(route: Route, wire: Wire) -> Reason | None:
    """Refuses a connection that must be HTTP and plainly is not. ALPN may yet rule out others."""
    readable = _is_readable(route.protocol, wire) and (route.target.tls or wire is not Wire.TLS)
    return UNREADABLE if route.effective_alias.inspects_requests and not readable else None


def _is_readable(protocol: Protocol | None, wire: Wire) -> bool:
    return wire in (Wire.HTTP, Wire.H2C) or (wire is Wire.TLS and protocol in (None, Protocol.HTTP))


def _patterns(name: str) -> Iterable[str]:
    """A wildcard must not match what is no name at all: that text would go on to DNS and into Host."""
    return patterns_for(name) if is_host_name(name) else [name] if "*" not in name else []


def _passing(facts: Facts, scope: Scope | None, name: str) -> Iterator[tuple[str, list[Alias]]]:
    """Each pattern that covers `name`, the most exact first, with the caller's aliases that list it.

    The ones that it links come first, since it asked for those.
    """
    linked = defaultdict(list)
    for alias in filter(None, map(facts.table.get, (scope and scope.links) or ())):
        for pattern in alias.real_names:
            linked[pattern].append(alias)
    for pattern in _patterns(name):
        if found := linked[pattern] + facts.table.passing(pattern, scope.namespace if scope else None):
            yield pattern, found


def _by_real_name(facts: Facts, scope: Scope | None, name: str, port: int) -> Alias | None:
    """The most exact match that will work, or else one that will be refused with its reason."""
    fallback = None
    for pattern, found in _passing(facts, scope, name):
        usable = []
        for alias in (alias for alias in found if not denial(facts, scope, alias)):
            fallback = fallback or alias
            if _works_here(facts, alias, port):
                if scope:
                    return alias
                usable.append(alias)
        if usable:
            return _only(usable, Result.UNKNOWN_ALIAS, f"pass {pattern}")
    return fallback


def _works_here(facts: Facts, alias: Alias, port: int) -> bool:
    if facts.problem(alias):
        return False
    effective = facts.table.effective_alias(alias)
    return bool(effective.port(port)) and facts.serves(facts.ramp_name, effective.id.namespace)


def _by_short_name(facts: Facts, scope: Scope | None, name: str) -> Alias | None:
    match name.split("."):
        case [service, namespace]:
            return facts.table.get(AliasId(namespace, service))
        case [service] if scope:
            return facts.table.get(AliasId(scope.namespace, service))
        case [service]:
            return _only(facts.table.named(service), Result.UNKNOWN_ALIAS, f"are named {service}")
    return None


def _only(aliases: Collection[Alias], result: Result, what: str) -> Alias | None:
    if len(aliases) > 1:
        names = ", ".join(str(alias.id) for alias in list(aliases)[:5])
        raise Refusal(result, f"{len(aliases)} aliases {what}, so none is chosen: {names}")
    return next(iter(aliases), None)


def _through(
    facts: Facts,
    scope: Scope | None,
    alias: Alias,
    dialled: int,
    wire: Wire,
    real_name: str | None = None,
    cause: Reason | None = None,
) -> Route:
    """Authorises first, so that no other refusal tells a stranger that the alias exists."""
    cause = cause or denial(facts, scope, alias)
    enforce = enforced(facts, alias)
    try:
        if not (cause and enforce):
            route = _route(facts, alias, dialled, wire, real_name)
            if scope and scope.unconfirmed and route.effective_alias.secrets:
                raise Refusal(Result.UNCONFIRMED_CALLER, *UNCONFIRMED)
            cause = cause or _forbidden_host(facts, route) or _unreadable(route, wire)
            if not cause:
                return route
            if not enforce:
                return replace(route, would_deny=cause)
        raise Refusal(Result.DENIED, *cause)
    except Refusal as refusal:
        refusal.alias = str(alias.id)
        # Or else an import would be a way to ask which aliases another namespace has.
        imported = facts.table.imported(alias) if scope and not alias.problem else None
        if imported and imported.namespace != alias.id.namespace:
            refusal.hidden = not facts.table.get(imported) and imported not in facts.inside
        raise


def _forbidden_host(facts: Facts, route: Route) -> Reason | None:
    targets = route.target, *route.fallbacks
    hosts = [host for target in targets for host in (target.host, target.server_name)]
    if route.credentials and route.credentials.token_server:
        hosts.append(route.credentials.token_server.host)
    return next(
        filter(None, (facts.policy.forbids(route.effective_alias.id.namespace, host) for host in hosts)), None
    )


def _route(facts: Facts, alias: Alias, dialled: int, wire: Wire, real_name: str | None) -> Route:
    effective = facts.table.effective_alias(alias)
    check_ramp(facts, effective.id.namespace)
    facts.check_listed(alias)
    credentials, client_cert, roots = (
        facts.credentials(effective),
        facts.client_cert(effective),
        facts.roots(effective),
    )
    if not (port := effective.port(dialled)):
        numbers = ", ".join(str(port.number) for port in effective.ports)
        cure = "" if effective.id == alias.id else f"add it to the spec.ports of {effective.id}"
        raise Refusal(Result.NO_PORT, f"port {dialled} is not in spec.ports ({numbers})", cure)
    hosts = _hosts(facts, alias.id, effective)
    if real_name and real_name != effective.target:
        return Route(
            alias.id, effective, Target(effective.id, real_name, port.target, real_name), port.protocol, hosts
        )
    tls = effective.mode is Mode.REENCRYPT and not real_name
    if not tls:  # a real name passes through, and the client speaks for itself
        credentials = client_cert = None
    elif credentials and not takes_login(credentials, port):
        if credentials.auth is Auth.POSTGRESQL:
            raise Refusal(Result.DENIED, *NOT_POSTGRESQL)
        if not _is_readable(port.protocol, wire):
            raise Refusal(Result.DENIED, *NOT_HTTP)
    elif credentials and wire not in (Wire.TLS, Wire.POSTGRESQL, Wire.RAW):
        raise Refusal(Result.DENIED, NOT_POSTGRESQL.cause, "call it with a PostgreSQL client")
    remote_port = 443 if tls and wire in (Wire.HTTP, Wire.H2C) and port.target == 80 else port.target
    if tls and effective.secrets:  # an alias that lists no ports leads to any
        credentials, client_cert = (
            facts.credentials(effective, remote_port),
            facts.client_cert(effective, remote_port),
        )
    target, *fallbacks = (
        Target(
            effective.id,
            host,
            remote_port,
            effective.server_name or host,
            tls,
            roots,
            effective.legacy_tls,
            client_cert,
        )
        for host in dict.fromkeys([effective.target, *effective.other_hosts])
    )
    route = Route(alias.id, effective, target, port.protocol, hosts, None, tuple(fallbacks), credentials)
    if credentials and takes_login(credentials, port):
        return replace(route, protocol=Protocol.POSTGRESQL, credentials=None, login=credentials.login)
    return route


def _hosts(facts: Facts, alias: AliasId, effective: Alias) -> frozenset[str]:
    """A preserved Host reaches the remote, so one that could be a public name is held to allowHosts."""
    public = [f"{alias.name}.{alias.namespace}"]
    if effective.preserve_host:
        public += effective.target, effective.server_name or effective.target, *effective.also_hosts
        if enforced(facts, effective):
            public = [host for host in public if not facts.policy.forbids(effective.id.namespace, host)]
    return frozenset([alias.name, *alias.long_names(facts.table.domains), *public])
