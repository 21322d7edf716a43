"""Judges each address before it is dialled: against the policy, the cluster, and the ramp's own ports."""

import socket
from collections.abc import Callable, Iterable
from functools import lru_cache

from egress_proxy.model.facts import Facts
from egress_proxy.model.names import fixed_address, is_cluster_name
from egress_proxy.model.policy.guard import Address, parse_address
from egress_proxy.model.policy.upstream_proxy import UpstreamProxy
from egress_proxy.model.results import Reason
from egress_proxy.model.routing.target import Target

REMEMBERED = 16384  # verdicts


class AddressGuard:
    def __init__(
        self, facts: Facts, own_ports: Iterable[tuple[str, int]], proxy: UpstreamProxy | None = None
    ) -> None:
        self._facts, self._proxy = facts, proxy
        self._own = [(parse_address(host or "::"), port) for host, port in own_ports]
        self._verdict = lru_cache(REMEMBERED)(self._judge)
        self.pod_addresses = facts.pods.addresses
        self.dependants: list[Callable[[], None]] = [self._verdict.cache_clear]  # each forgets its verdicts

    def forget(self) -> None:
        for forget in self.dependants:
            forget()

    def objection(self, target: Target, address: str) -> Reason | None:
        """Pods come and go all the time, so that part is not remembered."""
        if self._proxy and self._proxy.carries(target.host):
            if is_cluster_name(target.host, self._facts.table.domains):
                return Reason(f"{target.host} is a name inside this cluster", "dial its Service directly")
            if not (fixed := fixed_address(target.host)):
                return None
            address = fixed  # the proxy's own is the operator's choice
        return self._facts.in_the_cluster(address) or self._verdict(
            target.owner.namespace, address, target.port
        )

    def _judge(self, namespace: str, text: str, port: int) -> Reason | None:
        address = parse_address(text)
        for host in (host for host, own in self._own if own == port):
            if address == host or address.is_unspecified or (host.is_unspecified and _is_local(address)):
                return Reason(f"{address} port {port} is the ramp itself", "point the alias at its remote")
        return self._facts.out_of_range(namespace, address)


def _is_local(address: Address) -> bool:
    """Asks the routing table; nothing is sent. Binding alone would not tell under ip_nonlocal_bind."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
            probe.connect(probe.getsockname())
    except OSError:
        return address.is_loopback
    return True
