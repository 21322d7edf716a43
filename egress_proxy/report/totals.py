"""A worker's sums, in plain numbers until they are scraped."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import monotonic

from egress_proxy.report.access import Record
from egress_proxy.report.metrics import Metric, Samples
from egress_proxy.report.requests import FORGET, RequestStats


@dataclass(slots=True)
class _Sums:
    count: int = 0
    up: int = 0
    down: int = 0
    last: float = 0.0  # when it was added to


class Totals:
    def __init__(self) -> None:
        self.requests = defaultdict[str, RequestStats](RequestStats)
        self.remotes = Counter[tuple[str, bool]]()  # by alias, and whether it was reused
        self._ended = defaultdict[tuple[str, str, str], _Sums](_Sums)
        self._callers = defaultdict[str, _Sums](_Sums)

    def add(self, record: Record) -> None:
        row = self._ended[record.alias or "", record.mode or "", record.result]
        row.count += 1
        row.up += record.bytes_up
        row.down += record.bytes_down
        caller = self._callers[record.caller_namespace or ""]
        caller.up += record.bytes_up
        caller.down += record.bytes_down
        caller.last = monotonic()

    def samples(self, still_open: Iterable[Record], exists: Callable[[str], bool]) -> Iterator[Samples]:
        """A few at a time, so that traffic can go on between them. Deleted aliases' series are dropped."""
        yield from self._bytes(still_open, exists)
        for key in list(self._ended):
            if key[0] and not exists(key[0]):
                self._ended.pop(key, None)
            elif row := self._ended.get(key):
                yield {(Metric.CONNECTIONS, tuple(map(str, key))): row.count}
        for alias in {alias for alias, _ in self.remotes}:
            if alias and not exists(alias):
                del self.remotes[alias, False], self.remotes[alias, True]
            else:
                yield {
                    (Metric.REMOTES, (alias, str(it).lower())): self.remotes[alias, it]
                    for it in (False, True)
                }
        for alias in list(self.requests):
            if alias and not exists(alias):
                self.requests.pop(alias, None)
            elif stats := self.requests.get(alias):
                yield stats.samples(alias, monotonic())

    def _bytes(self, still_open: Iterable[Record], exists: Callable[[str], bool]) -> Iterator[Samples]:
        """Open connections count too, so that a long download shows as a rate and not as a spike.

        All is read at one moment, or a connection that ends meanwhile would be counted twice.
        """
        for namespace in [name for name, row in self._callers.items() if row.last < monotonic() - FORGET]:
            del self._callers[namespace]
        rows = [(key[0], None, row.up, row.down) for key, row in self._ended.items()]
        callers = [(None, name, row.up, row.down) for name, row in self._callers.items()]
        now = [
            (it.alias, it.caller_namespace or "", it.bytes_up, it.bytes_down) for it in still_open if it.alias
        ]
        sums: dict[Metric, dict[str, tuple[int, int]]] = {Metric.BYTES: {}, Metric.CALLER_BYTES: {}}
        for alias, caller, up, down in *rows, *callers, *now:
            for metric, owner in (Metric.BYTES, alias), (Metric.CALLER_BYTES, caller):
                if owner is not None and (not owner or metric is Metric.CALLER_BYTES or exists(owner)):
                    before = sums[metric].get(owner, (0, 0))
                    sums[metric][owner] = before[0] + up, before[1] + down
            yield {}
        for metric, owners in sums.items():
            for owner, (up, down) in owners.items():
                yield {(metric, (owner, "up")): up, (metric, (owner, "down")): down}
