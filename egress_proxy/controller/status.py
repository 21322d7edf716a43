"""Tells an alias's owner how it is doing: a condition to wait on, and Events to read."""

from collections.abc import Awaitable, Callable

from egress_proxy.controller.events import post_event, timestamp
from egress_proxy.controller.queue import Deference, Queue
from egress_proxy.model.names import AliasId
from egress_proxy.model.status.readiness import Readiness
from egress_proxy.sources.cluster.api import Api, Json
from egress_proxy.sources.cluster.services import CONDITION, Seen, service_path

# What to report, or None for nothing; and the seconds after which that may change by itself.
Judge = Callable[[AliasId], Awaitable[tuple[Readiness | None, float | None]]]


class StatusWriter:
    def __init__(self, api: Api, seen: Callable[[AliasId], Seen | None], judge: Judge) -> None:
        self._api = api
        self._seen = seen
        self._judge = judge
        self._deference = Deference[AliasId]()
        self.queue = Queue("status", self._write)

    async def _write(self, alias: AliasId) -> float | None:
        if not (seen := self._seen(alias)):
            self._deference.forget(alias)
            return None
        verdict, again = await self._judge(alias)
        if not verdict:
            if seen.condition:
                await self._patch(alias, seen, {"$patch": "delete"})
        elif not seen.condition or verdict != seen.condition.verdict:
            if seen.condition and (pause := self._deference.wait(alias, verdict)):
                return min(pause, again or pause)
            since = timestamp()
            if seen.condition and seen.condition.ready == verdict.ready:
                since = seen.condition.since or since
            await self._patch(
                alias, seen, {"status": str(verdict.ready), "lastTransitionTime": since, **verdict._asdict()}
            )
            await self._announce(alias, seen, verdict)
        self._deference.agreed(alias, verdict)
        return again

    async def _patch(self, alias: AliasId, seen: Seen, condition: Json) -> None:
        """Writes the condition. The version lets only one replica's patch land, so there is one Event."""
        status = {"conditions": [{"type": CONDITION, **condition}]}
        patch = {"metadata": {"resourceVersion": seen.version}, "status": status}
        await self._api.call("PATCH", f"{service_path(alias)}/status", patch)

    async def _announce(self, alias: AliasId, seen: Seen, verdict: Readiness) -> None:
        about = {"apiVersion": "v1", "kind": "Service", "uid": seen.uid, **alias._asdict()}
        await post_event(
            self._api, about, *verdict, warning=not verdict.ready, component="egress-proxy", prefix=alias.name
        )
