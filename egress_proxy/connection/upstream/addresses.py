"""The addresses at which a target may be dialled: resolved and judged once, and kept while both hold."""

from time import monotonic

from msgspec import Struct

from egress_proxy.connection.upstream.cached_name import CachedName
from egress_proxy.connection.upstream.guard import AddressGuard
from egress_proxy.connection.upstream.resolve import Resolver
from egress_proxy.model.facts import spellings
from egress_proxy.model.names import Endpoint
from egress_proxy.model.policy.upstream_proxy import UpstreamProxy
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.target import Target

REMEMBERED = 16384  # targets


class _Judged(Struct):
    name: CachedName
    given: list[str]  # by DNS
    spellings: frozenset[str]  # under which a Pod could come to have one of them
    allowed: list[Endpoint]


class Addresses:
    def __init__(self, resolver: Resolver, guard: AddressGuard, proxy: UpstreamProxy | None) -> None:
        self._resolver, self._guard, self._proxy = resolver, guard, proxy
        self._judged: dict[Target, _Judged] = {}
        guard.dependants.append(self._judged.clear)

    def known(self, target: Target) -> list[Endpoint] | None:
        """If that takes no look-up."""
        if judged := self._judged.get(target):
            name = judged.name
            if name.addresses is not judged.given or name.valid_until < monotonic():
                return None
            if self._guard.pod_addresses.isdisjoint(judged.spellings):
                name.used = True
                return judged.allowed
        return None

    async def look_up(self, target: Target) -> list[Endpoint]:
        """The target's, or those of the upstream proxy that carries it. Raises Refusal."""
        host, port = self._next_hop(target)
        given = await self._resolver.resolve(host)
        objections = [self._guard.objection(target, address) for address in given]
        allowed = [Endpoint(address, port) for address, no in zip(given, objections, strict=True) if not no]
        if not allowed and (reason := objections[0]):
            raise Refusal(Result.ADDRESS_DENIED, *reason)
        if len(self._judged) >= REMEMBERED:
            self._judged.clear()
        if name := self._resolver.cached(host):
            forms = frozenset(form for address in given for form in spellings(address))
            if self._guard.pod_addresses.isdisjoint(forms):  # or the verdict would outlast that Pod
                self._judged[target] = _Judged(name, given, forms, allowed)
        return allowed

    async def others(self, target: Target, tried: list[Endpoint]) -> list[Endpoint]:
        """After `tried` have failed. Raises Refusal."""
        if not await self._resolver.has_others(self._next_hop(target).host, [each.host for each in tried]):
            return []
        return [each for each in await self.look_up(target) if each not in tried]

    def _next_hop(self, target: Target) -> Endpoint:
        proxy = self._proxy
        hop = proxy if proxy and proxy.carries(target.host) else target
        return Endpoint(hop.host, hop.port)
