"""Which of a ramp's aliases are ready, for its log and its metrics."""

from collections.abc import AsyncIterator
from copy import copy
from typing import Any

import structlog
import trio

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.status.readiness import readiness
from egress_proxy.report.metrics import Metric, Samples
from egress_proxy.ticks import tick

TURN = 0.001  # seconds of judging before traffic has its turn
SCRAPE_PATIENCE = 2.0  # well inside Prometheus' ten seconds; the next scrape goes on with the rest

log = structlog.get_logger()


class AliasStates:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._unreported: set[AliasId] = set()
        self._uncounted: set[AliasId] = set()
        self._stale = True
        self._bad: set[AliasId] = set()
        self._elsewhere: set[AliasId] = set()  # another ramp counts these
        self._mistaken: set[AliasId] = set()

    def changed(self, kind: Kind, key: Any) -> None:
        self._stale |= kind is not Kind.POD
        if kind is Kind.SERVICE:
            self._unreported.update([key, *(other.id for other in self._facts.table.importing(key))])
        elif kind is Kind.REAL_NAMES:
            self._unreported.update(alias.id for alias in self._facts.table.interceptors())
        elif kind is Kind.SECRET:
            self._unreported.update(alias.id for alias in self._facts.table.naming(key))

    def mistaken(self, service: AliasId, cause: str | None) -> None:
        """Its manifest has a misplaced key, or has one no longer. It is served as written."""
        self._stale = True
        if cause:
            self._mistaken.add(service)
            log.warning("a setting has no effect", alias=str(service), cause=cause)
        else:
            self._mistaken.discard(service)

    async def report(self) -> None:
        """A little later, because an import may arrive just before the alias that it names."""
        while True:
            async for alias_id in _in_turns(self._unreported):
                if (alias := self._facts.table.get(alias_id)) and self._is_ours(alias):
                    verdict = readiness(self._facts, alias)
                    if verdict.reason in ("BadAlias", "ClaimConflict", "Unreadable", "ClientCertExpired"):
                        log.warning("bad alias", alias=str(alias_id), cause=verdict.message)
            await tick(0.5)

    async def samples(self) -> Samples:
        """One change can spoil any alias, so all are judged again: only when asked, and as `check` does."""
        table = self._facts.table
        if self._stale:
            self._stale = False
            self._uncounted.update(self._bad, self._elsewhere, (alias.id for alias in table))
        for secret_id in self._facts.secrets:  # a certificate expires with no change
            for effective in (each for each in table.naming(secret_id) if each.client_cert):
                self._uncounted.update(each.id for each in (effective, *table.importing(effective.id)))
        in_a_cluster = copy(self._facts)
        in_a_cluster.has_pods = True
        with trio.move_on_after(SCRAPE_PATIENCE):
            async for alias_id in _in_turns(self._uncounted):
                in_a_cluster.policy, in_a_cluster.real_names = self._facts.policy, self._facts.real_names
                alias = table.get(alias_id)
                self._bad.discard(alias_id)
                self._elsewhere.discard(alias_id)
                if alias and not self._is_ours(alias):
                    self._elsewhere.add(alias_id)
                elif alias and (alias_id in self._mistaken or not readiness(in_a_cluster, alias).ready):
                    self._bad.add(alias_id)
        bad, elsewhere = (sum(map(table.__contains__, each)) for each in (self._bad, self._elsewhere))
        return {(Metric.ALIASES, ("ready",)): len(table) - bad - elsewhere, (Metric.ALIASES, ("bad",)): bad}

    def _is_ours(self, alias: Alias) -> bool:
        return self._facts.ramp_name in (None, self._facts.ramp_of(alias))


async def _in_turns(pending: set[AliasId]) -> AsyncIterator[AliasId]:
    while pending:
        end = trio.current_time() + TURN
        while pending and trio.current_time() <= end:
            yield pending.pop()
        await trio.lowlevel.checkpoint()
