"""What an ExternalName Service says, as a value."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from egress_proxy.model.aliases.failing_over import Part
from egress_proxy.model.aliases.rate import Rate
from egress_proxy.model.aliases.rules import Rule
from egress_proxy.model.names import AliasId


class Mode(StrEnum):
    PASSTHROUGH = auto()
    REENCRYPT = auto()


class Protocol(StrEnum):
    """What a port carries, as far as the ramp needs to know."""

    HTTP = auto()
    POSTGRESQL = auto()
    MYSQL = auto()
    SMTP = auto()
    OPAQUE = auto()

    @property
    def server_speaks_first(self) -> bool:
        return self in (Protocol.MYSQL, Protocol.SMTP)


class Port(NamedTuple):
    number: int
    target: int
    protocol: Protocol | None = None  # None: the Service does not say


@dataclass(frozen=True, slots=True)
class Alias:
    id: AliasId
    external_name: str = ""
    target: str = ""
    mode: Mode = Mode.PASSTHROUGH
    preserve_host: bool = False
    server_name: str | None = None
    remote_ca: str | None = None
    legacy_tls: bool = False
    pool: bool = True
    allow_requests: tuple[Rule, ...] = ()
    rate_limit: Rate | None = None
    timeout: float | None = None  # seconds
    back_off: bool = False
    fail_over_on: tuple[int, ...] = ()
    inspects_requests: bool = False  # it has an annotation that needs HTTP, even one that cannot be parsed
    credentials: str | None = None  # a Secret's name
    client_cert: str | None = None  # likewise
    fallbacks: tuple[str, ...] = ()
    split: tuple[Part, ...] = ()
    also_hosts: tuple[str, ...] = ()
    intercept: bool = False
    claim_ports: bool = False
    allow_namespaces: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()
    stated: frozenset[str] = frozenset()  # of an import: the annotations that it has, less the prefix
    narrowed_by: "Alias | None" = None  # as an import sees it: that import, if it adds bounds of its own
    problem: str | None = None  # why this alias is bad; the fields that did parse are kept

    def port(self, dialled: int) -> Port | None:
        if not self.ports:
            return Port(dialled, dialled)
        return next((port for port in self.ports if port.number == dialled), None)

    @property
    def secrets(self) -> set[AliasId]:
        return {AliasId(self.id.namespace, name) for name in (self.credentials, self.client_cert) if name}

    @property
    def real_name(self) -> str:
        """What a program that knows nothing of the alias calls its remote."""
        return self.server_name or self.target

    @property
    def other_hosts(self) -> tuple[str, ...]:
        return *self.fallbacks, *(part.host for part in self.split)

    @property
    def bounding(self) -> tuple["Alias", ...]:
        """The aliases whose `allow-requests` and `rate-limit` a request is held to."""
        return (self.narrowed_by, self) if self.narrowed_by else (self,)

    @property
    def remote_names(self) -> tuple[str, ...]:
        """Each name that the ramp itself dials or verifies for this alias."""
        return self.target, self.server_name or self.target, *self.other_hosts

    @property
    def remote_ports(self) -> list[int]:
        """The remote's ports that the ramp dials with TLS. HTTP that is bound for 80 goes to 443."""
        return [443 if port.target == 80 else port.target for port in self.ports]

    @property
    def real_names(self) -> tuple[str, ...]:
        """The outside names, wildcards included, that pass through on this alias's account."""
        return (self.target, *self.also_hosts) if self.mode is Mode.PASSTHROUGH else self.also_hosts
