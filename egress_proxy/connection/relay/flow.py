"""Moves the bytes of one connection in both directions, and passes on how each direction ends.

This is the hot path, so it is dense: it runs inside the poller, never awaits, and neither logs nor
touches a metric. Bytes are read into a shared buffer and written at once. Only what a socket refuses
is copied and kept, and its peer is not read again until that has drained.

While a socket's `fast_path` is set, io/compiled/fast_path.c does what `ready` does. For the rest it
calls `abort`, `end_of_file`, `attend`, and `write_stopped`, by name.
"""

import errno
from time import monotonic

from egress_proxy.connection.io.buffers import CHUNK, Bytes, scratch
from egress_proxy.connection.io.compiled.load import steer
from egress_proxy.connection.io.fibers import Waiter, wait
from egress_proxy.connection.io.portable import EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.tls import Session
from egress_proxy.connection.io.turns import STEP
from egress_proxy.connection.relay.ending import ALERT_SIZES, Cause, Ending
from egress_proxy.connection.relay.rewriter import Progress, Rewriter
from egress_proxy.model.results import Outcome

LARGE = 16 << 10  # a read of this size moves a passthrough direction to splice, and a smaller one back
_TLS_HANDSHAKE = b"\x16"
_INTERRUPTED = Ending(Cause.ABORTED, None, None, 0)


