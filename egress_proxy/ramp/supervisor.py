"""Runs several worker processes, and offers the same methods as one Worker."""

import math
import mmap
import os
import pickle
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import structlog
import trio
from cryptography import x509

from egress_proxy.certs.authority import KEY, key_in
from egress_proxy.certs.contexts import memory_file
from egress_proxy.certs.leaves import Issuer
from egress_proxy.certs.profiles import pem
from egress_proxy.connection.downstream.accept import Listener
from egress_proxy.connection.downstream.limits import ROW_BYTES, Columns
from egress_proxy.connection.tokens.cache import Tokens
from egress_proxy.connection.tokens.fetch import Fetcher
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.real_names import Subject
from egress_proxy.model.results import Refusal, Result
from egress_proxy.ramp.channel import Channel
from egress_proxy.ramp.dialling import start_connector
from egress_proxy.ramp.settings import WorkerConfig
from egress_proxy.report.connections import OpenConnection
from egress_proxy.report.metrics import Key, Metric, Samples

RESTART = 1.0  # seconds between two starts of one worker, at least
ANSWER = 1.0  # seconds that a scrape waits for a worker, before it uses that one's last figures
ANSWER_FOR_AN_ALIAS = 0.0003  # and this much more for each
GRACE = 2.0  # seconds past --drain-timeout, after which a worker is killed
HUNG = 20  # seconds of silence, after which a worker is killed
NO_WORKER_GRACE = 5.0  # seconds with no worker serving, after which the ramp is not ready

log = structlog.get_logger()


class Report:
    """One of a worker's, which comes in pickled batches."""

    def __init__(self) -> None:
        self.coming: list[bytes] = []
        self.latest: list[bytes] = []
        self.asked: trio.Event | None = None

    def finish(self) -> None:
        self.latest, self.coming = self.coming, []
        if self.asked is not None:
            self.asked.set()
        self.asked = None


class WorkerProcess:
    """One worker's process."""

    def __init__(self, process: subprocess.Popen[bytes], channel: Channel) -> None:
        self.process = process
        self.channel = channel
        self.serving = False
        self.unanswered = 0  # pings
        self.reports = defaultdict[str, Report](Report)

    def ask(self, name: str) -> trio.Event:
        if (report := self.reports[name]).asked is None:
            report.asked = trio.Event()
            self.channel.send("report", name)
        return report.asked

    def latest(self, name: str) -> Iterator[Any]:
        return map(pickle.loads, self.reports[name].latest)


async def _answer(channel: Channel, number: int, work: Callable[[], Awaitable[object]]) -> None:
    try:
        channel.send("answer", number, await work())
    except Refusal as refusal:
        channel.send("answer", number, refusal.outcome)


