"""HTTP/1 over a remote connection that other clients use before and after this one.

A remote connection is in one of these states:

    idle ──▶ on trial ──▶ in use ──▶ idle, if `reusable` when the client leaves
                │            ▲
                └─▶ new ─────┘

It is on trial from leaving the pool until a response begins, since the remote may have closed it
meanwhile. A client does not retry on what it takes for a new connection, so the ramp must. That is why
only a request that can be sent again is ever sent on one.
"""

import re
from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from egress_proxy.connection.http.exchange import Exchange
from egress_proxy.connection.http.http1 import Http1
from egress_proxy.connection.http.http1_heads import Http1Request
from egress_proxy.connection.http.message import FieldNames
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.io.socket import Socket

IDEMPOTENT = (b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE")  # RFC 9110, 9.2.2

_CONNECTION = FieldNames([b"connection"])
_CLOSE = rb"connection[ \t]*+:(?:[^\n,]*+,)*?[^\S\n]*+close[^\S\n]*+[,\n]"
_TIMEOUT = re.compile(rb"\nkeep-alive\s*:[^\n]*?\btimeout\s*=\s*([0-9]{1,9})", re.I).search
# These authenticate the connection, and not the request.
_IDENTITY = rb"(?:authorization|www-authenticate)\s*:[^\n]*?\b(?:ntlm|negotiate|kerberos)\b"
_SAYS_CLOSE, _BINDS_IDENTITY, _ENDS_REUSE = (
    re.compile(rb"\n(?i:%s)" % fields).search for fields in (_CLOSE, _IDENTITY, _CLOSE + b"|" + _IDENTITY)
)
# A 408 is how some servers close an idle connection, so it answers no request.
_ANSWER = re.compile(rb"HTTP/1\.[0-9] +(?!408)[0-9]{3}").match
_MAY_BECOME_ONE = re.compile(rb"H?T?T?P?/?1?\.?[0-9]? {0,8}[0-9]{0,2}").fullmatch


class Trial(Struct, eq=False):
    """Of a connection that comes from the pool."""

    client: Socket
    remote: Socket
    sent: float = 0.0  # when the request left, if it has
    arrived: bool = False  # the remote may have seen it
    answered: bool = False


class PooledHttp1(Http1):
    def __init__(self, exchange: Exchange, trial: Trial | None) -> None:
        super().__init__(exchange)
        self.private = False  # it has carried the client's own login, which the remote may remember
        self._spent = False  # no other client may have it, whoever that is
        self._trial = trial
        self._reused = self.may_redial = bool(trial)
        self._replay = b""  # what a new connection is to be sent
        self._heard = b""  # on trial: too little to tell whether it is a response
        if trial:
            self.up, self.down = self._up_on_trial, self._down_on_trial

    def _note(self, request: Http1Request) -> None:
        noted = request.noted
        self._expecting = b"expect" in noted
        if request.length:  # a remote that did not read it would take it for the start of the next request
            self._spent = True
        if b"authorization" in noted or b"cookie" in noted:
            self.private = True
            self._spent |= b"authorization" in noted and bool(_BINDS_IDENTITY(request.text))
        plain = b"connection" in noted and request.minor == b"1" and not (request.upgrades or self._spent)
        if plain and noted[b"connection"] != b"keep-alive" and _SAYS_CLOSE(request.text):
            request.edit(_CONNECTION, _without_close)
            self._closing = self._requests.paused = self.needs_attention = True

    def _up_on_trial(self, data: Bytes) -> Bytes:
        data, first, trial = self._requests.feed(data), self._latest_request, self._trial
        if not data or not first or not trial:
            return data
        self._replay += data
        repeatable = self._sent == 1 and first.method in IDEMPOTENT and not first.length
        # A client that has sent its FIN cannot be told from one that has gone, so it would get no repeat.
        if repeatable and not self.wants_new_remote and trial.remote.is_quiet() and trial.client.is_open():
            trial.sent, trial.arrived = monotonic(), True
            self._requests.paused = True  # what is pipelined behind it may not be repeatable
            return data
        self.wants_new_remote = self.needs_attention = True
        return b""

    def _down_on_trial(self, data: Bytes) -> Bytes:
        if data and (trial := self._trial):
            data = self._heard + data
            awaited = trial.sent and not self.wants_new_remote
            if not (awaited and _ANSWER(data)):
                if awaited and _MAY_BECOME_ONE(data):
                    self._heard = data
                else:
                    self.wants_new_remote = self.needs_attention = True
                return b""
            trial.answered = True
            self._end_trial()
        return self._read_responses(data)

    def _end_trial(self) -> None:
        self.up, self.down, self.needs_attention = self._requests.feed, self._read_responses, True
        self._trial, self._replay, self._heard, self.may_redial = None, b"", b"", False

    @property
    def held(self) -> int:
        return super().held + len(self._replay)

    @property
    def may_fall_back(self) -> bool:
        """What one target may have seen goes to no other. Only the latest head is kept, to address anew."""
        return not (self._trial and self._trial.arrived) and self._sent <= 1

    def readdress(self, change: Callable[[Http1Request | None], None]) -> None:
        """Has `change` edit the request that waits for a new connection, if one does."""
        request = self._latest_request if self._replay else None
        body = self._replay[len(_written(request)) :]
        change(request)
        self._replay = _written(request) + body

    def move(self) -> None:
        super().move()
        self._spent = True

    def start_over(self) -> bytes:
        """Returns what the new remote connection is to be sent first."""
        replay, self._reused = self._replay, False
        self._end_trial()
        return super().start_over() + replay

    @property
    def reusable(self) -> bool:
        requests, responses, head = self._requests, self._responses, self._remotes_head
        busy = self._asked or requests.body or requests.chunked or responses.body or responses.chunked
        spoilt = self._out_of_step or responses.partial or responses.error or self._spent
        if busy or spoilt or self._winding_down or self.wants_new_remote or self.has_more[1]:
            return False
        if not self._latest_request or not head:
            return self._reused or bool(self._exchange.count)
        return self._latest_request.minor == b"1" and head.startswith(b"HTTP/1.1") and not _ENDS_REUSE(head)

    @property
    def remote_timeout(self) -> int | None:
        """Seconds for which the remote said that it keeps an idle connection."""
        found = _TIMEOUT(self._remotes_head)
        return int(found[1]) if found else None


def _written(request: Http1Request | None) -> bytes:
    return request.text.replace(b"\0", request.host or b"") if request else b""


def _without_close(_: bytes, value: bytes) -> bytes | None:
    return b", ".join(each.strip() for each in value.split(b",") if each.strip().lower() != b"close") or None
