"""What the webhook knows of the aliases."""

from collections.abc import Awaitable, Callable, Sequence

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.ramps import Ramps
from egress_proxy.model.results import Refusal
from egress_proxy.model.status.readiness import Readiness, readiness
from egress_proxy.model.status.steering import points_at
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.services import SERVICES, Seen, digest_with_status
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.feeds import Source, watch_remote_cas
from egress_proxy.sources.mirror import Mirror

# We judge these ourselves, and sooner. A link mends the first two.
_KNOWN_HERE = (
    "DnsNotSteered", "WrongRamp", "NotGranted", "HostDenied", "Unreadable", "ClaimConflict", "NoRamp",
    "AddressDenied", "PortNotExposed",
)  # fmt: skip


class Aliases:
    """What depends on the CA or on a Secret is taken from the condition that the controller wrote."""

    resolve: Callable[[str], Awaitable[list[str]]]

    def __init__(self, api: Api, domains: Sequence[str], ramps: Ramps) -> None:
        self.facts = Facts(domains, has_pods=True, ramps=ramps)
        self.facts.reads_secrets = False
        self._services = Mirror[AliasId, Seen](self._changed)
        self.sources: list[Source] = [
            Watch(api, SERVICES, digest_with_status, self._services),
            watch_remote_cas(api, self.facts.put),
        ]

    def _changed(self, key: AliasId, seen: Seen | None) -> None:
        self.facts.put(Kind.SERVICE, key, seen and seen.service)

    def verdict(self, alias: Alias) -> Readiness:
        """Judges everything about the alias but DNS."""
        if not (verdict := readiness(self.facts, alias, installed=True)).ready:
            return verdict
        effective = self.facts.table.effective_alias(alias)
        condition = self._services.known[alias.id].condition or self._services.known[effective.id].condition
        if alias.intercept and not self._services.known[alias.id].condition:
            return Readiness("RootNotPublished", "the controller has yet to publish its root")
        if not condition or condition.ready:
            return verdict
        reason = condition.verdict.reason
        if reason in _KNOWN_HERE or (reason == "BadAlias" and not (effective.secrets or effective.intercept)):
            return verdict
        return condition.verdict

    async def is_steered(self, alias: Alias, ramp: str) -> bool:
        """Whether DNS leads it to `ramp`, or to the one that serves it while it moves there."""
        name = alias.id.long_names(self.facts.table.domains)[-1]
        try:
            reached = self.facts.ramp_at(await self.resolve(name))
        except Refusal:
            return False
        condition = (seen := self._services.known.get(alias.id)) and seen.condition
        follows = condition and condition.was_steered(name) and not points_at(self.facts, alias)
        return reached == ramp or bool(reached and follows)
