"""The ramps of one installation: their names, and which of them DNS leads each namespace to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from egress_proxy.model.names import LABEL, AliasId, quote

DEFAULT_RAMP = "default"
MAX_NAME = 40  # characters, which leaves room in the 63 of its Services' names
OTHERS = "*"  # stands for each namespace that is not named


def parse_ramp_name(text: str) -> str:
    if not LABEL.fullmatch(name := text.strip().lower()) or len(name) > MAX_NAME:
        raise ValueError(f"{quote(text)} is not a ramp's name: up to {MAX_NAME} letters, digits and hyphens")
    return name


def object_name(base: str, ramp: str) -> str:
    return base if ramp == DEFAULT_RAMP else f"{base}-{ramp}"


def ramp_named(base: str, name: str) -> str | None:
    """The reverse of `object_name`."""
    ramp = name.removeprefix(base).removeprefix("-") or DEFAULT_RAMP
    return ramp if object_name(base, ramp) == name else None


class Ramps(NamedTuple):
    """Where the default ramp is. Each other one is beside it, with its own name added to these."""

    namespace: str = "egress-system"
    service: str = "egress-proxy"
    account: str = "egress-proxy"

    def service_of(self, ramp: str) -> AliasId:
        return AliasId(self.namespace, object_name(self.service, ramp))

    def full_name(self, ramp: str, domains: Sequence[str]) -> str:
        """Of its Service, as an externalName needs it."""
        return self.service_of(ramp).long_names(domains)[-1]

    def account_of(self, ramp: str) -> str:
        """Its ServiceAccount, as NAMESPACE:NAME."""
        return f"{self.namespace}:{object_name(self.account, ramp)}"

    def with_service(self, service: AliasId | None) -> str | None:
        if not service or service.namespace != self.namespace:
            return None
        return ramp_named(self.service, service.name)

    def with_user(self, username: str) -> str | None:
        return ramp_named(f"system:serviceaccount:{self.account_of(DEFAULT_RAMP)}", username)


class Placement(NamedTuple):
    """The controller's word on one namespace. It trails the policy while that namespace moves."""

    steered: str  # the ramp that the DNS snippet names
    others: Mapping[str, float] = {}  # ramps that serve it too, each with the Unix time at which that ends


Steering = Mapping[str, Placement]  # by namespace, and OTHERS. It is empty where there is no snippet.


def placement_of(steering: Steering, namespace: str) -> Placement | None:
    return steering.get(namespace) or steering.get(OTHERS)
