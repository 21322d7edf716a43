"""Gives each private webhook a secret path, and a new one whenever its roots change."""

import hashlib
import secrets

from egress_proxy.controller.queue import Queue
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.private_hooks import (
    CONFIGURATION,
    CONFIGURATIONS,
    PRIVATE,
    Hook,
    PrivateHooks,
    watch_private_hooks,
)


class PathWriter:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._seen: PrivateHooks | None = None
        self.queue = Queue("private paths", self._reconcile)
        self.watch = watch_private_hooks(api, self._changed)

    def _changed(self, seen: PrivateHooks | None) -> None:
        self._seen = seen
        self.queue.add(CONFIGURATION)

    async def _reconcile(self, _: str) -> None:
        if not (seen := self._seen):
            return
        hooks = [
            {"name": hook.name, "clientConfig": {"service": {"path": _prefix(hook) + secrets.token_hex(16)}}}
            for hook in seen.hooks
            if hook.roots and not hook.path.startswith(_prefix(hook))
        ]
        if hooks:
            patch = {"metadata": {"resourceVersion": seen.version}, "webhooks": hooks}
            await self._api.call(
                "PATCH", f"{CONFIGURATIONS}/{CONFIGURATION}", patch, fieldManager="egress-proxy"
            )


def _prefix(hook: Hook) -> str:
    """Ties a path to the roots, so that replacing a stolen webhook's certificate replaces its paths too."""
    return f"{PRIVATE}{hashlib.sha256(hook.roots.encode()).hexdigest()[:8]}/"
