"""`serve`: assembles a ramp, runs it until a signal, and drains it."""

import itertools
import signal
import ssl
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import structlog
import trio
from cryptography import x509

from egress_proxy.certs.contexts import Trust, memory_file
from egress_proxy.certs.expiry import Expiry
from egress_proxy.certs.leaves import Issuer
from egress_proxy.connection.downstream.accept import Listener
from egress_proxy.connection.downstream.limits import ROW_BYTES, Columns, ConnectionLimits
from egress_proxy.connection.io.compiled import load as compiled
from egress_proxy.connection.io.socket_state import reset_unless_closed
from egress_proxy.listen import address_of, listen, listen_in_rows
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.real_names import RealNames
from egress_proxy.model.results import BadInput
from egress_proxy.ramp import issuing
from egress_proxy.ramp.admin_guard import AdminGuard, Verdicts
from egress_proxy.ramp.alias_states import AliasStates
from egress_proxy.ramp.memory import default_limit
from egress_proxy.ramp.preflight import check_sources, trio_problem
from egress_proxy.ramp.secret_answers import MAX_QUESTION, SecretAnswers
from egress_proxy.ramp.settings import CONNECT, Listen, RampSettings, WorkerConfig, default_ca_dir
from egress_proxy.ramp.supervisor import Supervisor
from egress_proxy.ramp.tuning import connections_allowed
from egress_proxy.ramp.worker import Worker
from egress_proxy.report.http_server import Guarded, Reply, Routes, admin_routes, serve_routes
from egress_proxy.report.metrics import Metric, Samples
from egress_proxy.sources import feeds
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.csr import SIGNER
from egress_proxy.sources.manifests import read_file

ROOTS_PATIENCE = 2.0  # seconds to learn the real names; a ramp that cannot still serves all else

log = structlog.get_logger()


