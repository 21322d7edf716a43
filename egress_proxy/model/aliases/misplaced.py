"""Finds what the author of a Service meant for us, but wrote where or how it has no effect."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from egress_proxy.model.aliases.alias import Alias, Mode
from egress_proxy.model.aliases.annotations import ANNOTATIONS, Needs
from egress_proxy.model.aliases.service import is_alias, parse_alias
from egress_proxy.model.names import AliasId, quote
from egress_proxy.model.parsers import PREFIX

_HOME = "metadata.annotations"
_TOP, _PORT = "the top level", "spec.ports[]"
_TYPES = ("ClusterIP", "NodePort", "LoadBalancer", "ExternalName")
# A Service's fields in Kubernetes 1.34, and two that older versions printed.
_FIELDS = {
    _TOP: "apiVersion kind metadata spec status",
    "metadata": "name namespace annotations labels generateName selfLink uid resourceVersion generation "
    "creationTimestamp deletionTimestamp deletionGracePeriodSeconds ownerReferences finalizers "
    "managedFields clusterName",
    "spec": "type externalName ports selector clusterIP clusterIPs externalIPs sessionAffinity "
    "sessionAffinityConfig loadBalancerIP loadBalancerSourceRanges loadBalancerClass externalTrafficPolicy "
    "internalTrafficPolicy healthCheckNodePort publishNotReadyAddresses ipFamilies ipFamilyPolicy "
    "allocateLoadBalancerNodePorts trafficDistribution topologyKeys",
    _PORT: "name port targetPort protocol appProtocol nodePort",
}
_KNOWN = {level: tuple(fields.split()) for level, fields in _FIELDS.items()}


class _NearMiss(NamedTuple):
    place: str
    key: str
    value: object
    meant: str  # one of our annotations, less the prefix
    needless: bool  # that annotation is in its place too, with this value

    def __str__(self) -> str:
        if self.needless:
            cure = f"remove it, as the annotation {PREFIX}{self.meant} is set"
            return f"{self.place or _TOP}: {quote(self.key)} has no effect; {cure}"
        where = "" if self.place == _HOME else f" under {_HOME}"
        return f"{self.place or _TOP}: {quote(self.key)} has no effect; write {PREFIX}{self.meant}{where}"

    def loosens(self, alias: Alias) -> bool:
        """Whether the alias is less strict for lack of it. A bare `mode` label may be anybody's."""
        row = ANNOTATIONS[self.meant]
        if not row.restricts or (self.key, self.place) == ("mode", "metadata.labels"):
            return False
        try:
            return bool(row.parse(str(self.value)) != row.value(alias))
        except ValueError:
            return True


def read_alias(alias_id: AliasId, service: Mapping[str, Any]) -> Alias:
    """The alias of an ExternalName Service. A restriction that missed its mark makes it bad."""
    alias = parse_alias(alias_id, service["metadata"].get("annotations") or {}, service["spec"])
    if miss := next((miss for miss in _near_misses(service, True) if miss.loosens(alias)), None):
        # This makes the problem apply to its open connections too.
        inspects_requests = alias.inspects_requests or ANNOTATIONS[miss.meant].needs is Needs.HTTP
        return replace(alias, inspects_requests=inspects_requests, problem=alias.problem or str(miss))
    if lost := next(_lost_fields(service), None):
        return replace(alias, problem=alias.problem or lost)
    return alias


def _lost_fields(service: Mapping[str, Any]) -> Iterator[str]:
    """Finds a misplaced `ports` or `namespace`, which would open every port or change the owner."""
    for home, field in ("spec", "ports"), ("metadata", "namespace"):
        if service[home].get(field):
            continue
        for level, mapping in (_TOP, service), ("metadata", service["metadata"]), ("spec", service["spec"]):
            for key in map(str, mapping):
                if key not in _KNOWN[level] and _nearest(key, [field], 0.8):
                    yield f"{level}: {quote(key)} has no effect; write {field} under {home}"


def misplaced(service: Mapping[str, Any]) -> list[str]:
    """Describes each misplaced key. A Service that has nothing to do with us has none."""
    meant_as_alias = is_alias(service) or _mentions_external_name(service)
    keys = list(map(str, _near_misses(service, meant_as_alias)))
    if not (keys or meant_as_alias):
        return []
    return keys + list(_type(service.get("spec"))) + list(_fields(service))


def _near_misses(service: Mapping[str, Any], bare_too: bool) -> Iterator[_NearMiss]:
    entries = list(_entries(service))
    in_place = {key: value for place, key, value in entries if place == _HOME}
    for place, key, value in entries:
        if place == _HOME and key.strip().lower().startswith(PREFIX):
            continue
        name = _annotation_meant(key)
        if not name and bare_too:
            name = _without_prefix(place, key, value)
        if name:
            yield _NearMiss(place, key, value, name, (PREFIX + name, value) in in_place.items())


