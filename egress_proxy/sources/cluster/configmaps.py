"""ConfigMaps, watched by name: that is the only kind of list that RBAC can narrow."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from egress_proxy.model.ramps import Placement, Steering
from egress_proxy.model.real_names import RealNames
from egress_proxy.sources.cluster.api import Api, Json
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.mirror import Mirror

V = TypeVar("V")

_PAGE = 8  # each may hold a megabyte
_REAL_NAMES, _STEERING = "egress-proxy/real-names", "egress-proxy/steering"


def config_maps(namespace: str | None = None) -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps" if namespace else "/api/v1/configmaps"


def data_of(config_map: Json) -> dict[str, str]:
    return config_map.get("data") or {}


def watch_config_maps(
    api: Api, name: str, keep: Callable[[Json], V], mirror: Mirror[str, V], namespace: str | None = None
) -> Watch[str, V]:
    """The mirror's keys are namespaces."""
    return Watch(
        api,
        config_maps(namespace),
        lambda config_map: (config_map["metadata"]["namespace"], keep(config_map)),
        mirror,
        name,
        _PAGE,
        probe=config_maps(namespace or "default"),
        fieldSelector=f"metadata.name={name}",
    )


def annotations_for(names: RealNames, steering: Steering) -> dict[str, str]:
    """How the controller tells the ramps, on their namespace's trust ConfigMap."""
    told = {_REAL_NAMES: names if names.listed else None, _STEERING: steering}
    return {key: msgspec.json.encode(value).decode() for key, value in told.items() if value}


def real_names_in(config_map: Json) -> RealNames | None:
    return _annotation(config_map, _REAL_NAMES, RealNames, "[]")


def steering_in(config_map: Json) -> Steering:
    return _annotation(config_map, _STEERING, dict[str, Placement], "{}") or {}


def _annotation(config_map: Json, key: str, shape: type[V], absent: str) -> V | None:
    try:
        text = (config_map["metadata"].get("annotations") or {}).get(key, absent)
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError:  # the controller mends it
        return None
