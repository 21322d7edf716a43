"""How a relayed connection ended, and what the log is to call that."""

import errno
import os
from enum import Enum, auto

from msgspec import Struct

from egress_proxy.connection.io.handshake_errors import (
    LEGACY,
    client_failure,
    rejects_handshake,
    remote_failure,
)
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.rewriter import Progress, Rewriter
from egress_proxy.model.results import Outcome, Reason, Result

GOODBYE = 1 << 10  # room for a close_notify, a session ticket or a GOAWAY, which nobody misses
ALERT_SIZES = (24, 31, 23)  # of a record that holds an alert: TLS 1.3; 1.2 with AES-GCM, with ChaCha20

_OK = Outcome(Result.OK, orderly=True)
_LEFT_ABRUPTLY = Outcome(Result.OK, f"the client aborted: {os.strerror(errno.ECONNRESET)}")
_UNFINISHED = {
    Progress.AWAITING: "a request had no answer",
    Progress.RESPONDING: "the response was cut short",
}


class Cause(Enum):
    CLOSED = auto()  # by both sides
    ABORTED = auto()  # a reset, a failed write or a TLS error
    IDLE = auto()
    HALF_CLOSED = auto()  # for too long
    REFUSED = auto()  # by the rewriter
    CRASHED = auto()


class Ending(Struct):
    cause: Cause
    by: Socket | None  # the side that aborted, or else the one that closed first
    error: Exception | None
    answer_size: int  # how much the remote had sent when the client closed
    refusal: Outcome | None = None


def judge(
    ending: Ending, client: Socket, remote: Socket | None, rewriter: Rewriter | None, postgresql_tls: bool
) -> Outcome:
    """`postgresql_tls`: the stream is PostgreSQL, inside TLS that we do not open."""
    cause, by, error = ending.cause, ending.by, ending.error
    remote = remote or client  # with none, only the client's side can be amiss
    progress = rewriter.progress if rewriter else Progress.UNFRAMED
    if cause is Cause.CLOSED and progress not in _UNFINISHED and not (client.broken or remote.broken):
        return _OK
    if isinstance(error, ConnectionResetError) and by is client and _delivered(client, remote, progress):
        return _LEFT_ABRUPTLY  # as many do, by closing with a ticket or a close_notify unread
    if error and cause is Cause.CRASHED:
        raise error
    if ending.refusal:
        return ending.refusal
    if cause is Cause.IDLE:
        return Outcome(Result.TIMEOUT, "idle for longer than --idle-timeout")
    if cause is Cause.ABORTED and isinstance(error, OSError):
        if late := _late_handshake(error, by is client, remote, rewriter):
            return late
    for each in client, remote:
        if cause is Cause.CLOSED and each.broken and _undelivered(each) > GOODBYE:
            cause, by, error = Cause.ABORTED, each, each.broken  # its backlog was dropped, not drained

    who = "client" if by is client else "remote"
    if cause is Cause.CLOSED:
        outcome = _OK
        if unfinished := _UNFINISHED.get(progress):
            outcome = Outcome(Result.RESET, f"{unfinished}: the {who} closed first", orderly=True)
    elif cause is Cause.HALF_CLOSED:
        served = (remote.ended or client.shut) and _delivered(client, remote, progress)
        outcome = Outcome(
            Result.OK if served else Result.TIMEOUT, "half closed for longer than --half-close-timeout"
        )
    else:
        served = _delivered(client, remote, progress) and (
            by is client or progress is Progress.IDLE or _said_goodbye(ending, client, remote, postgresql_tls)
        )
        detail = f"the {who} aborted: {getattr(error, 'strerror', error)}"
        outcome = Outcome(Result.OK if served else Result.RESET, detail)
    return outcome


def _late_handshake(
    error: OSError, by_client: bool, remote: Socket, rewriter: Rewriter | None
) -> Outcome | None:
    """A handshake can fail once the relay has begun."""
    if by_client:
        return (
            Outcome(Result.CLIENT_REJECTED, str(client_failure(error))) if rejects_handshake(error) else None
        )
    if (
        remote.tls
        and remote.tls.refused_renegotiation
        and not (rewriter and rewriter.progress is Progress.IDLE)
    ):
        reason = Reason("the remote gave up when we would not renegotiate TLS", LEGACY)
    elif rejects_handshake(error):
        reason = remote_failure(error)
    else:
        return None
    return Outcome(Result.CONNECT_FAILED, str(reason), status=502)


def _undelivered(sink: Socket) -> int:
    """Bytes that were dropped or are still to be sent. Those in flight do not count."""
    return sink.lost + sink.unsent()


def _delivered(client: Socket, remote: Socket, progress: Progress) -> bool:
    """Whether the client has had what it came for, as far as can be told."""
    whole = progress is Progress.UNFRAMED and remote.received > 0
    return (whole or progress is Progress.IDLE) and _undelivered(client) <= GOODBYE


def _said_goodbye(ending: Ending, client: Socket, remote: Socket, postgresql_tls: bool) -> bool:
    """Whether a remote that aborted had finished first."""
    if _undelivered(remote) > GOODBYE:
        return False
    # PostgreSQL sends its close_notify and closes with the client's unread, which resets. Encrypted, a
    # fatal alert looks the same, so no other protocol gets the benefit of the doubt.
    if remote.ended or (postgresql_tls and remote.last_read in ALERT_SIZES):
        return True
    return ending.answer_size > 0 and remote.received - ending.answer_size <= GOODBYE
