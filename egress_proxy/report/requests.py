"""What is told of requests: a line for each if the policy asks, and counts for each alias always."""

import re
from bisect import bisect_left
from time import monotonic

import msgspec

from egress_proxy.model.results import Result
from egress_proxy.report.access import Record, encode_line, timestamp

# Seconds: from a remote next door to the longest that clients usually wait.
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)
CODES = ("none", "2xx", "3xx", "4xx", "5xx")
MAX_TEXT = 2048  # bytes of a method or a path that are logged

_PATH = re.compile(rb"[^?#]*").match
# By status. An upgrade that was granted is a success, and a status that nobody knows is not.
_CODE = [0, *[1] * 299, *[2] * 100, *[3] * 100, *[4] * 500]


class RequestStats:
    __slots__ = ("codes", "seconds", "waits")

    def __init__(self) -> None:
        self.codes = [0] * len(CODES)
        self.waits = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0

    def answered(self, status: int, wait: float) -> None:
        self.codes[_CODE[status]] += 1
        self.waits[bisect_left(BUCKETS, wait)] += 1
        self.seconds += wait

    def withheld(self, status: int) -> None:
        self.codes[_CODE[status]] -= 1

    def unanswered(self, status: int) -> None:
        """By the remote. `status` is the ramp's own, or 0."""
        self.codes[_CODE[status]] += 1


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
