"""Host names, wildcards, and the forms that an alias's name takes."""

import ipaddress
import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

DEFAULT_DOMAIN = "cluster.local"
MAX_NAME = 253  # RFC 1035

LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_HOST = re.compile(r"([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?(\.(?!\Z)|\Z))+")
# C resolvers read 127.1, 0x7f.1 and 2130706433 as addresses, so these are not safe as names.
_ENDS_IN_NUMBER = re.compile(r"(\A|\.)([0-9]+|0x[0-9a-f]*)\Z")
# From RFC 6761, common distributions' hosts files, and the clouds' names for their metadata servers.
_WELL_KNOWN = {
    name: address
    for address, names in {
        "127.0.0.1": "localhost localhost.localdomain localhost4 localhost4.localdomain4 loopback",
        "::1": "localhost6 localhost6.localdomain6 ip6-localhost ip6-loopback ipv6-localhost ipv6-loopback",
        "169.254.169.254": "metadata metadata.google.internal metadata.goog instance-data "
        "instance-data.ec2.internal",
    }.items()
    for name in names.split()
}


class AliasId(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def long_names(self, domains: Sequence[str]) -> list[str]:
        """The names that cannot be mistaken for public ones, the fullest last."""
        base = f"{self.name}.{self.namespace}.svc"
        return [base, *(f"{base}.{domain}" for domain in reversed(domains))]


class Endpoint(NamedTuple):
    host: str
    port: int


def normalise(name: str) -> str:
    return name.lower().removesuffix(".")


def is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text


def is_host_name(name: str) -> bool:
    return len(name) <= MAX_NAME and bool(_HOST.fullmatch(name)) and not _ENDS_IN_NUMBER.search(name)


def is_local_name(name: str, domains: Sequence[str]) -> bool:
    """Whether the name belongs to the cluster or to this host, and so to no remote."""
    return "." not in name or name.endswith(".localhost") or is_cluster_name(name, domains)


def is_public_name(host: str, domains: Sequence[str]) -> bool:
    return not (is_address(host) or is_local_name(host, domains))


def is_cluster_name(name: str, domains: Sequence[str]) -> bool:
    zones = tuple(f".{zone}" for zone in ("svc", *domains))
    return name == "kubernetes.default" or f".{name}".endswith(zones)


def fixed_address(host: str) -> str | None:
    """The address that `host` has wherever it is resolved, if that can be told with no look-up."""
    if is_address(host):
        return host
    return "127.0.0.1" if host.endswith(".localhost") else _WELL_KNOWN.get(host)


def parse_host(text: str) -> str:
    """A DNS name or an IP address, in its one normal spelling."""
    host = normalise(text.strip())
    if is_address(address := host.removeprefix("[").removesuffix("]")):
        return str(ipaddress.ip_address(address))
    if not is_host_name(host):
        hint = " (leave out the scheme, port and path)" if re.search("[:/]", host) else ""
        raise ValueError(f"{quote(text)} is not a DNS name or an IP address{hint}")
    return host


def parse_pattern(text: str) -> str:
    """A host, or `*.` and a DNS name."""
    pattern = normalise(text.strip())
    return pattern if pattern.startswith("*.") and is_host_name(pattern[2:]) else parse_host(text)


def patterns_for(name: str) -> Iterator[str]:
    """Every pattern that covers `name`, the most exact first."""
    yield name
    name = name[-MAX_NAME - 2 :]  # no pattern is longer, and each turn copies what is left
    while name := name.partition(".")[2]:
        yield f"*.{name}"


def covers(patterns: Collection[str], host: str) -> bool:
    return "*" in patterns or any(pattern in patterns for pattern in patterns_for(host))


def parse_long_name(name: str, domains: Sequence[str]) -> AliasId | None:
    """The Service that `NAME.NAMESPACE.svc` or `NAME.NAMESPACE.svc.DOMAIN` stands for."""
    match name.split(".", 3):
        case [service, namespace, "svc", *domain] if not domain or domain[0] in domains:
            return AliasId(namespace, service)
    return None


def domain_from_search_list(resolv_conf: str) -> str:
    """The kubelet puts `svc.DOMAIN` in every Pod's search list."""
    found = re.search(r"(?m)^search\b.*[ \t]svc\.(\S+)", resolv_conf)
    return normalise(found[1]) if found else DEFAULT_DOMAIN


@lru_cache(maxsize=4096)
def join_host_port(host: str, port: int, default: int | None = None) -> str:
    host = f"[{host}]" if ":" in host else host
    return host if port == default else f"{host}:{port}"


def quote(text: object) -> str:
    """Somebody else's text, made short and harmless for a message."""
    shown = ascii(text)
    return shown if len(shown) <= 300 else f"{shown[:300]}..."
