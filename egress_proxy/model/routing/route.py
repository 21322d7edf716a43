"""Where one connection goes, as a value."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from hashlib import blake2s

from egress_proxy.model.aliases.alias import Alias, Mode, Protocol
from egress_proxy.model.names import AliasId, join_host_port
from egress_proxy.model.real_names import RealName
from egress_proxy.model.results import Reason
from egress_proxy.model.routing.target import Target
from egress_proxy.model.secrets.credentials import Credentials, Pair

WEB_PORTS = (80, 443)
HTTP_ALPN = (b"h2", b"http/1.1", b"http/1.0")


class Wire(Enum):
    """How the client opened."""

    TLS = auto()
    HTTP = auto()
    H2C = auto()
    POSTGRESQL = auto()  # in the clear
    RAW = auto()  # anything else, or nothing yet

    __hash__ = object.__hash__  # Enum's own is written in Python


@dataclass(frozen=True, slots=True)
class Route:
    alias: AliasId  # the one that was dialled: it owns the leaf and the log line
    effective_alias: Alias  # whose settings apply: the same one, or the one that it imports
    target: Target
    protocol: Protocol | None
    hosts: frozenset[str] = frozenset()  # the names and patterns that a request may carry as its Host
    would_deny: Reason | None = None  # why, if only `enforcement: report` lets it through
    fallbacks: tuple[Target, ...] = ()  # and the hosts of `split`
    credentials: Credentials | None = None  # for HTTP
    login: Pair | None = field(default=None, repr=False)  # for PostgreSQL
    real_name: RealName | None = None  # if the client dialled that, and so gets its leaf
    # These three are for the log and the metrics.
    label: str | None = field(init=False, compare=False)  # None for a host that has no alias
    mode: Mode = field(init=False, compare=False)
    remote: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)
        settle("label", str(self.alias) if self.alias.name else None)
        settle("mode", Mode.REENCRYPT if self.target.tls else Mode.PASSTHROUGH)
        settle("remote", join_host_port(self.target.host, self.target.port))

    def order(self, draw: int) -> list[Target]:
        """The targets to try, for traffic that has drawn this number from 0 to 99."""
        alias = self.effective_alias
        usual = [self.target, *(each for each in self.fallbacks if each.host in alias.fallbacks)]
        for host, percent in alias.split:
            draw -= percent
            if draw < 0:
                chosen = [each for each in (self.target, *self.fallbacks) if each.host == host]
                return list(dict.fromkeys([*chosen, *usual]))
        return usual

    def carries_http(self, dialled: int, agreed: str | None, offered: Collection[bytes]) -> bool:
        """Whether a decrypted stream should be read as HTTP. Many remotes speak it and ignore ALPN."""
        if self.protocol:
            return self.protocol is Protocol.HTTP
        if agreed:
            return agreed.encode() in HTTP_ALPN
        return bool(self.credentials) or dialled in WEB_PORTS or any(name in HTTP_ALPN for name in offered)


def draw_for(text: str) -> int:
    """For `Route.order`, where the same connection must draw the same number each time."""
    return int.from_bytes(blake2s(text.encode(), digest_size=4).digest()) % 100
