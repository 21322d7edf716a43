"""Shows each HTTP/1 response's body to its BodyScreen, ahead of the Framing that would count it as sent."""

from egress_proxy.connection.http.codec.http1_framing import Framing
from egress_proxy.connection.http.screen import TURN, BodyScreen
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.model.results import Refusal


class Http1Screen:
    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self.body: BodyScreen | None = None  # of the latest response, unless that was asked for with no key
        self.unread = b""  # what did not fit into the last turn
        self.took_head_back = False  # the body was refused before its head had left

    def feed(self, data: Bytes) -> bytes:
        framing, data = self._framing, self.unread + data
        out: list[bytes] = []
        at, work, head = 0, 0, None  # `head` is where in `out` the latest response starts
        try:
            while at < len(data) and work < TURN and not framing.dropping:
                if framing.between_messages:
                    head, self.body = len(out), None
                start, at = at, framing.next_end(data, at)
                if body := self.body:
                    at = self._screen(body, data, start, at, out)
                else:
                    out.append(bytes(framing.feed(data[start:at])))
                    rest = len(data) - at  # usually the whole body, and then nothing is held back
                    if rest and rest == framing.body and (body := self.body) and body.is_plain(rest):
                        body.check(whole := data[at:])
                        framing.feed(whole)
                        self.unread = b""
                        return b"".join(out) + whole
                work += self.body.work if self.body else 0
        except Refusal as refusal:
            framing.fail(refusal)
            if head is not None:
                del out[head:]
                framing.body, framing.chunked, self.took_head_back = 0, False, True
        self.unread = b"" if framing.dropping else data[at:]
        return b"".join(out)

    def _screen(self, body: BodyScreen, data: bytes, at: int, end: int, out: list[bytes]) -> int:
        """One piece of the body, or one line between its chunks. Returns how far it got."""
        framing = self._framing
        if framing.body:
            end, screened = body.feed(data, at, end, end - at == framing.body and not framing.chunked)
            framing.feed(data[at:end])
        else:
            screened = body.framing(bytes(framing.feed(data[at:end])))
            if framing.between_messages:
                screened += body.flush()
        out.append(screened)
        return end

    @property
    def held(self) -> int:
        return len(self.unread) + (self.body.held if self.body else 0)
