"""The fields of a Socket and a Tenant that the C part shares. compiled/socket_state.c is its twin."""

from collections.abc import Callable
from typing import Any, Self

from egress_proxy.connection.io.buffers import Bytes


class TenantState:
    __slots__ = ("spent",)

    spent: float  # seconds, in this turn


class SocketState:
    __slots__ = (
        "active",
        "fast_path",
        "fd",
        "flow",
        "last_read",
        "peer",
        "read_size",
        "received",
        "rewrite",
        "rewriter",
        "served",
        "splicing",
        "tenant",
        "tls",
    )  # fmt: skip

    fd: int
    tls: Any
    received: int
    last_read: int  # its size
    read_size: int  # the most that the next one takes
    tenant: Any  # who pays for its events
    served: float  # when it last had one
    active: float  # when a byte last moved
    flow: Any  # takes its events while it is relayed; the rest are that flow's to set
    peer: Self | None  # where its bytes go
    rewrite: Callable[[Bytes], Bytes] | None
    rewriter: Any  # whose `needs_attention` is looked at after each `rewrite`
    splicing: bool  # its bytes go through the pipe
    fast_path: bool  # nothing stands between reading from it and writing to `peer`
