"""`controller`: assembles the signer and the writers, and runs them until a signal."""

import signal
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

import structlog
import trio

from egress_proxy.certs.authority import Authority, Files, new_files
from egress_proxy.certs.bundle import TRUST
from egress_proxy.certs.expiry import Expiry
from egress_proxy.certs.profiles import make_root
from egress_proxy.certs.real_names import HostCa, HostCas, described
from egress_proxy.connection.upstream.resolve import Resolver
from egress_proxy.controller.ca_secret import CaSecret
from egress_proxy.controller.handovers import Handovers
from egress_proxy.controller.private_paths import PathWriter
from egress_proxy.controller.queue import Queue
from egress_proxy.controller.real_names import RealNameRoots
from egress_proxy.controller.reconciler import AliasReconciler
from egress_proxy.controller.settings import ControllerSettings
from egress_proxy.controller.signer import Signer
from egress_proxy.controller.snippet import SnippetWriter
from egress_proxy.controller.trust import TrustPublisher
from egress_proxy.controller.webhook_certificate import WebhookCertificate
from egress_proxy.listen import address_of, listen
from egress_proxy.model.facts import Kind
from egress_proxy.model.policy.policy import Policy
from egress_proxy.model.ramps import Ramps
from egress_proxy.model.results import BadInput
from egress_proxy.model.routing.access import intercepted
from egress_proxy.report.http_server import admin_routes, serve_routes
from egress_proxy.report.metrics import Metric, Samples
from egress_proxy.sources.cluster.api import Api, ApiError
from egress_proxy.sources.feeds import Source, all_listed, from_policy, source_samples

CA_PATIENCE = 5.0  # seconds for a CA to appear, before trying to make one again or reporting none

log = structlog.get_logger()


