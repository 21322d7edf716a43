"""What every connection of a worker shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from egress_proxy.certs.leaves import Leaves
from egress_proxy.connection.downstream.limits import ConnectionLimits
from egress_proxy.connection.plan import Plans
from egress_proxy.connection.relay.relay import Relay
from egress_proxy.connection.routing.router import Router
from egress_proxy.connection.upstream.connect import Connector
from egress_proxy.connection.upstream.failover import Failover
from egress_proxy.connection.upstream.pool import Pool
from egress_proxy.report.totals import Totals


@dataclass(frozen=True, slots=True)
class WorkerContext:
    open: set[Any]  # the connections themselves
    router: Router
    plans: Plans
    limits: ConnectionLimits
    connector: Connector
    failover: Failover
    pool: Pool
    leaves: Leaves
    relay: Relay
    totals: Totals
    write_line: Callable[[bytes], None]
    hello_timeout: float
    connect_timeout: float
    half_close_timeout: float
