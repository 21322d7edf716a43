"""The access log: one JSON line for each connection that has ended."""

import itertools
import json
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from egress_proxy.model.results import Result
from egress_proxy.report.lines import CUT, MAX_LINE, fit

MAX_NAME = 255  # characters of an SNI that are logged; no DNS name has more
MAX_STATUSES = 32  # in a line that is too long

_encode = msgspec.json.Encoder().encode


class Record(msgspec.Struct, kw_only=True, gc=False):
    """Filled in as a connection passes its steps. It never holds a header or a body."""

    event: str = "connection"
    time: str = ""
    connection: str
    result: Result = Result.OK
    detail: str | None = None
    sni: str | None = None
    alias: str | None = None
    mode: str | None = None
    protocol: str | None = None
    remote: str | None = None
    remote_address: str | None = None
    caller_address: str
    caller_namespace: str | None = None
    caller_pod: str | None = None
    reused: bool = False
    requests: int = 0
    statuses: dict[int, int] = {}
    bytes_up: int = 0
    bytes_down: int = 0
    duration_ms: float = 0.0


@lru_cache(maxsize=1)
def _second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


@lru_cache(maxsize=1)
def _millisecond(millisecond: int) -> str:
    return f"{_second(millisecond // 1000)}.{millisecond % 1000:03}Z"


def timestamp() -> str:
    return _millisecond(time.time_ns() // 1_000_000)


def connection_ids() -> Iterator[str]:
    """Apart from those of every other worker and Pod."""
    return map(f"{secrets.token_hex(5)}-{{}}".format, itertools.count(1))


def encode_line(line: msgspec.Struct, untrusted: str) -> bytes:
    encoded = _encode(line) if untrusted.isascii() else None
    if encoded and len(encoded) <= MAX_LINE:
        return encoded
    fields = msgspec.structs.asdict(line)
    if statuses := fields.get("statuses"):
        fields["statuses"] = dict(Counter(statuses).most_common(MAX_STATUSES))
    return fit(fields, _in_ascii)


def _in_ascii(fields: dict[str, Any]) -> bytes:
    """msgspec cannot escape the other characters, and some of them end a line or steer a terminal."""
    return json.dumps(fields, separators=(",", ":")).encode()


def access_line(record: Record) -> bytes:
    record.time = timestamp()
    if (sni := record.sni) and len(sni) > MAX_NAME:
        record.sni = sni[: MAX_NAME - len(CUT)] + CUT
    return encode_line(record, f"{sni}{record.detail}")
