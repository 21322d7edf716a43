"""What a filter is made from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from egress_proxy.connection.http.filters.buckets import Buckets
from egress_proxy.connection.tokens.cache import Tokens
from egress_proxy.connection.upstream.failures import Failures
from egress_proxy.connection.upstream.health import Health
from egress_proxy.model.facts import Facts
from egress_proxy.model.routing.route import Route
from egress_proxy.model.routing.target import Target


@dataclass(frozen=True)
class Shared:
    """By all the filters of a worker."""

    facts: Facts
    buckets: Buckets | None  # None for `explain`, which spends nothing
    tokens: Tokens
    write_line: Callable[[bytes], None]
    prepared: dict[Any, Any]  # what is costly to make; emptied when the facts change
    unreachable: Failures[Target] = field(default_factory=Failures)
    health: Health = field(default_factory=Health)

    @property
    def rehearsal(self) -> bool:
        """The request is `explain`'s, and its path is no secret from whoever typed it."""
        return not self.buckets


@dataclass(frozen=True)
class Site:
    shared: Shared
    route: Route
    namespace: str  # the caller's, if it has one
    name: str  # this and the next two are what the client dialled
    port: int
    tls: bool
    checks_host: bool  # it was Host that chose the alias

    def logs_requests(self) -> bool:
        route = self.route
        return self.shared.facts.policy.logs_requests(
            route.alias.namespace, route.effective_alias.id.namespace, self.namespace
        )