class Ramp:
    _workers: Worker | Supervisor

    def __init__(self, settings: RampSettings) -> None:
        """Whatever the operator can have got wrong is found here, before anything runs."""
        self._settings = settings
        self._ready = False
        self._facts = settings.empty_facts()
        self._expiry = Expiry()
        self._answers = SecretAnswers()
        self._policy = feeds.from_policy(settings.policy, self._put)
        self._sources = [*self._policy]
        self._api: Api | None = None
        if settings.aliases:
            self._sources += feeds.from_files(settings.aliases, self._put, self._mistaken)
        else:
            api = self._api = Api(settings.kubeconfig)
            self._sources += feeds.from_cluster(
                api, self._facts, self._put, identified=self._answers.service_changed
            )
            self._sources += feeds.from_ramps(api, settings.ramp_namespace, self._put)
        check_sources(settings.source_addresses)
        self._trio_problem = trio_problem()
        roots = upstream_roots(settings.upstream_ca)
        allowed = connections_allowed() * settings.workers
        ports = [_listeners(each, settings.workers) for each in settings.listen]
        self._rows: list[Sequence[Listener]] = list(zip(*ports, strict=True))  # one for each worker
        self._admin = listen(*settings.admin)
        own = [sock.getsockname()[:2] for sock in [self._admin, *(each.sock for each in self._rows[0])]]
        limit = min(settings.limits.max_connections or allowed, allowed)
        memory_limit = settings.limits.memory_limit or default_limit()
        self._buckets, self._bucket_numbers = memory_file(), itertools.count()
        self._config = WorkerConfig(
            settings, roots, own, limit, memory_limit, not self._trio_problem, self._buckets.fileno()
        )
        self._states = AliasStates(self._facts)
        self._ca_dir = settings.ca_dir or (default_ca_dir() if settings.aliases else None)
        self._real_names: issuing.RealNamesInFolder | None = None
        if self._ca_dir:
            issuer, self._roots = issuing.embedded(
                self._ca_dir, settings.domains, settings.leaf_lifetime, self._expiry, self._root_changed
            )
            names = RealNames(settings.intercept_hosts)
            self._real_names = issuing.RealNamesInFolder(self._ca_dir, names, issuer, self._expiry)
            self._facts.put(Kind.REAL_NAMES, None, self._real_names.refresh(self._facts.table))
            self._issuer: Issuer = issuer
        else:
            self._issuer, self._roots = issuing.by_signer(
                api, settings.ramp_namespace, self._root_changed, self._put
            )

    async def run(self) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                shared = nursery, self._config, self._facts, self._issuer
                if len(self._rows) == 1:
                    limit, board = self._config.max_connections, memoryview(bytearray(ROW_BYTES))
                    self._workers = Worker(
                        *shared, self._rows[0], ConnectionLimits(limit, limit, board, 0, Columns())
                    )
                else:
                    self._workers = Supervisor(*shared, self._rows)
                self._announce()
                nursery.start_soon(serve_routes, self._admin, self._routes(nursery), None, MAX_QUESTION)
                for source in (*self._sources, self._roots):
                    nursery.start_soon(source.run)
                nursery.start_soon(self._expiry.run)
                nursery.start_soon(self._report_bad_aliases)
                nursery.start_soon(self._open_when_listed, starting := trio.CancelScope())

                await anext(signals)
                starting.cancel()
                self._ready = False
                log.info("draining")
                await trio.sleep(self._settings.limits.drain_delay)
                await self._workers.drain()
                nursery.cancel_scope.cancel()

    def _routes(self, nursery: trio.Nursery) -> Routes:
        """A route that names a tenant must be `Guarded(guard.check, route)`."""
        guard = AdminGuard(self._facts, self._policy, Verdicts(nursery, self._api) if self._api else None)
        return {
            **admin_routes(self._is_ready, self._samples, guard.check),
            "/connections": Guarded(guard.check, self._connections),
            "/secrets": partial(self._answers.answer, self._facts),
        }

    async def _connections(self, _: bytes) -> Reply:
        try:
            parts = [msgspec.json.encode(rows)[1:-1] async for rows in self._workers.connections() if rows]
        except trio.TooSlowError:
            return Reply(503, b"a worker did not answer\n")
        return Reply(200, b"[%s]\n" % b",".join(parts), b"application/json")

    def _is_ready(self) -> bool:
        return self._ready and (isinstance(self._workers, Worker) or self._workers.serving)

    async def _open_when_listed(self, scope: trio.CancelScope) -> None:
        """Early clients wait in the listen queue, rather than hear that their alias is unknown."""
        with scope:
            await feeds.all_listed(self._sources)
            with trio.move_on_after(ROOTS_PATIENCE):
                await self._roots.listed.wait()
            await self._workers.open()
            if not self._facts.identifies:
                log.warning("callers have no identity: everyone may use every alias")
            self._ready = True
            log.info("ready", aliases=len(self._facts.table))

    def _announce(self) -> None:
        for sock, port in self._rows[0]:
            if port == CONNECT:
                log.info("connect listening", address=address_of(sock))
            else:
                log.info("listening", address=address_of(sock), port=port)
        log.info("admin listening", address=address_of(self._admin))
        log.info(
            "starting",
            ramp=self._settings.ramp_name,
            cluster_domains=self._settings.domains,
            trust=str(self._ca_dir / "ca.crt") if self._ca_dir else SIGNER,
            max_connections=self._config.max_connections,
            memory_limit=self._config.memory_limit,
            workers=len(self._rows),
            openssl=ssl.OPENSSL_VERSION,
            forwarding=compiled.STATE,
        )
        if (wanted := self._settings.limits.max_connections or 0) > self._config.max_connections:
            log.warning(
                "--max-connections is more than the file limit can carry",
                wanted=wanted,
                using=self._config.max_connections,
                cure="raise the hard limit on open files (each connection takes two), or add --workers",
            )
        for cause in filter(None, [self._trio_problem, compiled.PROBLEM]):
            log.warning("taking a slower, public path", cause=cause)

    def _put(self, kind: Kind, key: Any, value: Any) -> None:
        limited = isinstance(value, Alias) and (value.rate_limit or value.back_off)
        if limited and key not in self._facts.buckets:
            # No number is used twice, so a worker that lags behind cannot spend another alias's tokens.
            self._workers.put(Kind.BUCKET, key, next(self._bucket_numbers))
        self._workers.put(kind, key, value)
        if kind is Kind.SERVICE and not isinstance(value, Alias) and key in self._facts.buckets:
            self._workers.put(Kind.BUCKET, key, None)
        self._states.changed(kind, key)
        if self._real_names and self._real_names.lacks_root(value, self._facts.table):
            try:
                self._put(Kind.REAL_NAMES, None, self._real_names.refresh(self._facts.table))
            except BadInput as error:
                log.error("cannot make a real name's root", cause=str(error))

    def _mistaken(self, service: AliasId, cause: str | None) -> None:
        self._states.mistaken(service, cause)

    def _root_changed(self, root: x509.Certificate) -> None:
        self._workers.expect(root)

    async def _report_bad_aliases(self) -> None:
        await feeds.all_listed(self._sources)
        await self._states.report()

    async def _samples(self) -> AsyncIterator[Samples]:
        async for batch in self._workers.samples():
            yield batch
        yield {
            (Metric.MAX_OPEN, ()): self._config.max_connections,
            (Metric.MAX_MEMORY, ()): self._config.memory_limit,
            **await self._states.samples(),
            **feeds.source_samples([*self._sources, self._roots]),
            **self._expiry.samples(),
        }


def _listeners(wanted: Listen, count: int) -> list[Listener]:
    for sock in (sockets := listen_in_rows(*wanted.at, count)):
        reset_unless_closed(sock)
    return [Listener(sock, wanted.stands_for or sock.getsockname()[1]) for sock in sockets]


def upstream_roots(file: Path | None) -> bytes | None:
    try:
        Trust(roots := read_file(file) if file else None, system_roots=False)
    except ValueError as error:
        raise BadInput(f"{file}: {error}") from None
    return roots
