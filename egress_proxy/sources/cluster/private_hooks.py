"""The webhooks whose path is a secret, by which the webhook knows the API server from a Pod.

An API server shows a webhook no credentials unless its own flags say so, which no chart can set. But only it,
and whoever may read the configuration, knows the path. These webhooks fail open, because the error of one
that fails closed is shown to the Pod's owner, and has the path in it.
"""

from collections.abc import Callable
from typing import NamedTuple

from egress_proxy.sources.cluster.api import Api, Json
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.mirror import Mirror

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
CONFIGURATION = "egress-proxy"  # the chart's
PRIVATE = "/private/"  # starts each path
_SUFFIX = ".private.egress-proxy.internal"  # ends each webhook's name


class Hook(NamedTuple):
    name: str
    roots: str  # its caBundle
    path: str


class PrivateHooks(NamedTuple):
    version: str
    hooks: tuple[Hook, ...]


def _digest(configuration: Json) -> tuple[str, PrivateHooks]:
    clients = {hook["name"]: hook["clientConfig"] for hook in configuration.get("webhooks") or ()}
    hooks = tuple(
        Hook(name, client.get("caBundle", ""), client["service"].get("path", ""))
        for name, client in clients.items()
        if name.endswith(_SUFFIX) and "service" in client
    )
    return CONFIGURATION, PrivateHooks(configuration["metadata"]["resourceVersion"], hooks)


def watch_private_hooks(api: Api, changed: Callable[[PrivateHooks | None], None]) -> Watch[str, PrivateHooks]:
    mirror = Mirror[str, PrivateHooks](lambda _, hooks: changed(hooks))
    selector = f"metadata.name={CONFIGURATION}"
    return Watch(api, CONFIGURATIONS, _digest, mirror, "private paths", fieldSelector=selector)
