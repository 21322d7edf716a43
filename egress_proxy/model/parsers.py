"""Parsers for the values that annotations, flags and the policy have in common."""

import re

from egress_proxy.model.names import LABEL, quote

PREFIX = "egress-proxy/"  # of every annotation and label
_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+) ?(ms|s|m|h|d|$)"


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


def parse_duration(text: str) -> float:
    if len(text) > 20 or not re.fullmatch(f"(?:{_PART})+", text.lower()):
        raise ValueError(f"{quote(text)} is not a duration such as 10, 500ms, 5m or 1h30m")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text.lower()))
