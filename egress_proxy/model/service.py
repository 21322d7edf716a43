"""Reads an alias out of a Service, whether that came from the API server or from a file."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from egress_proxy.model.alias import Alias, Mode, Port, Protocol
from egress_proxy.model.mistakes import describe, keyword, suggest
from egress_proxy.model.names import LABEL, AliasId, normalise, parse_host, parse_pattern, quote
from egress_proxy.model.rate import parse_rate
from egress_proxy.model.rules import parse_rules

PREFIX = "egress-proxy/"
MAX_FALLBACKS = 8  # each gets a share of --connect-timeout

_HTTP = ("http", "https", "grpc", "kubernetes.io/h2c", "kubernetes.io/ws", "kubernetes.io/wss")
_APP_PROTOCOLS = dict.fromkeys(_HTTP, Protocol.HTTP) | {protocol.value: protocol for protocol in Protocol}


def split_list(text: str) -> list[str]:
    return [item for part in re.split("[,\n]", text) if (item := part.strip())]


def parse_namespace(text: str) -> str:
    if not LABEL.fullmatch(namespace := text.strip().lower()):
        raise ValueError(f"{quote(text)} is not a namespace's name")
    return namespace


def parse_config_map_key(text: str) -> str:
    if not re.fullmatch(r"[-._a-zA-Z0-9]{1,253}", key := text.strip()):
        raise ValueError(f"{quote(text)} is not a ConfigMap key")
    return key


def parse_secret_name(text: str) -> str:
    if "/" in text:
        raise ValueError(f"{quote(text)} is not a Secret's name; it must be in the alias's own namespace")
    if len(name := text.strip().lower()) > 253 or not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", name):
        raise ValueError("expected a Secret's name")  # not quoted, since it may be the credential itself
    return name


def parse_fallbacks(text: str) -> tuple[str, ...]:
    if len(items := split_list(text)) > MAX_FALLBACKS:
        raise ValueError(f"there may be {MAX_FALLBACKS} at most")
    return tuple(dict.fromkeys(map(parse_host, items)))


# annotation -> the Alias field that it sets, and how to read it
_ANNOTATIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "target": ("target", parse_host),
    "mode": ("mode", lambda text: Mode(keyword(text, list(Mode)))),
    "host-header": ("preserve_host", lambda text: keyword(text, ("remote", "preserve")) == "preserve"),
    "server-name": ("server_name", parse_host),
    "remote-ca": ("remote_ca", parse_config_map_key),
    "remote-tls": ("legacy_tls", lambda text: keyword(text, ("modern", "legacy")) == "legacy"),
    "pool": ("pool", lambda text: keyword(text, ("true", "false")) == "true"),
    "allow-requests": ("allow_requests", lambda text: parse_rules(split_list(text))),
    "rate-limit": ("rate_limit", parse_rate),
    "credentials": ("credentials", parse_secret_name),
    "client-cert": ("client_cert", parse_secret_name),
    "fallbacks": ("fallbacks", parse_fallbacks),
    "also-hosts": ("also_hosts", lambda text: tuple(map(parse_pattern, split_list(text)))),
    "claim-ports": ("claim_ports", lambda text: keyword(text, ("true", "false")) == "true"),
    "allow-namespaces": (
        "allow_namespaces",
        lambda text: tuple(item if item == "*" else parse_namespace(item) for item in split_list(text)),
    ),
}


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
    imports = "svc" in fields.get("target", "").split(".")[2:3]  # and so takes another alias's ports
    if fields.get("claim_ports") and fields.get("ports") == () and not imports:
        problems.append(f"{PREFIX}claim-ports needs spec.ports, to say which ports")
    if fields.get("mode") is Mode.REENCRYPT:
        for port in fields.get("ports", ()):
            if port.protocol and port.protocol.server_speaks_first:
                problems.append(
                    f"{port.protocol} starts TLS inside its own protocol, so it can only pass through; "
                    f"set {PREFIX}mode to passthrough"
                )
    bounds = [PREFIX + key for key in ("allow-requests", "rate-limit") if key in ours]
    if bounds and fields.get("mode") is Mode.PASSTHROUGH:
        problems.append(f"{bounds[0]} cannot see requests that pass through; set {PREFIX}mode to reencrypt")
    if bounds and fields.get("also_hosts"):
        problems.append(
            f"{bounds[0]} cannot see requests to {PREFIX}also-hosts; give those an alias of their own"
        )
    if imports:
        fields["stated"] = frozenset(ours)
    return Alias(alias_id, **fields, bounded=bool(bounds), problem="; ".join(problems[:3]) or None)


def _read_annotation(key: str, text: object) -> dict[str, object]:
    if key not in _ANNOTATIONS:
        hint = suggest(key, _ANNOTATIONS).replace("mean ", f"mean {PREFIX}")
        raise ValueError(f"unknown annotation {quote(PREFIX + key)}; {hint}")
    field, parse = _ANNOTATIONS[key]
    try:
        if not isinstance(text, str | None):
            raise ValueError("expected text; a list is written with commas")
        return {field: parse(text or "")}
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
    return {"external_name": normalise(spec.externalName.strip()), "target": target, "ports": tuple(ports)}
