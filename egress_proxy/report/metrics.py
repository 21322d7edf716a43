"""Metrics. The program counts in plain numbers; they become Prometheus' objects only when scraped."""

import gc
from collections import defaultdict
from collections.abc import AsyncIterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from itertools import chain, groupby

import trio
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector


class Metric(Enum):
    """The name after `egress_proxy_`, the help text, and the labels. No label holds a client's text."""

    CONNECTIONS = "connections_total", "Connections that have ended.", "alias", "mode", "result"
    BYTES = "bytes_total", "Bytes read from clients (up) and remotes (down).", "alias", "direction"
    CALLER_BYTES = "caller_bytes_total", "The same bytes, by who called.", "caller_namespace", "direction"
    HTTP_REQUESTS = "requests_total", "HTTP requests, by the class of their status.", "alias", "code"
    RESPONSES = (
        "responses_total",
        "HTTP responses, and who gave them.",
        "alias",
        "caller_namespace",
        "status",
        "source",
    )
    LATE_FAILURES = (
        "late_failures_total",
        "Responses that failed after their head.",
        "alias",
        "caller_namespace",
        "cause",
    )
    STALLED = "stalled_responses", "Responses that have begun, and have been silent for 10 s.", "alias"
    RESPONSE = "response_seconds", "The wait for the head of the remote's response.", "alias"
    UNANSWERED = "oldest_unanswered_seconds", "The longest present wait for a response's head.", "alias"
    REMOTES = "remote_connections_total", "Connections to remotes that clients were given.", "alias", "reused"
    OPEN = "open_connections", "Connections open now."
    MAX_OPEN = "max_connections", "The limit on open connections."
    MEMORY = "memory_bytes", "Memory of the ramp's processes and their sockets."
    MAX_MEMORY = "memory_limit_bytes", "The limit on that memory."
    OVERLOAD = "overload_total", "Connections refused or shed at a limit of the ramp's.", "limit", "action"
    ALIASES = "aliases", "Aliases in the table, ready or bad.", "state"
    SOURCE_UP = "source_up", "1 if the last attempt to read this source worked.", "source"
    LEAVES = "leaves", "Leaf certificates held."
    STALE_LEAVES = "stale_leaves", "Leaves held whose root no longer signs."
    CA_EXPIRY = "ca_expiry_timestamp_seconds", "When this tier of the CA expires.", "tier"
    REQUESTS = "certificate_requests_total", "Requests that this replica decided.", "outcome"
    WORKERS = "workers", "Worker processes that are serving."
    RESTARTS = "worker_restarts_total", "Workers that died and were replaced."
    WORKERS_CPU = "workers_cpu_seconds_total", "CPU time of the worker processes."
    WORKERS_MEMORY = "workers_resident_memory_bytes", "Memory of the worker processes."
    LOG_DROPPED = "log_lines_dropped_total", "Access log lines that standard output would not take."

    __hash__ = object.__hash__  # Enum's own is written in Python

    @property
    def is_counter(self) -> bool:
        return str(self.value[0]).endswith("_total") or self is Metric.RESPONSE

    @property
    def is_by_alias(self) -> bool:
        return "alias" in self.value[2:3]


Key = tuple[Metric, tuple[str, ...]]
Samples = Mapping[Key, float]
SUM = "sum"  # a histogram's keys have one more label: a bucket's upper bound, or this
BATCH = 256  # series that are Prometheus' objects at one time; all at once take some 10 KiB for each alias
PIECE = 1 << 17  # bytes of the page that are sent at once; one copy of all of it would hold traffic up


class _One(Collector):
    def __init__(self, family: Family) -> None:
        self._family = family

    def collect(self) -> list[Family]:
        return [self._family]


def _families(metric: Metric, keys: list[Key], samples: Samples) -> Iterator[Family]:
    """One metric's series, a batch at a time."""
    name, help_text, *label_names = metric.value
    name = f"egress_proxy_{name}"
    if metric is Metric.RESPONSE:
        keys.sort(key=lambda key: key[1][0])  # stable, so each alias's buckets stay in order
        for alias, its_keys in groupby(keys, lambda key: key[1][0]):
            buckets = {key[1][1]: samples[key] for key in its_keys}
            total = buckets.pop(SUM)
            histogram = HistogramMetricFamily(name, help_text, labels=label_names)
            histogram.add_metric([alias], list(buckets.items()), total)
            yield histogram
        return
    kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
    for start in range(0, len(keys), BATCH):
        family = kind(name, help_text, labels=label_names)
        for key in keys[start : start + BATCH]:
            family.add_metric(key[1], samples[key])
        yield family


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a scrape. Its objects die young, but would count as old, and bring on a full garbage collection.

    Of several at once the first resumes it, so scrapes that always overlap cannot keep it off.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


async def exposition(batches: AsyncIterable[Samples]) -> list[bytearray]:
    """No series is in two batches, and a histogram's are in one. Other tasks run between its steps."""
    registry = CollectorRegistry()
    ProcessCollector(namespace="egress_proxy", registry=registry)
    pages = defaultdict[Metric, list[bytearray]](list)
    async for samples in batches:
        by_metric = defaultdict[Metric, list[Key]](list)
        for key in samples:
            by_metric[key[0]].append(key)
        for metric, keys in by_metric.items():
            for family in _families(metric, keys, samples):
                text, page = generate_latest(_One(family)), pages[metric]
                text = text.split(b"\n", 2)[2] if page else text  # HELP and TYPE come once
                if not page or len(page[-1]) > PIECE:
                    page.append(bytearray())
                page[-1] += text
                await trio.lowlevel.checkpoint()
    return [bytearray(generate_latest(registry)), *chain.from_iterable(pages.values())]
