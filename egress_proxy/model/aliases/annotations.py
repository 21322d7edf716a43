"""The annotations of an alias. A new one is a row of `ANNOTATIONS` and a field of `Alias`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from egress_proxy.model.aliases.alias import Alias, Mode
from egress_proxy.model.aliases.failing_over import parse_fallbacks, parse_split, parse_statuses
from egress_proxy.model.aliases.rate import parse_rate
from egress_proxy.model.aliases.rules import parse_rules
from egress_proxy.model.mistakes import keyword
from egress_proxy.model.names import AliasId, parse_host, parse_pattern
from egress_proxy.model.parsers import (
    parse_config_map_key,
    parse_duration,
    parse_namespace,
    parse_secret_name,
    split_list,
)

DEFAULTS = Alias(AliasId("", ""))


class Needs(Enum):
    """What the ramp must be able to do with a connection, to honour an annotation."""

    NOTHING = auto()
    HTTP = auto()  # read its requests; any other connection is refused
    REENCRYPT = auto()  # make the TLS connection to the remote itself


class OnImport(Enum):
    """What an annotation means on an alias that imports another."""

    OWN = auto()  # it describes the import itself
    REFUSED = auto()  # only the exported alias may set it
    MUST_AGREE = auto()  # the import may repeat the exported alias's value
    ADDS = auto()  # the import's and the exported alias's both hold
    MAY_OVERRIDE = auto()  # the import may leave the default, but not go back to it


class Shown(NamedTuple):
    """How `check`, `aliases`, `explain` and the status show an annotation."""

    position: int
    as_json: Callable[[Any], object] = lambda value: value


@dataclass(frozen=True, slots=True)
class Annotation:
    name: str  # less the prefix
    field: str  # of Alias
    parse: Callable[[str], object]  # raises ValueError
    on_import: OnImport
    needs: Needs = Needs.NOTHING
    # Without it, traffic would leave that its author meant to stop, protect or authenticate.
    # So a near miss, such as a misspelt key, makes the alias bad.
    restricts: bool = False
    shown: Shown | None = None
    # Compares an import with the exported alias, where equal fields are not the test.
    agrees: Callable[[Alias, Alias], bool] | None = None

    def value(self, alias: Alias) -> Any:
        return getattr(alias, self.field)

    def is_set(self, alias: Alias) -> bool:
        """Whether the alias has a value other than the default."""
        return bool(self.value(alias) != self.value(DEFAULTS))


def _switch(off: str, on: str) -> Callable[[str], bool]:
    return lambda text: keyword(text, (off, on)) == on


def _parse_bool(text: str) -> bool:
    return keyword(text, ("true", "false")) == "true"


def _parse_timeout(text: str) -> float:
    if not 0.001 <= (seconds := parse_duration(text.strip())) <= 86400:
        raise ValueError("expected from 1ms to 1d")
    return seconds


def _parse_namespaces(text: str) -> tuple[str, ...]:
    return tuple(item if item == "*" else parse_namespace(item) for item in split_list(text))


def _texts(items: Iterable[object]) -> tuple[str, ...] | None:
    return tuple(map(str, items)) or None


_ROWS = (
    Annotation("target", "target", parse_host, OnImport.OWN),
    Annotation(
        "mode", "mode", lambda text: Mode(keyword(text, list(Mode))), OnImport.MUST_AGREE, restricts=True
    ),
    Annotation("host-header", "preserve_host", _switch("remote", "preserve"), OnImport.MUST_AGREE),
    Annotation(
        "server-name",
        "server_name",
        parse_host,
        OnImport.MUST_AGREE,
        restricts=True,
        agrees=lambda own, exported: own.server_name == (exported.server_name or exported.target),
    ),
    Annotation(
        "remote-ca",
        "remote_ca",
        parse_config_map_key,
        OnImport.MUST_AGREE,
        restricts=True,
        # The same key means other roots in another namespace's ConfigMap.
        agrees=lambda own, exported: (
            own.remote_ca == exported.remote_ca and own.id.namespace == exported.id.namespace
        ),
    ),
    Annotation(
        "remote-tls",
        "legacy_tls",
        _switch("modern", "legacy"),
        OnImport.MUST_AGREE,
        shown=Shown(70, lambda legacy: "legacy" if legacy else "modern"),
    ),
    Annotation("pool", "pool", _parse_bool, OnImport.MAY_OVERRIDE, restricts=True, shown=Shown(60)),
    Annotation(
        "allow-requests",
        "allow_requests",
        lambda text: parse_rules(split_list(text)),
        OnImport.ADDS,
        needs=Needs.HTTP,
        restricts=True,
        shown=Shown(10, _texts),
    ),
    Annotation(
        "rate-limit",
        "rate_limit",
        parse_rate,
        OnImport.ADDS,
        needs=Needs.HTTP,
        restricts=True,
        shown=Shown(20, lambda rate: str(rate) if rate else None),
    ),
    Annotation(
        "timeout",
        "timeout",
        _parse_timeout,
        OnImport.REFUSED,
        needs=Needs.HTTP,
        shown=Shown(22, lambda seconds: f"{seconds:g}s" if seconds else None),
    ),
    Annotation("back-off", "back_off", _parse_bool, OnImport.REFUSED, needs=Needs.HTTP, shown=Shown(24)),
    Annotation(
        "credentials",
        "credentials",
        parse_secret_name,
        OnImport.REFUSED,
        needs=Needs.REENCRYPT,
        restricts=True,
        shown=Shown(30),
    ),
    Annotation(
        "client-cert",
        "client_cert",
        parse_secret_name,
        OnImport.REFUSED,
        needs=Needs.REENCRYPT,
        restricts=True,
        shown=Shown(40),
    ),
    Annotation("fallbacks", "fallbacks", parse_fallbacks, OnImport.REFUSED, shown=Shown(50, _texts)),
    Annotation(
        "fail-over-on",
        "fail_over_on",
        parse_statuses,
        OnImport.REFUSED,
        needs=Needs.HTTP,
        shown=Shown(52, _texts),
    ),
    Annotation("split", "split", parse_split, OnImport.REFUSED, shown=Shown(54, _texts)),
    Annotation(
        "also-hosts",
        "also_hosts",
        lambda text: tuple(map(parse_pattern, split_list(text))),
        OnImport.MUST_AGREE,
        agrees=lambda own, exported: {*own.also_hosts} == {*exported.also_hosts},
    ),
    Annotation(
        "intercept",
        "intercept",
        _parse_bool,
        OnImport.OWN,
        needs=Needs.REENCRYPT,
        restricts=True,
        shown=Shown(45),
    ),
    Annotation("claim-ports", "claim_ports", _parse_bool, OnImport.OWN),
    Annotation("allow-namespaces", "allow_namespaces", _parse_namespaces, OnImport.OWN),
)

ANNOTATIONS = {row.name: row for row in _ROWS}
NEED_HTTP = tuple(row for row in _ROWS if row.needs is Needs.HTTP)
NEED_REENCRYPT = tuple(row for row in _ROWS if row.needs is Needs.REENCRYPT)
NAME_SECRETS = tuple(row for row in _ROWS if row.parse is parse_secret_name)


def listed(rows: Iterable[Annotation], conjunction: str) -> str:
    """Their names, as in "a, b or c"."""
    *others, last = (row.name for row in rows)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
