"""What `egress-proxy connections` is told of each open connection."""

from msgspec import Struct


class OpenConnection(Struct, gc=False):
    connection: str  # as in the access log
    alias: str | None
    caller_namespace: str | None
    caller_pod: str | None
    caller_address: str
    remote: str | None
    protocol: str | None
    age_seconds: float
    bytes_up: int
    bytes_down: int
    longest_wait_seconds: float  # for a response's head, or for the next byte of one that has begun
    ramp: str | None = None  # the command fills this in