def _entries(value: object, place: str = "") -> Iterator[tuple[str, str, object]]:
    """Every key at any depth, less what the API server writes."""
    if place in ("status", "metadata.managedFields"):
        return
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _entries(item, f"{place}[{index}]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield place, str(key), inner
            if isinstance(inner, dict | list):
                yield from _entries(inner, f"{place}.{quote(key)[1:-1]}".removeprefix("."))


@lru_cache(maxsize=4096)
def _annotation_meant(key: str) -> str | None:
    """Both halves must be near ours, so egress-proxy/inject and ingress-proxy/mode are somebody else's."""
    prefix, _, name = key.rpartition("/")
    if joined := re.search("egress?prox(?:y|ies)(?:io)?(.+)", _letters(name)):
        return _nearest(joined[1], ANNOTATIONS, 0.9)
    ours = _letters(prefix) == "egress" or "egressprox" in _letters(prefix)
    if ours or any(map(_is_nearly_our_prefix, [prefix, *prefix.split(".")])):
        return _nearest(name, ANNOTATIONS, 0.75)
    return None


def _is_nearly_our_prefix(text: str) -> bool:
    """The ramp asks this of every tenant's keys, so the quick test comes first."""
    return len(set(text.lower()) & set(PREFIX)) >= 6 and bool(_nearest(text, [PREFIX], 0.88))


def _without_prefix(place: str, key: str, value: object) -> str | None:
    """A bare `mode` or `target` may be anybody's label or annotation."""
    name = _bare_annotation(key)
    nested = _letters(place).endswith("egressproxy")
    if nested or place in ("", "metadata", "spec") or (name == "mode" and str(value).lower() in list(Mode)):
        return name
    return name if name and "-" in name and place == _HOME else None


@lru_cache(maxsize=4096)
def _bare_annotation(key: str) -> str | None:
    return None if "/" in key else _nearest(key, ANNOTATIONS, 1)


def _mentions_external_name(service: Mapping[str, Any]) -> bool:
    return any("externalname" in (_letters(key), _letters(value)) for _, key, value in _entries(service))


def _type(spec: object) -> Iterator[str]:
    if not isinstance(spec, dict):
        return
    if given := spec.get("type"):
        if str(given).strip().lower() not in map(str.lower, _TYPES):
            yield f"spec.type: unknown value {quote(given)}; write ExternalName"
    elif spec.get("externalName"):
        yield "spec: externalName has no effect without type: ExternalName"


def _fields(service: Mapping[str, Any]) -> Iterator[str]:
    spec = service.get("spec")
    ports = spec.get("ports") if isinstance(spec, dict) else None
    mappings = [
        (_TOP, _TOP, service),
        ("metadata", "metadata", service.get("metadata")),
        ("spec", "spec", spec),
    ]
    if isinstance(ports, list):
        mappings += [
            (_PORT, f"spec.ports[{n}]", port)
            for n, port in enumerate(ports)
            if port and isinstance(port, dict)
        ]
    for level, place, mapping in mappings:
        for key in map(str, mapping if isinstance(mapping, dict) else ()):
            directive = key.startswith("$")  # of a strategic merge patch
            if key in _KNOWN[level] or directive:
                continue
            if cure := _cure(level, key):
                yield f"{place}: unknown field {quote(key)}; {cure}"


@lru_cache(maxsize=4096)
def _cure(level: str, key: str) -> str | None:
    """None for what may be a newer Kubernetes' field or a holder of anchors, or is reported as our key."""
    if _annotation_meant(key) or (level != _PORT and _bare_annotation(key)):
        return None
    for other, fields in {level: _KNOWN[level], **_KNOWN}.items():
        if field := _nearest(key, fields, 0.85):
            place = f"at {other}" if other == _TOP else f"under {other}"
            return f"did you mean {field}?" if other == level else f"{field} belongs {place}"
    if field := _nearest(key, _KNOWN[level], 0.75):
        return f"did you mean {field}?"
    return None if level in (_TOP, "spec") else f"expected one of {', '.join(_KNOWN[level][:6])}"


def _nearest(word: str, choices: Collection[str], cutoff: float) -> str | None:
    spelt = {_letters(choice): choice for choice in choices}
    close = get_close_matches(_letters(word), spelt, n=1, cutoff=cutoff)
    return spelt[close[0]] if close else None


def _letters(text: object) -> str:
    return re.sub("[^a-z]", "", text[:300].lower()) if isinstance(text, str) else ""
