"""Parsers for the values that annotations, flags and the policy have in common."""

import re

from egress_proxy.model.names import LABEL, quote

PREFIX = "egress-proxy/"  # of every annotation and label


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
