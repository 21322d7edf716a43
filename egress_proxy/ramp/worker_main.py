"""A worker in a process of its own. It does what its supervisor says, and drains if that is gone."""

import itertools
import mmap
import pickle
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import structlog
import trio
from cryptography import x509

from egress_proxy.certs.profiles import PrivateKey, key_pem
from egress_proxy.connection.downstream.accept import Listener
from egress_proxy.connection.downstream.limits import ConnectionLimits
from egress_proxy.connection.tokens.grants import Grant, Token
from egress_proxy.model.real_names import Subject
from egress_proxy.model.results import Outcome, Reason, Refusal, Result
from egress_proxy.ramp.channel import Channel
from egress_proxy.ramp.tuning import connections_allowed
from egress_proxy.ramp.worker import Worker
from egress_proxy.report.diagnostics import diagnostics
from egress_proxy.report.metrics import Metric, Samples, collector_paused

_PATIENCE = 30.0  # seconds; longer than any issuer takes to give up


class _AskSupervisor:
    """For leaves, so that a worker needs neither the CA nor the API server; and for tokens, to share."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self.waiting: dict[int, trio.MemorySendChannel[Any]] = {}

    async def issue(self, alias: Subject, key: PrivateKey) -> bytes:
        return bytes(await self._ask(Outcome(Result.NO_CERTIFICATE), "issue", alias, key_pem(key)))

    async def token(self, grant: Grant, rejected: bytes | None) -> Token:
        return Token(*await self._ask(Outcome(Result.TOKEN_FAILED, status=502), "token", grant, rejected))

    async def _ask(self, answer: Any, question: str, *arguments: object) -> Any:
        """`answer` stands if none comes."""
        number = next(self._numbers)
        self.waiting[number], answers = trio.open_memory_channel[Any](1)
        self._channel.send(question, number, *arguments)
        try:
            with trio.move_on_after(_PATIENCE):
                answer = await answers.receive()
        finally:
            del self.waiting[number]
        if isinstance(answer, Outcome):
            raise Refusal(
                answer.result, *answer.reason or Reason("the supervisor did not answer"), status=answer.status
            )
        return answer


async def _report(channel: Channel, name: str, batches: AsyncIterator[object]) -> None:
    """Each is pickled at once, or a channel that had fallen behind would do hundreds in one go."""
    with collector_paused():
        async for batch in batches:
            channel.send("batch", name, pickle.dumps(batch))
    channel.send("reported", name)


async def _samples(worker: Worker) -> AsyncIterator[Samples]:
    async for batch in worker.samples():
        yield batch
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    yield {
        (Metric.WORKERS_CPU, ()): time.process_time(),
        (Metric.WORKERS_MEMORY, ()): resident,
    }


async def _run(channel: Channel) -> None:
    async def drain() -> None:
        await worker.drain()
        nursery.cancel_scope.cancel()

    messages, issuer, draining = channel.messages(), _AskSupervisor(channel), False
    config, descriptors, board, row, columns = await anext(messages)
    listeners = [Listener(socket.socket(fileno=descriptor), port) for descriptor, port in descriptors]
    for listener in listeners:
        listener.sock.setblocking(False)
    connection_limits = ConnectionLimits(
        config.max_connections, connections_allowed(), memoryview(mmap.mmap(board, 0)), row, columns
    )
    async with trio.open_nursery() as nursery:
        nursery.start_soon(channel.keep_sending)
        worker = Worker(
            nursery, config, config.settings.empty_facts(), issuer, listeners, connection_limits, issuer.token
        )
        async for message in messages:
            match message:
                case "put", kind, key, value:
                    worker.put(kind, key, value)
                case "root", pem:
                    worker.expect(x509.load_pem_x509_certificate(pem))
                case "answer", number, answer if number in issuer.waiting:
                    issuer.waiting[number].send_nowait(answer)
                case ("open",):
                    await worker.open()
                    channel.send("serving")
                case ("ping",):
                    channel.send("pong")
                case "report", name:
                    batches = _samples(worker) if name == "samples" else worker.connections()
                    nursery.start_soon(_report, channel, name, batches)
                case ("drain",):
                    draining = True
                    nursery.start_soon(drain)
        if not draining:
            await drain()


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # a terminal or systemd sends these to the whole group
        signal.signal(number, signal.SIG_IGN)
    with diagnostics():
        try:
            trio.run(_run, Channel(socket.socket(fileno=int(sys.argv[1]))))
        except Exception:  # Python would print it in pieces, among the other processes' lines
            structlog.get_logger().exception("worker failed")
            sys.exit(1)


if __name__ == "__main__":
    main()
