"""Checks at start, so that nothing is found out by a client's connection."""

import socket
from collections.abc import Sequence

import trio

from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream.tcp import family_of
from egress_proxy.model.results import BadInput

PATIENCE = 2.0  # seconds for an exchange that takes a millisecond


def check_sources(sources: Sequence[str]) -> None:
    for source in sources:
        try:
            with socket.socket(family_of(source)) as probe:
                probe.bind((source, 0))
        except OSError as error:
            raise BadInput(f"--source-address {source}: {error.strerror}") from None


def trio_problem() -> str | None:
    """Why the poller cannot wait in Trio's place. It gets a run of its own, which a fault may wreck."""
    try:
        trio.run(_echo)
    except Exception as error:
        return f"trio {trio.__version__} is not as expected inside: {error!r}"
    return None


async def _echo() -> None:
    """One end is the poller's and the other Trio's, so each must be woken once."""

    async def answer() -> None:
        await trio.lowlevel.wait_readable(far)
        far.send(far.recv(4))

    poller, (near, far) = Poller(), socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with near, far, trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(poller.replace_trios_wait)
            nursery.start_soon(answer)
            await (ours := Socket(poller, near.detach(), "", poller.turns.nobody)).send_all(b"ping")
            await ours.receive()
            ours.close()
            nursery.cancel_scope.cancel()
