"""What an import does with annotations of its own."""

from collections.abc import Callable
from dataclasses import replace

from egress_proxy.model.alias import Alias

# An import may repeat these, if it says what its origin does. Each has the test for that.
_AGREES: dict[str, Callable[[Alias, Alias], bool]] = {
    "mode": lambda own, origin: own.mode is origin.mode,
    "host-header": lambda own, origin: own.preserve_host == origin.preserve_host,
    "server-name": lambda own, origin: own.server_name == (origin.server_name or origin.target),
    "remote-tls": lambda own, origin: own.legacy_tls == origin.legacy_tls,
    "also-hosts": lambda own, origin: {*own.also_hosts} == {*origin.also_hosts},
    "pool": lambda own, origin: origin.pool or not own.pool,  # doing without is the import's own affair
    # A key means other roots in another namespace's ConfigMap.
    "remote-ca": lambda own, origin: (
        own.remote_ca == origin.remote_ca and own.id.namespace == origin.id.namespace
    ),
}


def disagreement(own: Alias, origin: Alias) -> str | None:
    """The first annotation of the import that its origin would overrule."""
    for key, agrees in _AGREES.items():
        if key in own.stated and not agrees(own, origin):
            return f"an import takes egress-proxy/{key} from {origin.id}, and its own differs; remove it"
    return None


def as_imported(own: Alias, origin: Alias) -> Alias:
    """The origin, as the import's connections use it."""
    return origin if own.pool else replace(origin, pool=False)
