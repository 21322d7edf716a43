"""A request's body that is kept back until it is whole, since its hash must go in the head."""

from hashlib import sha256

from egress_proxy.connection.http.codec.http1_framing import Framing
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.io.fibers import Signal, move_on_after, wait
from egress_proxy.connection.io.socket import Socket
from egress_proxy.model.results import Refusal, Result

MAX_HELD = 16 << 20  # bytes; above what AWS takes in any call but those whose clients state a hash
CHECK_CLIENT = 1.0  # seconds; nothing wakes us when a client leaves in mid-body


class HeldBody:
    whole = False

    def __init__(self, client: Socket, stated_size: int) -> None:
        self._client, self._signal = client, Signal(client.poller)
        self._digest, self._size = sha256(), 0
        self.too_long = stated_size > MAX_HELD
        self.wire = bytearray()  # in HTTP/1, as it came

    def add(self, content: Bytes, is_last: bool) -> None:
        self._digest.update(content)
        self._size += len(content)
        self.whole = is_last
        self.too_long |= self._size > MAX_HELD or len(self.wire) > 2 * MAX_HELD
        if self.whole or self.too_long:
            self._client.poller.due.append(self._signal.send)

    def take_http1(self, requests: Framing, read: Bytes) -> bytes:
        """In place of `requests.feed`. Chunks' sizes are kept, but not hashed."""
        data, at = bytes(read), 0
        while at < len(data) and not (self.whole or requests.error):
            is_content, end = requests.body > 0, requests.next_end(data, at)
            self.wire += requests.feed(piece := data[at:end])
            self.add(piece if is_content else b"", requests.between_messages)
            at = end
        requests.feed(data[at:])
        return b""

    async def hash(self) -> bytes:
        """SHA-256 in hex, once it has all come. Raises Refusal."""
        while not (self.whole or self.too_long):
            if self._client.ended:
                raise Refusal(Result.RESET, "the client closed in the middle of a request's body")
            with move_on_after(CHECK_CLIENT):
                await wait(self._signal)
        if self.too_long:
            cause = f"a body over {MAX_HELD >> 20} MiB can be signed only if x-amz-content-sha256 is sent"
            raise Refusal(Result.BAD_HTTP, cause, status=413)
        return self._digest.hexdigest().encode()
