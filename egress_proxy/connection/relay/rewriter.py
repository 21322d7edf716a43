"""What the relay asks of anything that changes bytes on their way, and chooses their remote."""

from enum import Enum, auto
from typing import Protocol

from egress_proxy.connection.io.socket import Socket


class Progress(Enum):
    UNUSED = auto()  # no request has begun
    AWAITING = auto()  # one has, and its response has not
    RESPONDING = auto()
    UPLOADING = auto()  # the response is whole, and the request's body is not
    IDLE = auto()
    UNFRAMED = auto()  # only the end of the connection ends this response or tunnel

    __hash__ = object.__hash__  # Enum's own is written in Python


class Rewriter(Protocol):
    """It sets each socket's `rewrite`, whose result goes to that socket's peer. The rest is in `attend`."""

    needs_attention: bool

    def attend(self) -> None:
        """It may write, attach and detach remotes, pause a socket, or finish the flow."""

    def outlives(self, remote: Socket) -> bool:
        """That remote has ended. Either the rewriter detaches it and goes on, or the client is told."""

    @property
    def waiting(self) -> bool:
        """Some of the client's bytes have yet to reach a remote, so its ending must wait."""

    @property
    def keeps_remote(self) -> bool:
        """If the client left now, no remote would need to be told."""

    @property
    def progress(self) -> Progress: ...

    def wind_down(self) -> None:
        """Starts asking the client to leave."""
