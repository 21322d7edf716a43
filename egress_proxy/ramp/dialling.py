"""Assembles the way to remotes from a ramp's settings."""

import trio

from egress_proxy.certs.contexts import Trust
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.upstream.connect import Connector
from egress_proxy.connection.upstream.guard import AddressGuard
from egress_proxy.connection.upstream.resolve import Resolver
from egress_proxy.connection.upstream.tcp import Dialer
from egress_proxy.connection.upstream.tls import RemoteTls
from egress_proxy.model.facts import Facts
from egress_proxy.ramp.settings import WorkerConfig


def start_connector(nursery: trio.Nursery, config: WorkerConfig, facts: Facts) -> Connector:
    """With a poller of its own, which is then running."""
    settings, poller = config.settings, Poller()
    nursery.start_soon(poller.replace_trios_wait if config.replace_trios_wait else poller.run)
    return Connector(
        Resolver(nursery, settings.resolver, settings.limits.connect_timeout, serve_stale=True),
        AddressGuard(facts, config.own_ports, settings.upstream_proxy),
        Dialer(poller, settings.source_addresses, settings.workers),
        RemoteTls(Trust(config.upstream_roots, system_roots=True)),
        settings.upstream_proxy,
    )