class Flow:
    """A client and its remote. With a rewriter, remotes come and go, and HTTP/2 may have several."""

    remote: Socket | None = None  # the client's peer, and the last of `remotes`
    remotes: tuple[Socket, ...] = ()
    ending: Ending | None = None
    waiter: Waiter | None = None
    kept_alive = False
    unsent = 0  # what the kernel held at the last sweep
    fin_held_since = 0.0  # while the client's FIN waits for the remote to send its own first
    _first_to_end: Socket | None = None
    _alerted: tuple[Socket, ...] = ()  # those whose TLS has something to say
    _heard_at_end = 0.0  # when the remote had last sent, as the client ended
    _answer_size = 0
    _untouched = _is_tls = False  # passing through; and what passes began as TLS does
    _keeps_remote = False  # the client has left, and the remote is not told
    ending_held = False  # the client has ended, and the remote is not told yet

    def __init__(self, client: Socket, rewriter: Rewriter | None = None) -> None:
        self.client = client
        self.rewriter = rewriter
        self.poller = client.poller
        client.flow, client.rewriter, client.active = self, rewriter, client.poller.now

    def attach(self, remote: Socket) -> None:
        client = self.client
        self.remote = client.peer = remote
        self.remotes += (remote,)
        remote.flow, remote.peer, remote.rewriter = self, client, self.rewriter
        if not (client.tls or remote.tls or self.rewriter):
            self._untouched, self._is_tls = True, client.early.startswith(_TLS_HANDSHAKE)

    def detach(self, remote: Socket) -> None:
        remote.leave_flow()
        remote.paused = remote.has_more = False
        self.remotes = () if len(self.remotes) == 1 else tuple(r for r in self.remotes if r is not remote)
        self.remote = self.client.peer = self.remotes[-1] if self.remotes else None

    async def run(self) -> Ending:
        """The fiber waits here while the poller does the work."""
        client = self.client
        try:
            if early := bool(client.early):
                self.forward_early(client)
            if self.remote and self.remote.early:
                self.forward_early(self.remote)
            if early:  # forwarding has attended to whatever needed it
                self._update()
            else:
                self.attend(client)
            while not self.ending:
                await wait(self)
            return self.ending
        finally:  # undoes the cycles, so that memory is freed now
            self.ending = self.ending or _INTERRUPTED
            client.leave_flow()
            for each in self.remotes:
                each.leave_flow()

    def forward_early(self, source: Socket) -> None:
        while early := source.early:
            source.early = early[CHUNK:]
            self.forward(source, early[:CHUNK])

    def finish(
        self,
        cause: Cause,
        by: Socket | None = None,
        error: Exception | None = None,
        refusal: Outcome | None = None,
    ) -> None:
        if not self.ending:
            self.ending = Ending(cause, by or self._first_to_end, error, self._answer_size, refusal)
            self.client.fast_path = False
            for each in self.remotes:
                each.fast_path = False
            self.poller.due.append(self._wake)

    def _wake(self) -> None:
        if self.waiter:
            self.client.tenant.charge(STEP)
            self.waiter.resume(None)

    def abort(self, by: Socket, error: OSError) -> None:
        by.aborted = True
        if not self._outlives(by):
            self.finish(Cause.ABORTED, by, error.with_traceback(None))

    def _outlives(self, leaver: Socket) -> bool:
        if leaver is self.client or not self.rewriter or self.ending:
            return False
        if leaver.flow is not self:  # it has been let go already
            return True
        if outlives := self.rewriter.outlives(leaver):
            self.poller.due.append(self.attend_soon)
        return outlives

    def crash(self, error: Exception) -> None:
        self.finish(Cause.CRASHED, error=error)

    def attend_soon(self) -> None:
        """For whatever is no event of a socket's, such as a timer or a dial."""
        try:
            if not self.ending:
                self.attend(self.client)
        except Exception as error:
            self.crash(error)

    def ready(self, source: Socket, events: int) -> None:
        if events != EPOLLIN:
            if source.backlog and events & (EPOLLOUT | EPOLLERR | EPOLLHUP):
                self._drain(source)
            elif (feeder := self._with_more_for(source)) and not self.ending:
                self.forward(feeder, b"")  # only now that there is room, which gives back-pressure
            if events == EPOLLOUT:
                return
        if not source.mask & EPOLLIN or self.ending or source.flow != self:  # things have changed since
            return
        # splice stops at a TCP urgent byte as if nothing followed. So if it brings nothing, recv goes next.
        spliced, source.splicing, most = source.splicing, False, source.read_size
        try:
            size = (
                source.poller.pipe.fill(source.fd, most) if spliced else source.raw.recv_into(scratch, most)
            )
        except BlockingIOError:
            return
        except OSError as error:
            return self.abort(source, error)
        if not size:
            return None if spliced else self.end_of_file(source)
        source.received += size
        source.last_read, source.active = size, source.poller.now
        if not (self._untouched and (sink := source.peer)):
            return self.forward(source, scratch[:size])
        source.splicing = size >= LARGE
        if spliced:
            rest, failure = source.poller.pipe.flush(sink.fd, size)
            if rest:
                self.write_stopped(sink, rest, failure)
        elif not sink.send(scratch[:size]):
            self.write_stopped(sink)

    def forward(self, source: Socket, data: Bytes) -> None:
        if source.ended:
            return  # whatever follows a close_notify is to be ignored (RFC 8446, 6.1)
        if tls := source.tls:
            data = tls.decrypt(data)
        if rewrite := source.rewrite:
            data = rewrite(data)
        if data and (sink := source.peer) and not sink.write(data):
            self.write_stopped(sink)
        if (self.rewriter and self.rewriter.needs_attention) or (tls and tls.needs_attention):
            self.attend(source)

    def _with_more_for(self, sink: Socket) -> Socket | None:
        """A socket whose last read is not yet all rewritten. A client with no remote feeds only itself."""
        if sink is self.client:
            for remote in self.remotes:
                if remote.has_more:
                    return remote
        return self.client if self.client.has_more and sink is (self.remote or self.client) else None

    def write(self, sink: Socket, data: Bytes) -> None:
        if data and not sink.write(data):
            self.write_stopped(sink)

    def write_stopped(self, sink: Socket, rest: Bytes = b"", error: OSError | None = None) -> None:
        """A socket that takes no more is still read to the end: an early 413 may be waiting there."""
        sink.keep(rest, error)
        blocked = sink is self.client and self.remote and self.remote.backlog
        if sink.broken and (sink.at_fin or blocked or (sink.paused and not sink.has_more)):
            self.abort(sink, sink.broken)  # reading it would be in vain, or might never resume
        else:
            self._update()

    def _drain(self, sink: Socket) -> None:
        try:
            sink.backlog = sink.backlog[sink.raw.send(sink.backlog) :] or b""
        except OSError as error:
            return self.write_stopped(sink, b"", error)
        sink.active = sink.poller.now
        if not sink.backlog:
            self._update()

    def attend(self, source: Socket) -> None:
        """To whatever the rewriter or the source's TLS has flagged."""
        tls, rewriter = source.tls, self.rewriter
        if tls and tls.needs_attention:
            self._alerted += (source,)
            if reply := tls.pending_output:
                tls.pending_output = b""
                tls.note_reply()
                source.send(reply)
                self.write_stopped(source)
        if rewriter and rewriter.needs_attention and not self.ending:
            rewriter.attend()
            if self.ending_held and not rewriter.waiting:
                client = self.client
                self.ending_held = client.ended = False
                self._end(client, close_notify=not client.tls or client.tls.closed)
        if self._alerted:
            alerted, self._alerted = self._alerted, ()
            for each in alerted:
                if each.tls and each.flow is self:
                    self._attend_to_tls(each, each.tls)
        self._update()

    def _attend_to_tls(self, source: Socket, tls: Session) -> None:
        """What came ahead of an alert goes first, so that may have to wait for a later call."""
        sink = source.peer
        if source.has_more:
            pass
        elif tls.error or len(source.backlog) > 4 * CHUNK:  # or it provokes replies and reads none
            return self.abort(source, tls.error or OSError(errno.ENOBUFS, "it does not read"))
        elif not tls.closed or source.ended:
            tls.needs_attention = False
        elif not (source.paused or (sink and sink.tls and sink.tls.unsent and not sink.ended)):
            tls.needs_attention = False
            return self._end(source, close_notify=True)
        if tls.needs_attention and source not in self._alerted:
            self._alerted += (source,)

    def end_of_file(self, source: Socket) -> None:
        source.at_fin = True
        # A failed write takes the socket's error, and a reset then reads like a FIN. Only EPIPE
        # says that there really was one before it.
        if not source.broken or source.broken.errno == errno.EPIPE:
            self._end(source, close_notify=not source.tls)
            if source.flow is self:
                self._update()
        if source.broken:
            self.abort(source, source.broken)

    def _end(self, source: Socket, close_notify: bool) -> None:
        """Tells the other side that `source` will send no more, in the way that it came."""
        client, rewriter = self.client, self.rewriter
        if rewriter and source is not client:
            if self._outlives(source):
                return
            if source.tls and source.tls.refused_renegotiation and rewriter.progress is Progress.AWAITING:
                return self.abort(source, OSError(errno.ECONNABORTED, "it closed the connection"))
        if source.ended:  # this is the FIN behind its close_notify
            first = close_notify = False
        else:
            first = source.ended = True
            self._first_to_end = self._first_to_end or source
        if source is not client:
            self.hang_up(client, close_notify, source.at_fin)
        elif rewriter and rewriter.waiting:
            self.ending_held = True
        else:
            self._pass_on_clients_ending(first, close_notify)

    def _pass_on_clients_ending(self, first: bool, close_notify: bool) -> None:
        client, remote = self.client, self.remote
        if first and remote:
            self._answer_size, self._heard_at_end = remote.received, remote.active
            if remote.untroubled:
                if self.rewriter and self.rewriter.keeps_remote:
                    self._keeps_remote = True
                elif remote.account and remote.account.scarce:
                    self._avoid_time_wait(remote, close_notify)
        if remote and not self._keeps_remote:
            for each in self.remotes:
                self.hang_up(each, close_notify, client.at_fin)
        elif not client.owes_fin:
            self.hang_up(client, close_notify, fin=True)

    def _avoid_time_wait(self, remote: Socket, close_notify: bool) -> None:
        """The client has ended first. Passing on its FIN would hold our port for a minute."""
        if self.rewriter and self.rewriter.progress is Progress.IDLE and remote.is_acknowledged():
            # Every request has had its whole response, so a reset cuts nothing short.
            self._keeps_remote = remote.skips_time_wait = True
            if close_notify and remote.tls:
                remote.send(remote.tls.close_notify())
        elif (remote.tls and close_notify) or (self._is_tls and self.client.last_read in ALERT_SIZES):
            # A remote closes when it reads a close_notify. If we guessed wrong, the FIN is only late.
            self.fin_held_since = monotonic()

    def last_heard(self, remote: Socket) -> float:
        """A close_notify in reply to the client's ending does not count."""
        if self._heard_at_end and remote.received - (self._answer_size or 0) <= max(ALERT_SIZES):
            return self._heard_at_end
        return remote.active

    def release_fin(self) -> None:
        self.fin_held_since, self.client.active = 0.0, monotonic()
        self._update()

    def hang_up(self, sink: Socket, close_notify: bool, fin: bool) -> None:
        """Without TLS there is only the FIN to say it with."""
        tls = sink.tls
        if fin or not tls:
            sink.owes_fin = True
        if close_notify and tls and (alert := tls.close_notify()) and not sink.send(alert):
            self.write_stopped(sink)

    def close(self) -> None:
        """Ends both directions in order, though neither side has."""
        self._keeps_remote = self.client.ended = True
        for each in self.client, *self.remotes:
            self.hang_up(each, close_notify=True, fin=True)
        self._update()

    def _update(self) -> None:
        """After anything but a plain forward: are we done, and if not, what is each socket watched for?"""
        client = self.client
        if client.ended and not (self.ending_held or client.backlog):
            remote = self.remote
            if not remote or ((remote.ended or self._keeps_remote) and not remote.backlog):
                return self.finish(Cause.CLOSED)
        if not self.ending:
            steer(client, self.remotes, self.fin_held_since > 0)
