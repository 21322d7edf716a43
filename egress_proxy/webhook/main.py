"""`webhook`: serves admission until a signal. It writes nothing to the cluster."""

import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import structlog
import trio

from egress_proxy.connection.upstream.resolve import Resolver
from egress_proxy.listen import address_of, listen
from egress_proxy.model.names import Endpoint
from egress_proxy.model.ramps import Ramps
from egress_proxy.report.http_server import admin_routes, serve_routes
from egress_proxy.report.metrics import Samples
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.namespaces import watch_namespaces
from egress_proxy.sources.feeds import Source, all_listed, from_policy, source_samples
from egress_proxy.sources.mirror import Mirror
from egress_proxy.webhook.aliases import Aliases
from egress_proxy.webhook.certificate import ServingCertificate
from egress_proxy.webhook.private_paths import PrivatePaths
from egress_proxy.webhook.routes import routes

STOP_DELAY = 3.0  # seconds; the API server calls a stopping Pod until it hears of it

log = structlog.get_logger()


@dataclass(frozen=True)
class WebhookSettings:
    kubeconfig: Path | None
    domains: tuple[str, ...]
    listen: Endpoint
    admin: Endpoint
    namespace: str
    cert_secret: str
    ramp_namespace: str
    ramp_service: str
    policy: Path | None
    trust_selector: str
    refuse_bad_aliases: bool
    private_paths: bool | None
    resolver: Endpoint | None


class Webhook:
    def __init__(self, settings: WebhookSettings) -> None:
        self._settings = settings
        self._ready = False
        api, ramps = Api(settings.kubeconfig), Ramps(settings.ramp_namespace, settings.ramp_service)
        self._aliases = Aliases(api, settings.domains, ramps)
        self._certificate = ServingCertificate(api, settings.namespace, settings.cert_secret)
        self._trusting = Mirror[str, bool](lambda *_: None)
        self._sources: list[Source] = [
            *self._aliases.sources,
            *from_policy(settings.policy, self._aliases.facts.put),
            watch_namespaces(api, "namespaces", settings.trust_selector, self._trusting),
            self._certificate.watch,
        ]
        self._admin, self._listener = listen(*settings.admin), listen(*settings.listen)
        private = settings.private_paths
        if private is None:
            private = not ip_address(self._listener.getsockname()[0]).is_loopback
        self._private = PrivatePaths(api) if private else None
        if self._private:
            self._sources.append(self._private.watch)

    async def run(self) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                log.info("admin listening", address=address_of(self._admin))
                log.info("webhook listening", address=address_of(self._listener))
                self._aliases.resolve = Resolver(nursery, self._settings.resolver).resolve
                nursery.start_soon(
                    serve_routes, self._admin, admin_routes(lambda: self._ready, self._samples)
                )
                for source in self._sources:
                    nursery.start_soon(source.run)
                nursery.start_soon(self._serve_when_listed)
                await anext(signals)
                await trio.sleep(STOP_DELAY)
                nursery.cancel_scope.cancel()

    async def _serve_when_listed(self) -> None:
        await all_listed(self._sources)
        if not self._certificate.loaded.is_set():
            log.warning("waiting for the certificate", source=self._certificate.title)
        await self._certificate.loaded.wait()
        if self._private and not self._private.written.is_set():
            log.warning("waiting for the private paths", cure="give the controller --private-paths")
            await self._private.written.wait()
        self._ready = True
        log.info("ready")
        paths = routes(self._aliases, self._has_trust, self._settings.refuse_bad_aliases, self._private)
        await serve_routes(self._listener, paths, self._certificate.context)

    def _has_trust(self, namespace: str) -> bool:
        return namespace in self._trusting.known or not self._settings.trust_selector

    async def _samples(self) -> AsyncIterator[Samples]:
        yield source_samples(self._sources)
