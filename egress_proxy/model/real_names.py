"""The outside hosts whose TLS the ramp may open: the administrator's list, and which of them have a root."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from egress_proxy.model.names import (
    AliasId,
    covers,
    is_address,
    is_local_name,
    is_public_name,
    parse_pattern,
    quote,
)

MAX_HOSTS = 256  # each takes 2 to 3.5 KB of a Secret's 1 MiB
MAX_FOR_A_NAMESPACE = 32  # of those under a pattern, which tenants choose
# Under a country's domain, these are as open as .com is.
_REGISTRIES = ("ac", "co", "com", "edu", "go", "gob", "gov", "ne", "net", "or", "org")


class RealNames(NamedTuple):
    listed: tuple[str, ...] = ()  # hosts and patterns
    issuers: Mapping[str, str] = {}  # the serial number of each host's intermediate

    def lists(self, host: str, domains: Sequence[str]) -> bool:
        return covers(self.listed, host) and is_public_name(host, domains)


class RealName(NamedTuple):
    """What the leaf of an intercepted connection is for. A new root makes it another one."""

    alias: AliasId
    host: str
    issuer: str

    @property
    def namespace(self) -> str:
        return self.alias.namespace

    @property
    def name(self) -> str:
        return self.alias.name

    def __str__(self) -> str:
        return f"{self.alias} as {self.host}"


Subject = AliasId | RealName  # of a leaf


def parse_listed(items: Sequence[str], domains: Sequence[str]) -> tuple[str, ...]:
    """Raises ValueError."""
    listed = tuple(dict.fromkeys(_entry(item, domains) for item in items))
    if len(listed) > MAX_HOSTS:
        raise ValueError(f"there may be {MAX_HOSTS} at most")
    return listed


def _entry(text: str, domains: Sequence[str]) -> str:
    entry = "*" if text.strip() == "*" else parse_pattern(text)
    zone = entry.removeprefix("*.")
    first, _, rest = zone.partition(".")
    if is_address(zone):
        raise ValueError(f"{quote(text)} is an address; list the name that clients ask for")
    if entry.startswith("*") and (not rest or (first in _REGISTRIES and len(rest) == 2)):
        raise ValueError(
            f"{quote(text)} is too wide; a pattern needs one owner's domain, as *.example.com has"
        )
    if is_local_name(zone, domains):
        raise ValueError(f"{quote(text)} is a name inside the cluster, and no remote's")
    return entry
