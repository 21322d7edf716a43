"""The controller's view of the aliases: which have opted in, and how each of those is doing."""

import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from egress_proxy.certs.authority import Authority
from egress_proxy.certs.bundle import TRUST
from egress_proxy.connection.upstream.resolve import NoAddress
from egress_proxy.controller.secret_checks import SecretChecks
from egress_proxy.controller.status import StatusWriter
from egress_proxy.model.aliases.alias import Alias, Mode
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId, is_address
from egress_proxy.model.ramps import Ramps
from egress_proxy.model.results import Refusal
from egress_proxy.model.status.condition import NOT_CHECKED, alias_not_steered, real_name_not_steered
from egress_proxy.model.status.handover import ramp_note
from egress_proxy.model.status.readiness import Readiness, readiness, takes_connect
from egress_proxy.model.status.steering import (
    NDOTS,
    STEER,
    autopath_probe,
    first_question,
    names_a_service,
    points_at,
    points_at_its_ramp,
    rules_for,
    snippet,
)
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.namespaces import watch_namespaces
from egress_proxy.sources.cluster.services import SERVICES, Seen, digest_with_status
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.feeds import Source, watch_remote_cas
from egress_proxy.sources.mirror import Mirror

# Seconds between look-ups of a name. The pause grows while the answer stays the same.
SOONEST, LATEST = 2.0, 120.0
REGRANT = 10.0  # seconds between two questions about a grant, while no ramp answers


