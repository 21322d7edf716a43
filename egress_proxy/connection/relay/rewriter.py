"""What the relay asks of anything that changes bytes on their way."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.model.results import Outcome


class Progress(Enum):
    UNUSED = auto()  # no request has begun
    AWAITING = auto()  # one has, and its response has not
    RESPONDING = auto()
    UPLOADING = auto()  # the response is whole, and the request's body is not
    IDLE = auto()
    UNFRAMED = auto()  # only the end of the connection ends this response or tunnel

    __hash__ = object.__hash__  # Enum's own is written in Python


class Rewriter(Protocol):
    needs_attention: bool  # set while anything from `pending_output` to `failure` may have something to say

    @property
    def up(self) -> Callable[[Bytes], Bytes]: ...

    @property
    def down(self) -> Callable[[Bytes], Bytes]: ...

    def pending_output(self) -> tuple[Bytes, Bytes]:
        """What may now be sent to the remote, and to the client."""

    def held_back(self) -> bytes:
        """The remote has ended. What the client is still to get of its bytes."""

    @property
    def holding(self) -> bool:
        """The client must not be read for now."""

    @property
    def has_more(self) -> tuple[bool, bool]:
        """Whether `up`, and `down`, stopped early. It goes on when it is called with no bytes."""

    @property
    def finished(self) -> bool:
        """The client has had its last response, and is to be told so."""

    @property
    def reusable(self) -> bool:
        """If the client left now, the remote connection could serve another."""

    @property
    def may_redial(self) -> bool:
        """If the remote left now, a new connection could take its place."""

    @property
    def wants_new_remote(self) -> bool: ...

    @property
    def failure(self) -> Outcome | None:
        """Why the connection must end now."""

    @property
    def progress(self) -> Progress: ...

    @property
    def held(self) -> int:
        """About how many bytes it keeps, beyond what every connection does."""

    def error_reply(self, outcome: Outcome) -> bytes | None:
        """What can still be said to the client; None if an HTTP/1 response would be understood."""

    def wind_down(self) -> None:
        """Starts asking the client to leave."""

    def release(self) -> None: ...
