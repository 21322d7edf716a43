"""The secret paths at which the API server calls, followed as the controller replaces them."""

import hmac
import math

import trio

from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.private_hooks import PRIVATE, PrivateHooks, watch_private_hooks
from egress_proxy.webhook.admission import CATCH_UP

OVERLAP = 10.0  # seconds for which a replaced path still counts, until every API server has the new one


class PrivatePaths:
    def __init__(self, api: Api) -> None:
        self._ends: dict[str, float] = {}
        self.written = trio.Event()
        self.watch = watch_private_hooks(api, self._changed)

    def _changed(self, seen: PrivateHooks | None) -> None:
        now, paths = trio.current_time(), [hook.path for hook in seen.hooks] if seen else []
        self._ends = {path: min(end, now + OVERLAP) for path, end in self._ends.items() if end > now}
        self._ends |= {path: math.inf for path in paths if path.startswith(PRIVATE)}
        if paths and all(path in self._ends for path in paths):
            self.written.set()

    async def include(self, path: str) -> bool:
        if not self._has(path):
            await trio.sleep(CATCH_UP)
        return self._has(path)

    def _has(self, path: str) -> bool:
        now, given = trio.current_time(), path.encode(errors="replace")
        return any(hmac.compare_digest(given, ours.encode()) for ours, end in self._ends.items() if end > now)
