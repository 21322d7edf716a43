"""Reads a Secret, whether that came from the API server or from a file."""

import re
from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from egress_proxy.certs.client import parse_client_cert
from egress_proxy.model.aliases.service import our_annotations
from egress_proxy.model.mistakes import keyword
from egress_proxy.model.names import Endpoint, parse_pattern, quote
from egress_proxy.model.parsers import PREFIX, split_list
from egress_proxy.model.results import Reason
from egress_proxy.model.secrets.credentials import Auth
from egress_proxy.model.secrets.kinds import parse_credentials
from egress_proxy.model.secrets.secret import ANY_PORT, HOSTS, Secret, SecretId

MAX_HOSTS = 256  # each connection searches them, and a refusal prints them

_WITH_PORT = re.compile(r"(\[.*\]|[^:]*+):([0-9]{1,5})").fullmatch

T = TypeVar("T")


def digest_secret(secret_id: SecretId, secret: Mapping[str, Any]) -> Secret:
    """Never raises: whatever is wrong is for the aliases that name it."""
    try:
        hosts, pass_cookies, auth = _annotations(secret["metadata"].get("annotations") or {})
        data = _data(secret)
    except ValueError as error:
        return Secret.unusable(str(error), "correct the Secret")
    if not hosts:  # it may go nowhere, so nothing of it is kept
        data = {}
    kind = str(secret.get("type")).strip()
    return Secret(
        hosts,
        _attempt(lambda: parse_credentials(kind, data, pass_cookies, auth), "correct the Secret"),
        _attempt(lambda: parse_client_cert(data), _new_certificate(secret_id)),
    )


def _new_certificate(secret_id: SecretId) -> str:
    """A patch keeps the Secret's type and its annotations, which `kubectl apply` would not."""
    kubectl, name = f"kubectl -n {secret_id.namespace}", secret_id.name
    return (
        f"run: {kubectl} create secret generic {name} --from-file=tls.crt=FILE --from-file=tls.key=FILE "
        f"--dry-run=client -o yaml | {kubectl} patch secret {name} --patch-file=/dev/stdin"
    )


def _attempt(parse: Callable[[], T], cure: str) -> T | Reason:
    try:
        return parse()
    except ValueError as error:
        return Reason(str(error), cure)


def _annotations(annotations: object) -> tuple[tuple[Endpoint, ...], bool, Auth | None]:
    """The hosts, whether cookies pass, and the kind of key."""
    if not isinstance(annotations, dict):
        raise ValueError("has annotations that do not map keys to text")
    ours = our_annotations(annotations)
    hosts, cookies = ours.pop("hosts", None) or "", str(ours.pop("pass-cookies", False)).strip().lower()
    try:
        auth = Auth(keyword(str(ours.pop("auth")), list(Auth))) if "auth" in ours else None
    except ValueError as error:
        raise ValueError(f"has a bad {PREFIX}auth: {error}") from None
    if ours:
        unknown = quote(PREFIX + min(ours))
        raise ValueError(f"has the unknown annotation {unknown}; a Secret takes hosts, auth and pass-cookies")
    if cookies not in ("true", "false"):
        raise ValueError(f'has a bad {PREFIX}pass-cookies: expected "true" or "false"')
    try:
        if not isinstance(hosts, str):
            raise ValueError("expected text; a list is written with commas")
        if len(items := split_list(hosts)) > MAX_HOSTS:
            raise ValueError(f"there may be {MAX_HOSTS} at most; use a *. pattern")
        return tuple(map(_entry, items)), cookies == "true", auth
    except ValueError as error:
        raise ValueError(f"has a bad {HOSTS}: {error}") from None


def _entry(text: str) -> Endpoint:
    found = _WITH_PORT(text.strip())
    if found and 0 < int(found[2]) < 65536:
        return Endpoint(parse_pattern(found[1]), int(found[2]))
    return Endpoint(parse_pattern(text), ANY_PORT)


def _data(secret: Mapping[str, Any]) -> dict[str, bytes]:
    """`stringData` wins, as it does in the API server."""
    encoded, plain = (_texts(secret.get(part) or {}, part) for part in ("data", "stringData"))
    try:
        data = {key: b64decode("".join(text.split()), validate=True) for key, text in encoded.items()}
    except ValueError:
        raise ValueError("has a value in data that is not base64; plain text goes in stringData") from None
    return data | {key: text.encode() for key, text in plain.items()}


def _texts(given: object, part: str) -> dict[str, str]:
    if not isinstance(given, dict) or not all(isinstance(text, str | None) for text in given.values()):
        raise ValueError(f"has {part} that does not map keys to text; put the values in quotes")
    return {str(key): text or "" for key, text in given.items()}
