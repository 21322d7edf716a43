"""Connects to the first of a remote's addresses that answers."""

import errno
import socket
from collections.abc import Awaitable, Sequence

from egress_proxy.connection.io.compiled.load import open_socket
from egress_proxy.connection.io.fibers import current_fiber
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream.failures import Failures
from egress_proxy.connection.upstream.port_range import PortRange, search_all_ports
from egress_proxy.connection.upstream.ports import Ledger, Ports
from egress_proxy.connection.upstream.race import Race
from egress_proxy.model.names import Endpoint, join_host_port
from egress_proxy.model.policy.guard import parse_address
from egress_proxy.model.results import Refusal, Result

HEAD_START = 0.25  # seconds before the next address is tried as well (RFC 8305)
_ANY_SOURCE = [""]


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Dialer:
    def __init__(self, poller: Poller, sources: Sequence[str] = (), workers: int = 1) -> None:
        self._sources: dict[int, list[str]] = {}
        for source in dict.fromkeys(sources):
            self._sources.setdefault(family_of(source), []).append(source)
        self.poller = poller
        self._failures = Failures[Endpoint]()  # that one port is closed says nothing about another
        self.ports = Ports(PortRange.read(), workers)

    def dial(self, endpoints: Sequence[Endpoint]) -> Awaitable[Socket]:
        return self._race(endpoints) if len(endpoints) > 1 else self._connect(endpoints[0])

    async def _connect(self, endpoint: Endpoint, untried: list[str] | None = None) -> Socket:
        """`untried`: the source addresses that are left, after one had no port."""
        address, port = endpoint
        if address.startswith("::ffff:"):
            address = str(parse_address(address))
        sources = self._sources.get(family_of(address), []) if self._sources else _ANY_SOURCE
        if not sources:  # no firewall would know us
            raise Refusal(Result.CONNECT_FAILED, f"{address}: no --source-address is of its family")
        try:
            remote = Socket(self.poller, open_socket(address), address, tenant := current_fiber().tenant)
            try:
                account = remote.account = self.ports.take(address, port, tenant.name, len(sources))
                if account.scarce:
                    search_all_ports(remote.raw)
                if self._sources:
                    untried = untried or _in_turn(sources, account.ledger)
                    # The port is then chosen with the remote in mind, so there are as many for each remote.
                    remote.raw.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
                    remote.raw.bind((untried[0], 0))
                await remote.connect(port)
            except BaseException:
                remote.close()
                raise
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE) and self.poller.free_descriptors():
                return await self._connect(endpoint, untried)
            if error.errno == errno.EADDRNOTAVAIL:
                if untried and untried[1:]:
                    return await self._connect(endpoint, untried[1:])
                if any(_can_leave(source, address, port) for source in sources):
                    cause = f"the ramp has no local port left toward {join_host_port(address, port)}"
                    raise self.ports.refusal(f"{cause}: all are open or in TIME_WAIT") from None
            raise Refusal(Result.CONNECT_FAILED, f"{address}: {error.strerror}") from None
        return remote

    async def _race(self, endpoints: Sequence[Endpoint]) -> Socket:
        race = Race(current_fiber(), endpoints, self._connect, HEAD_START, self._failures)
        if remote := await race.run():
            return remote
        for each in race.refusals.values():
            if each.result is Result.OVER_LIMIT:  # that address would have served, so the others matter less
                raise Refusal(each.result, *each.reason)
        raise Refusal(Result.CONNECT_FAILED, "; ".join([each.detail for each in race.refusals.values()][:4]))


def _in_turn(sources: list[str], ledger: Ledger) -> list[str]:
    ledger.dials += 1
    first = ledger.dials % len(sources)
    return sources[first:] + sources[:first]


def _can_leave(source: str, address: str, port: int) -> bool:
    """A host with no address to send from gives the same error as one with no port. This sends nothing."""
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.bind((source, 0))
            probe.connect((address, port))
    except OSError:
        return False
    return True


_IP_BIND_ADDRESS_NO_PORT = 24  # linux/in.h