class Controller:
    _authority: Authority

    def __init__(self, settings: ControllerSettings) -> None:
        self._settings = settings
        self._ready = False
        self._secret_seen = False
        self._has_ca = trio.Event()
        self._expiry = Expiry()
        api = Api(settings.kubeconfig)
        self._secret = CaSecret(api, settings.namespace, settings.ca_secret)
        self._secret_watch = self._secret.watch(self._ca_changed)
        self._trust = TrustPublisher(api, settings.trust_selector, settings.ramp_namespace)
        self._reconciler = AliasReconciler(
            api,
            settings.domains,
            Ramps(settings.ramp_namespace, settings.ramp_service, settings.ramp_account),
            links=settings.external_webhook,
            namespace=settings.namespace,
        )
        table = self._reconciler.facts.table
        self._real_names = RealNameRoots(
            api, settings.namespace, settings.intercept_hosts, table, self._roots_changed
        )
        self._trust.host_cas_for, self._trust.copy_changed = self._host_cas_for, self._copy_changed
        self._handovers = Handovers(api, self._reconciler, bool(settings.dns_configmap), self._trust.propose)
        self._reconciler.ramps_changed = self._handovers.refresh
        self._reconciler.interception_changed, self._reconciler.is_trusted = (
            self._interception_changed,
            self._is_trusted,
        )
        self._signer = Signer(
            api,
            lambda: self._authority,
            self._reconciler.facts,
            self._real_names,
            timedelta(seconds=settings.leaf_lifetime),
            lambda: all_listed(self._sources),
        )
        self._policy = from_policy(settings.policy, self._policy_changed)
        self._sources: list[Source] = [self._secret_watch, self._signer.watch, *self._trust.watches]
        self._sources += self._reconciler.sources + self._policy
        self._sources += self._real_names.sources
        self._queues: list[Queue[Any]] = [self._reconciler.status.queue, self._real_names.queue]
        if settings.dns_configmap:
            writer = SnippetWriter(api, *settings.dns_configmap, settings.dns_key, self._reconciler.snippet)
            self._reconciler.steering_changed = writer.refresh
            self._sources.append(writer.watch)
            self._queues.append(writer.queue)
        self._certificate = None
        if settings.webhook_secret:
            self._certificate = WebhookCertificate(api, settings.namespace, settings.webhook_secret)
            self._sources += self._certificate.sources
        self._paths = PathWriter(api) if settings.private_paths else None
        if self._paths:
            self._sources.append(self._paths.watch)
        self._admin = listen(*settings.admin)

    async def run(self) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                log.info("admin listening", address=address_of(self._admin))
                self._reconciler.resolve = Resolver(nursery, self._settings.resolver).resolve
                nursery.start_soon(
                    serve_routes, self._admin, admin_routes(lambda: self._ready, self._samples)
                )
                self._roots_changed({})
                self._real_names.refresh()
                for source in self._sources:
                    nursery.start_soon(source.run)
                if self._certificate:  # it needs no CA, and Pods cannot be made without it
                    nursery.start_soon(self._certificate.run)
                if self._paths:
                    nursery.start_soon(self._paths.queue.run)
                nursery.start_soon(self._expiry.run)
                nursery.start_soon(self._start_reporting, nursery)
                nursery.start_soon(self._start_writing, nursery)
                await anext(signals)
                nursery.cancel_scope.cancel()

    async def _start_reporting(self, nursery: trio.Nursery) -> None:
        """Starts writing statuses even with no CA, since they must say that there is none."""
        await all_listed(self._sources)
        with trio.move_on_after(CA_PATIENCE):
            await self._has_ca.wait()
        for queue in self._queues:
            nursery.start_soon(queue.run)

    async def _start_writing(self, nursery: trio.Nursery) -> None:
        """Starts the writers once everything is listed, or they would delete what they have not yet seen."""
        await self._secret_watch.listed.wait()
        while not self._secret_seen:
            await self._make_ca()
            with trio.move_on_after(CA_PATIENCE):
                await self._has_ca.wait()
        await self._has_ca.wait()
        await all_listed(self._policy)  # it says which ramp may have which leaves
        nursery.start_soon(self._signer.queue.run)  # a fault in an optional part must not stop leaves
        await all_listed(self._sources)
        nursery.start_soon(self._trust.queue.run)
        nursery.start_soon(self._handovers.queue.run)
        self._handovers.refresh()
        self._ready = True
        log.info("ready")

    async def _make_ca(self) -> None:
        if self._settings.supplied_ca:
            log.warning("waiting for the CA", source=self._secret.title)
            return
        await self._trust.copies_watch.listed.wait()
        if self._trust.published_before:
            if not self._secret_seen:
                copy = f"{self._settings.ramp_namespace}/{TRUST}"
                cure = f"restore it, or delete the ConfigMap {copy} to start afresh"
                log.error("Pods trust a CA whose Secret is missing", source=self._secret.title, cure=cure)
            return
        try:
            await self._secret.create(new_files(make_root(self._settings.domains)))
            log.info("made a CA, and discarded its root's key", source=self._secret.title)
        except ApiError as error:
            if error.status != 409:
                log.error("cannot make a CA", source=self._secret.title, cause=str(error))

    def _ca_changed(self, files: Files | None) -> None:
        """A bad or deleted Secret leaves the last good CA in use.

        The status follows the Secret all the same, so that it agrees with a replica that has restarted.
        """
        self._secret_seen = True
        try:
            if files is None:
                raise BadInput("it was deleted; restore it before the controller restarts")
            self._authority = authority = Authority.load(files)
        except BadInput as error:
            log.error("CA not loaded", source=self._secret.title, cause=str(error))
            self._reconciler.follow(None)
            return
        self._trust.publish(authority)
        self._expiry.follow(authority, self._settings.domains)
        self._reconciler.follow(authority)
        self._has_ca.set()
        log.info("CA loaded", roots=len(authority.roots), signing=authority.root.subject.rfc4514_string())

    def _copy_changed(self, namespace: str) -> None:
        self._reconciler.review_intercepting(namespace)
        if self._trust.steering != self._reconciler.facts.steering:
            self._reconciler.put(Kind.STEERING, None, self._trust.steering)

    # Real names.

    def _roots_changed(self, cas: HostCas) -> None:
        """Any tenant can cause this, so only those who intercept are looked at again."""
        names, facts = described(self._real_names.names, cas), self._reconciler.facts
        self._expiry.follow_real_names(cas)
        self._trust.follow_real_names(names)
        facts.put(Kind.REAL_NAMES, None, names)
        for namespace in facts.table.intercepting_namespaces():
            self._trust.queue.add(namespace)
            self._reconciler.review_intercepting(namespace)

    def _policy_changed(self, kind: Kind, key: None, policy: Policy) -> None:
        self._reconciler.put(kind, key, policy)
        self._interception_changed(self._reconciler.facts.table.intercepting_namespaces())

    def _interception_changed(self, namespaces: set[str]) -> None:
        self._real_names.refresh()
        for namespace in namespaces:
            self._trust.queue.add(namespace)

    def _host_cas_for(self, namespace: str) -> tuple[HostCa, ...]:
        cas = self._real_names.cas
        hosts = {host for host, _ in intercepted(self._reconciler.facts, namespace)}
        return tuple(cas[host] for host in sorted(hosts & cas.keys()))

    def _is_trusted(self, namespace: str, host: str) -> bool:
        return host in self._real_names.cas and self._trust.has_published(
            namespace, self._real_names.cas[host]
        )

    async def _samples(self) -> AsyncIterator[Samples]:
        outcomes: Samples = {
            (Metric.REQUESTS, (outcome,)): count for outcome, count in self._signer.outcomes.items()
        }
        yield {**source_samples(self._sources), **self._expiry.samples(), **outcomes}
