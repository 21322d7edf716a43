"""Tells a client that it goes no further, in words that it understands and that give nothing away."""

import socket
from contextlib import suppress
from ssl import AlertDescription as Alert
from typing import NamedTuple

import trio

from egress_proxy.connection.http import http2_framing as h2
from egress_proxy.connection.http.header_fields import NO_TABLE, encode
from egress_proxy.connection.http.refusals import http1_response, sentence_for
from egress_proxy.connection.io.fibers import in_trio
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.rewriter import Progress, Rewriter
from egress_proxy.model import postgresql
from egress_proxy.model.results import Outcome, Result
from egress_proxy.model.route import Wire

LINGER = 1.0  # seconds that a refused client has to say who it is, and then to read why


class _Answer(NamedTuple):
    status: int
    sentence: str
    alert: int = Alert.ALERT_DESCRIPTION_INTERNAL_ERROR


_UNRECOGNIZED = Alert.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
_DENIED = Alert.ALERT_DESCRIPTION_ACCESS_DENIED
# A caller without access must not learn whether the alias exists.
_NOT_FOUND = _Answer(404, "No alias of this name is open to you.", _UNRECOGNIZED)
_USE_TLS = "This connection needs TLS. Use the alias's full name, with sslmode=require or stronger."
_ANSWERS = {
    Result.UNKNOWN_ALIAS: _NOT_FOUND,
    Result.UNKNOWN_CALLER: _NOT_FOUND,
    Result.DENIED: _NOT_FOUND,
    Result.SHORT_NAME: _NOT_FOUND,
    Result.BAD_OPENING: _Answer(400, "The request is incomplete.", Alert.ALERT_DESCRIPTION_DECODE_ERROR),
    Result.BAD_HTTP: _Answer(400, "The HTTP message cannot be relayed."),
    Result.CREDENTIAL_ECHOED: _Answer(502, "The remote's response held the alias's key, so it was withheld."),
    Result.NO_NAME: _Answer(400, "The client did not say which host it wants.", _UNRECOGNIZED),
    Result.BAD_ALIAS: _Answer(502, "The alias's Service has a mistake in it."),
    Result.NO_PORT: _Answer(403, "The alias does not list this port.", _DENIED),
    Result.ADDRESS_DENIED: _Answer(403, "The remote's address is not allowed.", _DENIED),
    Result.OVER_LIMIT: _Answer(503, "There are too many connections."),
    Result.DNS_FAILED: _Answer(502, "The remote's name did not resolve."),
    Result.CONNECT_FAILED: _Answer(502, "The remote could not be reached."),
    Result.REMOTE_UNTRUSTED: _Answer(502, "The remote's certificate could not be verified."),
    Result.NO_CERTIFICATE: _Answer(503, "There is no certificate for this alias."),
    Result.TIMEOUT: _Answer(504, "The connection was not set up in time."),
}


def status_for(outcome: Outcome) -> int:
    answer = _NOT_FOUND if outcome.hidden else _ANSWERS.get(outcome.result)
    return outcome.status or (answer.status if answer else 0)


def error_reply(outcome: Outcome, wire: Wire, stream: int = 0) -> bytes:
    """Empty if there is nothing to say, and the client should see a reset."""
    if not (answer := _NOT_FOUND if outcome.hidden else _ANSWERS.get(outcome.result)):
        return b""
    if wire is Wire.TLS:
        return bytes([21, 3, 3, 0, 2, 2, answer.alert])  # a TLS 1.2 record that holds one fatal alert
    if wire is Wire.POSTGRESQL:  # a client in the clear names no alias, so there is none to give away
        plain = outcome.result in (Result.NO_NAME, Result.BAD_OPENING)
        return postgresql.error(_USE_TLS if plain else answer.sentence)
    sentence = (outcome.status and sentence_for(outcome)) or answer.sentence
    status, body = status_for(outcome), f"egress-proxy: {sentence}\n".encode()
    if wire is Wire.H2C:
        code = h2.NO_ERROR if outcome.result is Result.TIMEOUT else outcome.error_code or h2.PROTOCOL_ERROR
        return _h2_response(status, body, stream) if stream else h2.goaway(code, 0)
    return http1_response(outcome._replace(status=status), sentence) if wire is Wire.HTTP else b""


def _h2_response(status: int, body: bytes, stream: int) -> bytes:
    head = NO_TABLE + encode([(b":status", b"%d" % status), (b"content-type", b"text/plain")])
    return (
        h2.header_frames(h2.HEADERS, 0, stream, head)
        + h2.frame(h2.DATA, h2.END_STREAM, stream, body)
        + h2.frame(h2.GOAWAY, 0, 0, stream.to_bytes(4) + bytes(4))
    )


@in_trio
async def await_request(client: Socket, rewriter: Rewriter) -> None:
    """A remote can fail before the client has asked anything, and a status must answer something."""
    with trio.move_on_after(LINGER), suppress(OSError):
        while rewriter.progress is Progress.UNUSED and (data := await client.receive()):
            rewriter.up(client.tls.decrypt(data) if client.tls else data)


@in_trio
async def deliver(busy: list[Socket], patience: float, client: Socket, words: bytes) -> None:
    """What the `busy` sockets have yet to send, and then any `words`."""
    for each in busy:
        with suppress(OSError):  # it has gone already
            await each.settle(patience)
    if words:
        with trio.move_on_after(LINGER), suppress(OSError):
            await _say(client, words)


async def _say(client: Socket, words: bytes) -> None:
    """Then listens until the client leaves: closing on unread bytes would reset, and might lose the words."""
    if tls := client.tls:
        words = tls.encrypt(words) + tls.close_notify()
    await client.send_all(words)
    client.raw.shutdown(socket.SHUT_WR)
    while await client.receive():
        pass
