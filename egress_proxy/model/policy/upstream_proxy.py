"""The site's CONNECT proxy, and the remotes that go round it."""

from base64 import b64encode
from dataclasses import dataclass, field
from os import fsencode
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from egress_proxy.model.names import covers, is_address, join_host_port, parse_host, parse_pattern
from egress_proxy.model.parsers import split_list
from egress_proxy.model.policy.guard import Range, parse_address, parse_range


class NoProxy(NamedTuple):
    patterns: tuple[str, ...] = ()
    ranges: tuple[Range, ...] = ()


@dataclass(frozen=True, slots=True)
class UpstreamProxy:
    host: str
    port: int
    user: bytes | None = field(default=None, repr=False)
    password: bytes = field(default=b"", repr=False)
    no_proxy: NoProxy = field(default_factory=NoProxy)

    def __str__(self) -> str:
        return join_host_port(self.host, self.port)

    @property
    def authorization(self) -> bytes | None:
        return None if self.user is None else b"Basic " + b64encode(self.user + b":" + self.password)

    def carries(self, host: str) -> bool:
        """A range matches only a literal address, since the proxy's site may have no DNS for the rest."""
        if covers(self.no_proxy.patterns, host):
            return False
        return not (is_address(host) and any(parse_address(host) in each for each in self.no_proxy.ranges))


def parse_proxy(text: str) -> UpstreamProxy:
    """The error quotes none of `text`, which may hold a password."""
    try:
        url = urlsplit(text)
        if url.scheme != "http" or url.path not in ("", "/") or url.query or url.fragment or not url.port:
            raise ValueError
        host = parse_host(url.hostname or "")
    except ValueError:
        raise ValueError(
            "expected http://[USER:PASSWORD@]HOST:PORT, with any / ? # [ ] % in the password percent-encoded"
        ) from None
    user = None if url.username is None else unquote_to_bytes(fsencode(url.username))
    return UpstreamProxy(host, url.port, user, unquote_to_bytes(fsencode(url.password or "")))


def parse_no_proxy(text: str) -> NoProxy:
    """`.example.com` is what NO_PROXY lists usually hold: the name, and all below it."""
    patterns: list[str] = []
    ranges: list[Range] = []
    for item in split_list(text.replace(" ", ",")):
        if "/" in item:
            ranges.append(parse_range(item))
        elif item.startswith("."):
            patterns += parse_pattern(item[1:]), parse_pattern(f"*{item}")
        else:
            patterns.append(item if item == "*" else parse_pattern(item))
    return NoProxy(tuple(patterns), tuple(ranges))
