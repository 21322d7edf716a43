"""Tells a client that it goes no further, in words that it understands and that give nothing away."""

import socket
from contextlib import suppress
from ssl import AlertDescription as Alert

from egress_proxy.connection.http.codec.replies import answer_for, http1_reply
from egress_proxy.connection.http.session import DRAIN_IDLE, MAX_DRAIN
from egress_proxy.connection.io.fibers import Interrupted, current_fiber, in_trio
from egress_proxy.connection.io.socket import Socket
from egress_proxy.model import postgresql
from egress_proxy.model.results import Outcome, Result
from egress_proxy.model.routing.route import Wire

LINGER = 1.0  # seconds that a client over a limit has to say who it is, and then to read why it is refused

_ALERTS = {  # by the status that an HTTP client would get
    400: Alert.ALERT_DESCRIPTION_DECODE_ERROR,
    403: Alert.ALERT_DESCRIPTION_ACCESS_DENIED,
    421: Alert.ALERT_DESCRIPTION_ACCESS_DENIED,
    404: Alert.ALERT_DESCRIPTION_UNRECOGNIZED_NAME,
}
_USE_TLS = "This connection needs TLS. Use the alias's full name, with sslmode=require or stronger."


def error_reply(outcome: Outcome, wire: Wire) -> bytes:
    """Empty if there is nothing to say, and the client should see a reset."""
    if not (answer := answer_for(outcome)):
        return b""
    if wire is Wire.TLS:
        status = 404 if outcome.result is Result.NO_NAME else answer.status
        alert = _ALERTS.get(status, Alert.ALERT_DESCRIPTION_INTERNAL_ERROR)
        return bytes([21, 3, 3, 0, 2, 2, alert])  # a TLS 1.2 record that holds one fatal alert
    if wire is Wire.POSTGRESQL:  # a client in the clear names no alias, so there is none to give away
        plain = outcome.result in (Result.NO_NAME, Result.BAD_OPENING)
        return postgresql.error(_USE_TLS if plain else answer.sentence)
    return http1_reply(answer) if wire is Wire.HTTP else b""


@in_trio
async def settle(busy: list[Socket], patience: float) -> None:
    """Lets what those sockets have yet to send leave, ahead of a reset."""
    for each in busy:
        with suppress(OSError):  # it has gone already
            await each.settle(patience)


async def say(client: Socket, words: bytes, may_upload: bool) -> None:
    """Then listens until the client leaves: closing on unread bytes would reset, and might lose the words."""
    fiber, most = current_fiber(), client.received + MAX_DRAIN
    fiber.set_deadline(DRAIN_IDLE if may_upload else LINGER, None)
    with suppress(OSError, Interrupted):
        if tls := client.tls:
            words = tls.encrypt(words) + tls.close_notify()
        await client.send_all(words)
        client.raw.shutdown(socket.SHUT_WR)
        while client.received < most and await client.receive():
            if may_upload:
                fiber.set_deadline(DRAIN_IDLE, None)
    fiber.clear_deadline()
