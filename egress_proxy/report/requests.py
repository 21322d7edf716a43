"""What is told of requests: a line for each if the policy asks, and counts for each alias always."""

import re
from bisect import bisect_left
from collections import defaultdict
from http import HTTPStatus
from itertools import accumulate
from time import monotonic

import msgspec

from egress_proxy.model.results import Result
from egress_proxy.report.access import Record, encode_line, timestamp
from egress_proxy.report.metrics import SUM, Key, Metric, Samples

# Seconds: from a remote next door to the longest that clients usually wait.
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)
CODES = ("none", "2xx", "3xx", "4xx", "5xx")
MAX_TEXT = 2048  # bytes of a method or a path that are logged
FORGET = 24 * 3600.0  # seconds without traffic, after which a calling namespace's series goes
REMOTE, RAMP, LATE = "remote", "ramp", "late"

_PATH = re.compile(rb"[^?#]*").match
# By status. An upgrade that was granted is a success, and a status that nobody knows is not.
_CODE = [0, *[1] * 299, *[2] * 100, *[3] * 100, *[4] * 500]
_BOUNDS = [*map(str, BUCKETS), "+Inf"]
_LABELS = {status.value: str(status.value) for status in HTTPStatus}
_GRPC = [
    "ok",
    "cancelled",
    "unknown",
    "invalid_argument",
    "deadline_exceeded",
    "not_found",
    "already_exists",
    "permission_denied",
    "resource_exhausted",
    "failed_precondition",
    "aborted",
    "out_of_range",
    "unimplemented",
    "internal",
    "unavailable",
    "data_loss",
    "unauthenticated",
]

# A caller's namespace, and then a status with who gave it, or a cause with LATE. Status 0 is no response.
Series = tuple[str, int | str, str]


def grpc_name(code: int) -> str:
    return f"grpc_{_GRPC[code] if code < len(_GRPC) else 'unknown'}"


class RequestStats:
    """Of one alias."""

    __slots__ = ("_forgotten", "_seen", "counts", "seconds", "waits")

    def __init__(self) -> None:
        self.counts = defaultdict[Series, int](int)
        self.waits = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0
        self._seen: dict[Series, tuple[int, float]] = {}  # each count, and the scrape that first found it
        self._forgotten = (0,) * len(CODES)  # what the series that have gone had counted

    def answered(self, namespace: str, status: int, wait: float) -> None:
        self.counts[namespace, status, REMOTE] += 1
        self.waits[bisect_left(BUCKETS, wait)] += 1
        self.seconds += wait

    def samples(self, alias: str, now: float) -> Samples:
        self._forget_idle(now)
        samples, codes = defaultdict[Key, float](float), list(self._forgotten)
        for (namespace, status, source), count in self.counts.items():
            if isinstance(status, str):
                samples[Metric.LATE_FAILURES, (alias, namespace, status)] = count
                continue
            codes[_CODE[status]] += count
            if status:
                samples[Metric.RESPONSES, (alias, namespace, _LABELS.get(status, "other"), source)] += count
        samples |= {(Metric.HTTP_REQUESTS, (alias, code)): n for code, n in zip(CODES, codes, strict=True)}
        buckets = zip([*_BOUNDS, SUM], [*accumulate(self.waits), self.seconds], strict=True)
        return samples | {(Metric.RESPONSE, (alias, bound)): value for bound, value in buckets}

    def _forget_idle(self, now: float) -> None:
        for series, count in list(self.counts.items()):
            before, since = self._seen.get(series, (-1, now))
            if count != before:
                self._seen[series] = count, now
            elif now - since > FORGET:
                del self.counts[series], self._seen[series]
                if isinstance(status := series[1], int):
                    code = _CODE[status]
                    self._forgotten = tuple(n + count * (at == code) for at, n in enumerate(self._forgotten))


class RequestLine(msgspec.Struct, gc=False):
    event: str
    time: str
    connection: str
    alias: str | None
    caller_address: str
    caller_namespace: str | None
    caller_pod: str | None
    method: str
    path: str
    status: int | None
    grpc_status: int | None
    result: Result
    duration_ms: float


def request_line(
    record: Record, method: bytes, path: bytes, started: float, status: int, grpc: int | None, result: Result
) -> bytes:
    """A query or a fragment may hold a secret. A byte that is not UTF-8 is shown as `\\xff`."""
    path = _PATH(path, 0, MAX_TEXT)[0]  # type: ignore[index]
    text = method[:MAX_TEXT].decode("utf-8", "backslashreplace"), path.decode("utf-8", "backslashreplace")
    who = record.connection, record.alias, record.caller_address, record.caller_namespace, record.caller_pod
    duration_ms = int((monotonic() - started) * 10_000) / 10
    line = RequestLine("request", timestamp(), *who, *text, status or None, grpc, result, duration_ms)
    return encode_line(line, text[0] + text[1])
