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
from egress_proxy.connection.io.fibers import Waiter, wait
from egress_proxy.connection.io.portable import EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.tls import Session
from egress_proxy.connection.io.turns import STEP
from egress_proxy.connection.relay.ending import ALERT_SIZES, Cause, Ending
from egress_proxy.connection.relay.rewriter import Progress, Rewriter

LARGE = 16 << 10  # a read of this size moves a passthrough direction to splice, and a smaller one back
_TLS_HANDSHAKE = b"\x16"


class Flow:
    kept_alive = False
    unsent = 0  # what the kernel held at the last sweep
    fin_held_since = 0.0  # while the client's FIN waits for the remote to send its own first

    def __init__(self, client: Socket, remote: Socket, rewriter: Rewriter | None) -> None:
        self.client, self.remote, self.rewriter = client, remote, rewriter
        client.flow = remote.flow = self
        client.peer, remote.peer = remote, client
        client.rewriter = remote.rewriter = rewriter
        client.rewrite, remote.rewrite = (rewriter.up, rewriter.down) if rewriter else (None, None)
        client.active = remote.active = monotonic()
        self.ending: Ending | None = None
        self._untouched = not (rewriter or client.tls or remote.tls)
        self._first_byte = client.early[:1]
        self._first_to_end: Socket | None = None
        self._answer_size = 0
        self._keeps_remote = False  # the client has left, and the remote is not told
        self.poller = client.poller
        self.waiter: Waiter | None = None

    async def run(self) -> Ending:
        """The fiber waits here while the poller does the work."""
        try:
            for source in self.client, self.remote:
                while early := source.early:
                    source.early = early[CHUNK:]
                    self._forward(source, early[:CHUNK])
            if self.client.ended or (self.rewriter and self.rewriter.needs_attention):
                self._take_over()
            self._update()
            while not self.ending:
                await wait(self)
            return self.ending
        finally:  # undoes the cycles, so that memory is freed now
            for each in self.client, self.remote:
                each.fast_path = False
                each.flow = each.rewrite = each.rewriter = None
                del each.peer

    def _take_over(self) -> None:
        """The client may have ended towards a remote that this one replaces."""
        client = self.client
        if client.ended:
            client.ended = False
            self.end(client, not client.tls or client.tls.closed, fin=client.at_fin or not self.remote.tls)
        self.attend(client)

    def finish(self, cause: Cause, by: Socket | None = None, error: Exception | None = None) -> None:
        if not self.ending:
            self.ending = Ending(cause, by or self._first_to_end, error, self._answer_size)
            self.client.fast_path = self.remote.fast_path = False
            self.poller.due.append(self._wake)

    def _wake(self) -> None:
        if self.waiter:
            self.client.tenant.charge(STEP)
            self.waiter.resume(None)

    def abort(self, by: Socket, error: OSError) -> None:
        by.aborted = True
        self.finish(Cause.REDIAL if self._may_redial(by) else Cause.ABORTED, by, error.with_traceback(None))

    def _may_redial(self, leaver: Socket) -> bool:
        """If the client has ended, the remote may only be following it."""
        client = self.client
        return leaver is not client and not client.ended and bool(self.rewriter and self.rewriter.may_redial)

    def crash(self, error: Exception) -> None:
        self.finish(Cause.CRASHED, error=error)

    def ready(self, source: Socket, events: int) -> None:
        if events != EPOLLIN:
            if source.backlog and events & (EPOLLOUT | EPOLLERR | EPOLLHUP):
                self._drain(source)
            elif source.peer.has_more and not self.ending:
                self._rewrite_more(source.peer)
            if events == EPOLLOUT:
                return
        if not source.mask & EPOLLIN or self.ending:  # an earlier event of this batch changed things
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
        if not self._untouched:
            return self._forward(source, scratch[:size])
        sink, source.splicing = source.peer, size >= LARGE
        if spliced:
            rest, failure = source.poller.pipe.flush(sink.fd, size)
            if rest:
                self.write_stopped(sink, rest, failure)
        elif not sink.send(scratch[:size]):
            self.write_stopped(sink)

    def _forward(self, source: Socket, data: Bytes) -> None:
        if source.ended:
            return  # whatever follows a close_notify is to be ignored (RFC 8446, 6.1)
        if tls := source.tls:
            data = tls.decrypt(data)
        if rewrite := source.rewrite:
            data = rewrite(data)
        if data and not source.peer.write(data):
            self.write_stopped(source.peer)
        if (rewrite and source.rewriter.needs_attention) or (tls and tls.needs_attention):
            self.attend(source)

    def _rewrite_more(self, source: Socket) -> None:
        """Called when the peer has room, which gives back-pressure, and the other sockets their turn."""
        if source.rewrite and (data := source.rewrite(b"")) and not source.peer.write(data):
            self.write_stopped(source.peer)
        self.attend(source)

    def write_stopped(self, sink: Socket, rest: Bytes = b"", error: OSError | None = None) -> None:
        """A socket that takes no more is still read to the end: an early 413 may be waiting there."""
        sink.keep(rest, error)
        if sink.broken and (
            sink.at_fin
            or (sink.paused and not sink.has_more)
            or (sink is self.client and self.remote.backlog)
        ):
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
        client, remote, rewriter = self.client, self.remote, self.rewriter
        if (tls := source.tls) and tls.pending_output:
            reply, tls.pending_output = tls.pending_output, b""
            tls.note_reply()
            source.send(reply)
            self.write_stopped(source)
        if rewriter and rewriter.needs_attention:
            for_remote, for_client = rewriter.pending_output()
            if for_remote and not remote.write(for_remote):
                self.write_stopped(remote)
            if for_client and not client.write(for_client):
                self.write_stopped(client)
            if rewriter.failure:
                self.finish(Cause.REFUSED)
            elif rewriter.wants_new_remote:
                self.finish(Cause.REDIAL)
            elif rewriter.finished and not client.owes_fin:
                self._hang_up(client, close_notify=True, fin=True)
            client.rewrite, remote.rewrite = rewriter.up, rewriter.down
            has_more, holding = rewriter.has_more, rewriter.holding
            if holding or client.paused or remote.paused or True in has_more:
                client.has_more, remote.has_more = has_more
                client.paused, remote.paused = client.has_more or holding, remote.has_more
                self._update()
        for each in source, source.peer:  # the peer's close_notify may have waited behind held bytes
            if each.tls and each.tls.needs_attention:
                self._attend_to_tls(each, each.tls)

    def _attend_to_tls(self, source: Socket, tls: Session) -> None:
        sink = source.peer
        if source.has_more:
            return  # what came ahead of an alert goes first
        if tls.error or len(source.backlog) > 4 * CHUNK:  # or it provokes replies and reads none
            self.abort(source, tls.error or OSError(errno.ENOBUFS, "it does not read"))
        elif tls.closed and not (
            source.ended or source.paused or (sink.tls and sink.tls.unsent and not sink.ended)
        ):
            self.end(source, close_notify=True, fin=not sink.tls)
        tls.needs_attention = tls.closed and not source.ended

    def end_of_file(self, source: Socket) -> None:
        source.at_fin = True
        # A failed write takes the socket's error, and a reset then reads like a FIN. Only EPIPE
        # says that there really was one before it.
        if not source.broken or source.broken.errno == errno.EPIPE:
            self.end(source, close_notify=not source.tls, fin=True)
        if source.broken:
            self.abort(source, source.broken)

    def end(self, source: Socket, close_notify: bool, fin: bool) -> None:
        """Tells the peer that `source` will send no more."""
        rewriter, remote = self.rewriter, self.remote
        if self._may_redial(source):
            return self.finish(Cause.REDIAL)
        if (
            source.tls
            and source.tls.refused_renegotiation
            and rewriter
            and rewriter.progress is Progress.AWAITING
        ):
            return self.abort(source, OSError(errno.ECONNABORTED, "it closed the connection"))
        first, source.ended = not source.ended, True
        if first:
            self._first_to_end = self._first_to_end or source
        if rewriter and source is remote and (tail := rewriter.held_back()) and not self.client.write(tail):
            self.write_stopped(self.client)
        if first and source is self.client:
            self._answer_size = remote.received
            self._keeps_remote = bool(rewriter and rewriter.reusable and remote.untroubled)
            if not self._keeps_remote and remote.account and remote.account.scarce and remote.untroubled:
                self._avoid_time_wait(close_notify)
        if self._keeps_remote:
            self._hang_up(self.client, close_notify=first and close_notify, fin=True)
        else:
            self._hang_up(source.peer, first and close_notify, fin)

    def _avoid_time_wait(self, close_notify: bool) -> None:
        """The client has ended first. Passing on its FIN would hold our port for a minute."""
        client, remote = self.client, self.remote
        if self.rewriter and self.rewriter.progress is Progress.IDLE and remote.is_acknowledged():
            # Every request has had its whole response, so a reset cuts nothing short.
            self._keeps_remote = remote.skips_time_wait = True
            if close_notify and remote.tls:
                remote.send(remote.tls.close_notify())
        elif (remote.tls and close_notify) or (
            self._untouched and self._first_byte == _TLS_HANDSHAKE and client.last_read in ALERT_SIZES
        ):
            # A remote closes when it reads a close_notify. If we guessed wrong, the FIN is only late.
            self.fin_held_since = monotonic()

    def release_fin(self) -> None:
        self.fin_held_since, self.client.active = 0.0, monotonic()
        self._update()

    def _hang_up(self, sink: Socket, close_notify: bool, fin: bool) -> None:
        sink.owes_fin |= fin
        if close_notify and sink.tls and (alert := sink.tls.close_notify()) and not sink.send(alert):
            self.write_stopped(sink)
        self._update()

    def _update(self) -> None:
        """After anything but a plain forward: are we done, and if not, what is each socket watched for?"""
        client, remote = self.client, self.remote
        if client.ended and (remote.ended or self._keeps_remote) and not (client.backlog or remote.backlog):
            self.finish(Cause.CLOSED)
        if self.ending:
            return
        self._steer(client, remote)
        self._steer(remote, client)

    def _steer(self, each: Socket, peer: Socket) -> None:
        mask = 0
        if each.backlog:
            mask = EPOLLOUT
        elif each.owes_fin and not each.shut and not (self.fin_held_since and each is self.remote):
            each.send_fin()
        if peer.has_more and not each.broken:
            mask = EPOLLOUT
        if (
            each.at_fin
            or each.paused
            or peer.backlog
            or (peer.tls and peer.tls.unsent and not peer.ended)
            or (peer.broken and not each.broken)
            or (mask and len(each.backlog) > 2 * CHUNK)  # it provokes replies of our own, and reads none
        ):
            each.fast_path = False
        else:
            each.fast_path = not (each.ended or peer.broken)
            mask |= EPOLLIN
        if mask != each.mask:
            each.watch(mask)