class AliasReconciler:
    resolve: Callable[[str], Awaitable[list[str]]]
    _authority: Authority | None = None

    def __init__(
        self,
        api: Api,
        domains: Sequence[str],
        ramps: Ramps,
        links: bool = False,
        namespace: str = "",
    ) -> None:
        """`links`: the webhook is on, so a Pod can link an alias.

        `namespace` is this process's own, and so heads its DNS search list.
        """
        self._namespace = namespace or ramps.namespace
        self._autopath = False
        self._links = links
        self.facts = Facts(domains, has_pods=True, ramps=ramps)
        self.facts.reads_secrets = False
        self._secrets = SecretChecks(api, self.facts, self._review_with_imports)
        self._has_extra_ramps = False  # kept, since finding out walks every Service
        self.ramps_changed: Callable[[], None] = lambda: None  # or which namespace belongs to which
        self.steering_changed: Callable[[], None] = lambda: None
        self.interception_changed: Callable[[set[str]], None] = lambda _: None  # for these namespaces
        self.is_trusted: Callable[[str, str], bool] = lambda *_: True  # a namespace has a host's root
        self._services = Mirror[AliasId, Seen](self._service_changed)
        self._steered = Mirror[str, bool](lambda namespace, _: self._review_namespace(namespace))
        self._answers: dict[AliasId, tuple[bool, float]] = {}  # the last one, and the pause after it
        self.status = StatusWriter(api, self._services.known.get, self._judge)
        self.sources: list[Source] = [
            Watch(api, SERVICES, digest_with_status, self._services),
            watch_namespaces(api, "steered namespaces", f"{STEER}=true", self._steered),
            watch_remote_cas(api, self.put),
            self._secrets,
        ]

    def put(self, kind: Kind, key: Any, value: Any) -> None:
        self.facts.put(kind, key, value)
        if kind is Kind.REMOTE_CA:
            for alias_id in self.facts.table.in_namespace(key):
                self._review_with_imports(alias_id)
            return
        self._secrets.policy_changed()
        self.ramps_changed()
        self._review(alias.id for alias in self.facts.table)

    def follow(self, authority: Authority | None) -> None:
        """None: the CA's Secret is missing, or cannot be used."""
        self._authority = authority
        self._review(alias.id for alias in self.facts.table)

    def _service_changed(self, alias_id: AliasId, seen: Seen | None) -> None:
        if not seen or seen.service != self.facts.table.get(alias_id):
            self._answers.pop(alias_id, None)
        before = self.facts.table.get(alias_id)
        self.facts.put(Kind.SERVICE, alias_id, seen and seen.service)
        self._secrets.service_changed(alias_id, seen and seen.service, seen.uid if seen else "")
        after = self.facts.table.get(alias_id)
        if before != after:  # a claim may now stand, or fall: here, and wherever it is imported
            table = self.facts.table
            touched = [alias for alias in (before, after, *table.importing(alias_id)) if alias]
            claimed = (each for each in touched if each.claim_ports or table.has_claims(each.id.namespace))
            for namespace in {alias.id.namespace for alias in claimed}:
                self._review_namespace(namespace)
            if asking := {alias.id.namespace for alias in touched if alias.intercept}:
                self.interception_changed(asking)
                for namespace in asking:
                    self.review_intercepting(namespace)
        if self.facts.ramps.with_service(alias_id):
            self._ramp_changed()
        self._review_with_imports(alias_id)

    def _ramp_changed(self) -> None:
        self._has_extra_ramps = self.facts.has_extra_ramps()
        self.ramps_changed()
        self._review(alias.id for alias in self.facts.table)

    def review_intercepting(self, namespace: str) -> None:
        table = self.facts.table
        for each in (
            table.intercepting_namespaces() if namespace == self.facts.ramps.namespace else [namespace]
        ):
            if asking := table.asking_to_intercept(each):
                self._review(alias.id for _, alias in asking)

    def _review_with_imports(self, alias_id: AliasId) -> None:
        self._review([alias_id, *(alias.id for alias in self.facts.table.importing(alias_id))])

    def _review_namespace(self, namespace: str) -> None:
        self._review(self.facts.table.in_namespace(namespace))

    def _review(self, aliases: Iterable[AliasId]) -> None:
        self.steering_changed()
        for alias_id in aliases:
            seen = self._services.known.get(alias_id)
            if seen and (seen.condition or self._opted_in(alias_id)):
                self.status.queue.add(alias_id)

    def _opted_in(self, alias_id: AliasId) -> Alias | None:
        if not (alias := self.facts.table.get(alias_id)):
            return None
        if self._services.known[alias_id].annotated:
            return alias
        steered = alias_id.namespace in self._steered.known
        return alias if steered and not names_a_service(self.facts, alias) else None

    def snippet(self) -> str:
        """A bad or forbidden alias is steered too: it must fail, not go round the ramp."""
        return snippet(rules_for(self.facts, self.opted_in()), self.facts.table.domains)

    def opted_in(self) -> list[Alias]:
        return [alias for alias in self.facts.table if self._opted_in(alias.id)]

    def has_its_secrets(self, alias_id: AliasId) -> bool:
        """Whether the ramp that the policy gives it has said that it can use them all."""
        return self._secrets.all_ok(alias_id)

    async def _judge(self, alias_id: AliasId) -> tuple[Readiness | None, float | None]:
        if not (alias := self._opted_in(alias_id)):
            return None, None
        if not (verdict := self._verdict(alias)).ready:
            return verdict, None
        effective, condition = (
            self.facts.table.effective_alias(alias),
            self._services.known[alias_id].condition,
        )
        if self._secrets.awaited(effective.id):  # the answer brings another review
            return condition.verdict if condition else None, None
        again = None
        if not points_at_its_ramp(self.facts, alias):
            verdict, again = await self._judge_dns(alias, effective, verdict)
        if verdict.ready and (self._has_extra_ramps or self.facts.policy.has_extra_ramps):
            verdict = verdict.noting(ramp_note(self.facts, alias))
        if verdict.ready and self._secrets.unchecked(effective.id):
            unchecked = verdict.noting(f"{NOT_CHECKED}, since no ramp answered")
            return await self._secrets.missing_grant(effective) or unchecked, min(again or REGRANT, REGRANT)
        return verdict, again

    async def _judge_dns(self, alias: Alias, effective: Alias, verdict: Readiness) -> tuple[Readiness, float]:
        facts, domains, seen = self.facts, self.facts.table.domains, self._services.known[alias.id]
        name, ramp, owner = alias.id.long_names(domains)[-1], facts.ramp_of(alias), effective.id.namespace
        service, ramp_name = facts.ramps.service_of(ramp), facts.ramps.full_name(ramp, domains)
        # HTTPS_PROXY names the ramp of the Pod's own namespace.
        by_connect = takes_connect(alias, effective, facts.inside[service]) and (
            ramp == facts.policy.of(alias.id.namespace).ramp
        )
        stored, not_steered = seen.condition, alias_not_steered(name)
        was_steered = stored is not None and stored.was_steered(name)
        probe = autopath_probe(service, self._namespace, domains)
        self._autopath = await self._reaches_ramp(probe, owner, if_unsure=self._autopath)
        steered = await self._reaches_ramp(self._as_a_pod_asks(name), owner, if_unsure=was_steered)
        before, pause = self._answers.get(alias.id, (None, 0))
        pause = min(pause * 1.5, LATEST) if steered == before else SOONEST
        self._answers[alias.id] = steered, pause
        ways = ["by CONNECT"] if by_connect else []
        real_name = effective.real_name if alias.intercept else effective.target
        if (alias.intercept or effective.mode is Mode.PASSTHROUGH) and not is_address(real_name):
            was_led = steered and was_steered and stored is not None and stored.was_steered(real_name)
            if await self._reaches_ramp(self._as_a_pod_asks(real_name), owner, if_unsure=was_led):
                ways.append("by DNS")
            elif steered:
                verdict = verdict.noting(real_name_not_steered(real_name))
            elif self._links and seen.annotated:  # a namespace's label alone asks for DNS
                ways.append("from Pods that link it")
        if not steered and (other := points_at(facts, alias)):
            cause = f"its externalName is the ramp {other}, and the policy gives {owner} the ramp {ramp}"
            verdict = Readiness("WrongRamp", f"{cause}; set externalName to {ramp_name}")
        elif not steered and ways:
            verdict = verdict.noting(f"it is reached as {real_name}, only {' or '.join(ways)}: {not_steered}")
        elif not steered:
            verdict = Readiness(
                "DnsNotSteered",
                f"{not_steered}; set externalName to {ramp_name} "
                f"and egress-proxy/target to {alias.target}, or have CoreDNS import the snippet",
            )
        elif self._autopath:
            short = f"{alias.id.name}.{alias.id.namespace}"
            verdict = verdict.noting(f"CoreDNS's autopath leads {short} round the ramp, so call {short}.svc")
        return verdict, pause * random.uniform(0.8, 1)

    def _as_a_pod_asks(self, name: str) -> str:
        searched = self._autopath and name.count(".") < NDOTS
        return first_question(name, self._namespace, self.facts.table.domains) if searched else name

    def _verdict(self, alias: Alias) -> Readiness:
        """Judges everything about the alias but DNS."""
        auth = self._secrets.auth(self.facts.table.followed(alias).id)
        verdict = readiness(self.facts, alias, installed=True, auth=auth)
        if not verdict.ready:
            return verdict
        name = alias.id.long_names(self.facts.table.domains)[-1]
        if self.facts.table.reencrypts(alias.id):
            if not self._authority:
                cause = "the controller's CA Secret is missing or unusable, so leaves may not be signed"
                return Readiness("NoCA", f"{cause}; the cluster's operator must restore it")
            if not self._authority.permits(name):
                return Readiness("NotPermitted", f"the CA's name constraints exclude {name}")
        effective, namespace = self.facts.table.effective_alias(alias), alias.id.namespace
        if alias.intercept and not self.is_trusted(namespace, effective.real_name):
            cause = f"the root for {effective.real_name} is not in the ConfigMap {namespace}/{TRUST} yet"
            return Readiness(
                "RootNotPublished", f"{cause}; if this lasts, see that the trust selector has {namespace}"
            )
        return self._secrets.fault(effective) or verdict

    async def _reaches_ramp(self, name: str, namespace: str, if_unsure: bool) -> bool:
        """Whether the name leads to a ramp that serves the namespace."""
        try:
            ramp = self.facts.ramp_at(await self.resolve(name))
            return bool(ramp) and self.facts.serves(ramp, namespace)
        except Refusal as refusal:
            return if_unsure and not isinstance(refusal, NoAddress)
