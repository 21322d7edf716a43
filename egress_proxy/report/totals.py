"""A worker's sums, in plain numbers until they are scraped."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from time import monotonic

from egress_proxy.report.access import Record
from egress_proxy.report.metrics import SUM, Key, Metric, Samples
from egress_proxy.report.requests import BUCKETS, CODES, RequestStats

FORGET = 24 * 3600.0  # seconds without traffic, after which a calling namespace is taken to be gone

_BOUNDS = [*map(str, BUCKETS), "+Inf"]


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

    def keep_only(self, exists: Callable[[str], bool]) -> None:
        """Deleted aliases and namespaces must not leave series behind for ever."""
        for key in [key for key in self._ended if key[0] and not exists(key[0])]:
            del self._ended[key]
        for alias in {
            alias
            for alias in (*self.requests, *(key[0] for key in self.remotes))
            if alias and not exists(alias)
        }:
            self.requests.pop(alias, None)
            del self.remotes[alias, False], self.remotes[alias, True]
        for namespace in [name for name, row in self._callers.items() if row.last < monotonic() - FORGET]:
            del self._callers[namespace]

    def samples(self, still_open: Iterable[Record]) -> Samples:
        """Open connections' bytes count too, so that a long download shows as a rate and not a spike."""
        samples = defaultdict[Key, float](float)

        def add_bytes(metric: Metric, owner: str, up: float, down: float) -> None:
            samples[metric, (owner, "up")] += up
            samples[metric, (owner, "down")] += down

        for (alias, mode, result), row in self._ended.items():
            samples[Metric.CONNECTIONS, (alias, str(mode), str(result))] = row.count
            add_bytes(Metric.BYTES, alias, row.up, row.down)
        for namespace, row in self._callers.items():
            add_bytes(Metric.CALLER_BYTES, namespace, row.up, row.down)
        for record in still_open:
            if record.alias:
                add_bytes(Metric.BYTES, record.alias, record.bytes_up, record.bytes_down)
                add_bytes(
                    Metric.CALLER_BYTES, record.caller_namespace or "", record.bytes_up, record.bytes_down
                )
        for alias, _ in list(self.remotes):
            for reused in False, True:
                samples[Metric.REMOTES, (alias, str(reused).lower())] = self.remotes[alias, reused]
        for alias, stats in self.requests.items():
            samples |= {
                (Metric.HTTP_REQUESTS, (alias, c)): n for c, n in zip(CODES, stats.codes, strict=True)
            }
            buckets = zip([*_BOUNDS, SUM], [*accumulate(stats.waits), stats.seconds], strict=True)
            samples |= {(Metric.RESPONSE, (alias, bound)): value for bound, value in buckets}
            samples[Metric.UNANSWERED, (alias,)] = 0
        return samples