class Supervisor:
    def __init__(
        self,
        nursery: trio.Nursery,
        config: WorkerConfig,
        facts: Facts,
        issuer: Issuer,
        rows: Sequence[Sequence[Listener]],
    ) -> None:
        """We hold each worker's listeners too, so its clients wait in the queue while it is replaced."""
        self._nursery, self._config, self._facts, self._issuer, self._rows = (
            nursery,
            config,
            facts,
            issuer,
            rows,
        )
        self._workers: dict[int, WorkerProcess] = {}
        connector = start_connector(nursery, config, facts)
        self._guard = connector.guard
        self._tokens = Tokens(
            nursery, facts, Fetcher(connector, config.settings.limits.connect_timeout).fetch
        )
        self._columns = Columns()
        self._root: bytes | None = None
        self._open = self._draining = False
        self._last_served = -math.inf  # when a serving worker last died
        self._retired = defaultdict[Key, float](float, {(Metric.RESTARTS, ()): 0})  # so counters never fall
        self._board_file = memory_file()
        self._board_file.truncate(len(rows) * ROW_BYTES)
        self._board = mmap.mmap(self._board_file.fileno(), 0)
        for row in range(len(rows)):
            nursery.start_soon(self._keep_running, row)

    @property
    def serving(self) -> bool:
        """A short gap does not count, since clients wait it out in the listen queue."""
        serving = any(worker.serving for worker in self._workers.values())
        return serving or trio.current_time() < self._last_served + NO_WORKER_GRACE

    def put(self, kind: Kind, key: Any, value: Any) -> None:
        self._facts.put(kind, key, value)
        self._columns.admit(self._facts, kind, key)
        self._tell_all("put", kind, key, value)
        if kind is not Kind.POD:
            self._guard.forget()
        if kind is Kind.SECRET:
            self._tokens.review()

    def expect(self, root: x509.Certificate) -> None:
        self._root = pem(root)
        self._tell_all("root", self._root)

    async def open(self) -> None:
        self._open = True
        self._tell_all("open")
        while sum(worker.serving for worker in self._workers.values()) < len(self._rows):
            await trio.sleep(0.02)

    async def drain(self) -> None:
        self._draining = True
        for row in self._rows:
            for listener in row:
                listener.sock.close()
        self._tell_all("drain")
        with trio.move_on_after(self._config.settings.limits.drain_timeout + GRACE):
            while self._workers:
                await trio.sleep(0.02)

    async def _ask_all(self, name: str) -> None:
        """Raises TooSlowError."""
        with trio.fail_after(ANSWER + len(self._facts.table) * ANSWER_FOR_AN_ALIAS):
            for answered in [worker.ask(name) for worker in self._workers.values()]:
                await answered.wait()

    async def connections(self) -> AsyncIterator[list[OpenConnection]]:
        await self._ask_all("connections")
        for rows in [each for worker in self._workers.values() for each in worker.latest("connections")]:
            yield rows

    async def samples(self) -> AsyncIterator[Samples]:
        with suppress(trio.TooSlowError):
            await self._ask_all("samples")
        for key in [key for key in self._retired if key[0].is_by_alias and key[1][0]]:
            if not self._facts.table.get(AliasId(*key[1][0].split("/"))):
                del self._retired[key]
        totals = defaultdict[tuple[str, ...], dict[Key, float]](dict)  # by first label, so an alias at a time
        for batch in chain([dict(self._retired)], *[it.latest("samples") for it in self._workers.values()]):
            for key, value in batch.items():
                total = totals[key[1][:1]]
                before = total.get(key, 0)
                total[key] = max(before, value) if key[0] is Metric.UNANSWERED else before + value
            await trio.lowlevel.checkpoint()
        totals[()][Metric.WORKERS, ()] = sum(worker.serving for worker in self._workers.values())
        while totals:
            yield totals.popitem()[1]

    def _tell_all(self, *message: Any) -> None:
        for worker in self._workers.values():
            worker.channel.send(*message)

    async def _keep_running(self, row: int) -> None:
        while not self._draining:
            again = trio.current_time() + RESTART
            try:
                worker = self._workers[row] = self._start(row)
            except OSError as error:
                log.error("cannot start a worker", worker=row, cause=str(error))
            else:
                try:
                    await self._handle_messages(worker, row)
                finally:
                    self._reap(row)
            await trio.sleep_until(again)

    def _start(self, row: int) -> WorkerProcess:
        listeners = [(listener.sock.fileno(), listener.port) for listener in self._rows[row]]
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "egress_proxy.ramp.worker_main", str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},  # our modules, and no others
                stdin=subprocess.DEVNULL,
                pass_fds=[
                    theirs.fileno(),
                    self._board_file.fileno(),
                    self._config.buckets,
                    *(descriptor for descriptor, _ in listeners),
                ],
            )
        channel = Channel(ours)
        channel.send(self._config, listeners, self._board_file.fileno(), row, Columns(self._columns))
        for change in self._facts.everything():
            channel.send("put", *change)
        if self._root:
            channel.send("root", self._root)
        if self._open:
            channel.send("open")
        return WorkerProcess(process, channel)

    async def _handle_messages(self, worker: WorkerProcess, row: int) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(worker.channel.keep_sending)
            nursery.start_soon(self._ping, worker)
            async for message in worker.channel.messages():
                worker.unanswered = 0
                match message:
                    case ("serving",):
                        worker.serving = True
                        log.info("worker started", worker=row, pid=worker.process.pid)
                    case "batch", name, batch:
                        worker.reports[name].coming.append(batch)
                    case "reported", name:
                        worker.reports[name].finish()
                    case "issue", number, alias, key:
                        nursery.start_soon(_answer, worker.channel, number, partial(self._issue, alias, key))
                    case "token", number, grant, rejected:
                        nursery.start_soon(
                            _answer, worker.channel, number, partial(self._tokens.get, grant, rejected)
                        )
            nursery.cancel_scope.cancel()

    async def _ping(self, worker: WorkerProcess) -> None:
        while worker.unanswered < HUNG:
            worker.unanswered += 1
            worker.channel.send("ping")
            await trio.sleep(1)
        worker.process.kill()

    async def _issue(self, alias: Subject, key: bytes) -> bytes:
        try:
            return await self._issuer.issue(alias, key_in({KEY: key}, KEY))
        except Exception as error:
            raise Refusal(Result.NO_CERTIFICATE, str(error)) from None

    def _reap(self, row: int) -> None:
        worker = self._workers.pop(row)
        worker.process.kill()
        status = worker.process.wait()
        worker.channel.close()
        if worker.serving:
            self._last_served = trio.current_time()
        self._board[row * ROW_BYTES : (row + 1) * ROW_BYTES] = bytes(ROW_BYTES)
        for key, value in (item for batch in worker.latest("samples") for item in batch.items()):
            if key[0].is_counter:
                self._retired[key] += value
        if not self._draining:
            self._retired[Metric.RESTARTS, ()] += 1
            log.error("worker died", worker=row, pid=worker.process.pid, status=status)
