"""What a worker tells of itself: its metrics and its open connections, in pieces that hold up no request."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from time import monotonic
from typing import TypeVar

import trio

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.http.exchange import STALL
from egress_proxy.model.aliases.table import Table
from egress_proxy.model.names import AliasId
from egress_proxy.report.connections import OpenConnection
from egress_proxy.report.metrics import Key, Metric, Samples
from egress_proxy.report.totals import Totals

T = TypeVar("T")

TURN = 0.001  # seconds of gathering before traffic has its turn


async def _in_turns(items: Iterable[T]) -> AsyncIterator[list[T]]:
    batch, end = [], monotonic() + TURN
    for item in items:
        batch.append(item)
        if monotonic() > end:
            yield batch
            await trio.lowlevel.checkpoint()
            batch, end = [], monotonic() + TURN
    yield batch


async def alias_samples(
    totals: Totals, open_now: Collection[Connection], table: Table
) -> AsyncIterator[Samples]:
    def exists(alias: str) -> bool:
        return table.get(AliasId(*alias.split("/"))) is not None

    for samples in totals.samples(map(Connection.count_bytes, open_now), exists), _waits(totals, open_now):
        async for batch in _in_turns(samples):
            yield {key: value for each in batch for key, value in each.items()}


def _waits(totals: Totals, open_now: Collection[Connection]) -> Iterator[Samples]:
    longest, stalled = defaultdict[str, float](float), defaultdict[str, int](int)
    for connection in list(open_now):
        if (session := connection.session) and connection in open_now:
            alias = connection.record.alias or ""
            for exchange in session.unfinished():
                if not exchange.status:
                    longest[alias] = max(longest[alias], monotonic() - exchange.started)
                elif exchange.silence > STALL:
                    stalled[alias] += 1
        yield {}
    for alias in list(totals.requests):
        gauges: dict[Key, float] = {(Metric.UNANSWERED, (alias,)): longest.get(alias, 0)}
        yield gauges | {(Metric.STALLED, (alias,)): stalled.get(alias, 0)}


def connections(open_now: Collection[Connection]) -> AsyncIterator[list[OpenConnection]]:
    return _in_turns(_describe(each) for each in list(open_now) if each in open_now)


def _describe(connection: Connection) -> OpenConnection:
    record, now = connection.count_bytes(), monotonic()
    exchanges = connection.session.unfinished() if connection.session else ()
    wait = max((each.silence if each.status else now - each.started for each in exchanges), default=0)
    return OpenConnection(
        record.connection,
        record.alias,
        record.caller_namespace,
        record.caller_pod,
        record.caller_address,
        record.remote,
        record.protocol,
        round(now - (connection.started or now), 1),
        record.bytes_up,
        record.bytes_down,
        round(wait, 1),
    )
