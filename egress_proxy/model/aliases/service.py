"""Reads an alias out of a Service, whether that came from the API server or from a file."""

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from egress_proxy.model.aliases.alias import Alias, Mode, Port, Protocol
from egress_proxy.model.aliases.annotations import ANNOTATIONS, NEED_HTTP
from egress_proxy.model.mistakes import describe, suggest
from egress_proxy.model.names import AliasId, normalise, parse_host, quote
from egress_proxy.model.parsers import PREFIX

_HTTP = ("http", "https", "grpc", "kubernetes.io/h2c", "kubernetes.io/ws", "kubernetes.io/wss")
_APP_PROTOCOLS = dict.fromkeys(_HTTP, Protocol.HTTP) | {protocol.value: protocol for protocol in Protocol}


def _number_or_none(target: object) -> object:
    """A named targetPort refers to a Pod's port. There is no Pod, so the port maps to itself."""
    named = isinstance(target, str) and re.search("[a-zA-Z]", target)
    return None if named or target in (0, "0") else target


_PortNumber = Annotated[int, Field(ge=1, le=65535)]


class _Port(BaseModel):
    port: _PortNumber
    targetPort: Annotated[_PortNumber | None, BeforeValidator(_number_or_none)] = None
    protocol: str | None = None
    appProtocol: str | None = None

    def value(self) -> Port:
        spoken = (self.appProtocol or "").strip().lower()
        protocol = _APP_PROTOCOLS.get(spoken, Protocol.OPAQUE) if spoken else None
        return Port(self.port, self.targetPort or self.port, protocol)


class _Spec(BaseModel):
    externalName: str
    ports: Annotated[list[_Port], Field(fail_fast=True)] | None = None


def is_alias(service: Mapping[str, Any]) -> bool:
    """Other types of Service may carry an externalName too, and it means nothing there."""
    spec = service.get("spec")
    return isinstance(spec, dict) and str(spec.get("type")).strip().lower() == "externalname"


def _our_key(written: object) -> str | None:
    key = str(written).strip().lower()
    return key.removeprefix(PREFIX) if key.startswith(PREFIX) else None


def our_annotations(annotations: Mapping[str, Any]) -> dict[str, Any]:
    return {key: text for written, text in annotations.items() if (key := _our_key(written)) is not None}


def parse_alias(alias_id: AliasId, annotations: Mapping[str, Any], spec: Mapping[str, Any]) -> Alias:
    """Never raises: whatever is wrong becomes the alias's `problem`."""
    fields: dict[str, Any] = {}
    problems: list[str] = []
    ours = our_annotations(annotations)
    for written, text in annotations.items():
        if (key := _our_key(written)) and text != ours[key]:
            problems.append(f"{quote(PREFIX + key)} is set twice, in two spellings; keep one of the two")
    for key, text in ours.items():
        try:
            fields.update(_read_annotation(key, text))
        except ValueError as error:
            problems.append(str(error))
    try:
        fields = _read_spec(spec, needs_target="target" not in fields) | fields
    except ValueError as error:
        problems.append(str(error))
    alias = Alias(alias_id, **fields)
    is_import = alias.target.split(".")[2:3] == ["svc"]  # and so takes another alias's ports
    if alias.claim_ports and fields.get("ports") == () and not is_import:
        problems.append(f"{PREFIX}claim-ports needs spec.ports, to say which ports")
    # A value that could not be parsed counts too.
    need_http = [
        row.name for row in NEED_HTTP if row.name in ours and (row.field not in fields or row.is_set(alias))
    ]
    problems += _conflicts(alias, fields.get("mode"), need_http)
    return replace(
        alias,
        inspects_requests=bool(need_http),
        stated=frozenset(ours) if is_import else alias.stated,
        problem="; ".join(problems[:3]) or None,
    )


def _conflicts(alias: Alias, stated_mode: Mode | None, need_http: list[str]) -> Iterator[str]:
    """Describes each pair of settings that cannot both be honoured."""
    if stated_mode is Mode.REENCRYPT:
        for port in alias.ports:
            if port.protocol and port.protocol.server_speaks_first:
                yield (
                    f"{port.protocol} starts TLS inside its own protocol, so it can only pass through; "
                    f"set {PREFIX}mode to passthrough"
                )
    if not need_http:
        return
    key = PREFIX + need_http[0]
    if stated_mode is Mode.PASSTHROUGH:
        yield f"{key} cannot see requests that pass through; set {PREFIX}mode to reencrypt"
    if alias.also_hosts:
        yield f"{key} cannot see requests to {PREFIX}also-hosts; give those an alias of their own"


def _read_annotation(key: str, text: object) -> dict[str, object]:
    if not (row := ANNOTATIONS.get(key)):
        raise ValueError(f"unknown annotation {quote(PREFIX + key)}; {suggest(key, ANNOTATIONS, PREFIX)}")
    try:
        if not isinstance(text, str | None):
            raise ValueError("expected text; a list is written with commas")
        return {row.field: row.parse(text or "")}
    except ValueError as error:
        raise ValueError(f"{PREFIX}{key}: {error}") from None


def _read_spec(raw: Mapping[str, Any], needs_target: bool) -> dict[str, object]:
    try:
        spec = _Spec.model_validate(raw)
        target = parse_host(spec.externalName) if needs_target else ""
    except ValidationError as error:
        raise ValueError(f"spec.{describe(error)}") from None
    except ValueError as error:
        raise ValueError(f"spec.externalName: {error}") from None
    ports = [port.value() for port in spec.ports or () if (port.protocol or "TCP").upper() == "TCP"]
    if spec.ports and not ports:
        raise ValueError("spec.ports: only TCP is proxied")
    if len({port.number for port in ports}) < len(ports):
        raise ValueError("spec.ports: a port is listed twice")
    external_name = _shared(normalise(spec.externalName.strip()))
    return {"external_name": external_name, "target": target, "ports": _shared(tuple(ports))}


@lru_cache(maxsize=1024)
def _shared(value: Hashable) -> Hashable:
    """One copy of what thousands of aliases have in common."""
    return value
