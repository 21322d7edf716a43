"""`cluster-api`: runs the writer of control plane aliases until a signal."""

import signal
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import structlog
import trio

from egress_proxy.controller.cluster_api import EndpointWriter
from egress_proxy.listen import address_of, listen
from egress_proxy.model.names import Endpoint
from egress_proxy.model.ramps import Ramps
from egress_proxy.report.http_server import admin_routes, serve_routes
from egress_proxy.report.metrics import Samples
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.feeds import Source, all_listed, source_samples

log = structlog.get_logger()


async def keep_aliases(
    kubeconfig: Path | None, admin: Endpoint, ramps: Ramps, domains: Sequence[str]
) -> None:
    writer = EndpointWriter(Api(kubeconfig), ramps, domains)
    sources: list[Source] = [writer.services, writer.clusters]
    listener = listen(*admin)

    async def samples() -> AsyncIterator[Samples]:
        yield source_samples(sources)

    # Ready with no Clusters to list, or `helm --wait` would fail where Cluster API is installed later.
    routes = admin_routes(writer.services.listed.is_set, samples)

    async def write() -> None:
        await all_listed(sources)
        await writer.queue.run()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            log.info("admin listening", address=address_of(listener))
            nursery.start_soon(serve_routes, listener, routes)
            for source in sources:
                nursery.start_soon(source.run)
            nursery.start_soon(write)
            await anext(signals)
            nursery.cancel_scope.cancel()
