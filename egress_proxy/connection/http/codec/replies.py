"""The ramp's own responses, in either HTTP version. They give nothing away that the caller may not know."""

import re
from http import HTTPStatus
from typing import NamedTuple

from egress_proxy.connection.http.codec.header_fields import encode
from egress_proxy.model.results import Outcome, Result

# A caller without access must not learn whether the alias exists.
_NOT_FOUND = 404, "No alias of this name is open to you."
_BY_RESULT = {
    Result.UNKNOWN_ALIAS: _NOT_FOUND,
    Result.UNKNOWN_CALLER: _NOT_FOUND,
    Result.DENIED: _NOT_FOUND,
    Result.SHORT_NAME: _NOT_FOUND,
    Result.BAD_OPENING: (400, "The request is incomplete."),
    Result.BAD_HTTP: (400, "The HTTP message cannot be relayed."),
    Result.CREDENTIAL_ECHOED: (502, "The remote's response held the alias's key, so it was withheld."),
    Result.TOKEN_FAILED: (502, "The alias's token server gave no token, so the request was not sent."),
    Result.NO_NAME: (400, "The client did not say which host it wants."),
    Result.BAD_ALIAS: (502, "The alias's Service has a mistake in it."),
    Result.UNCONFIRMED_CALLER: (503, "The ramp has lost the API server, and cannot tell who you are."),
    Result.NO_PORT: (403, "The alias does not list this port."),
    Result.ADDRESS_DENIED: (403, "The remote's address is not allowed."),
    Result.OVER_LIMIT: (503, "There are too many connections."),
    Result.DNS_FAILED: (502, "The remote's name did not resolve."),
    Result.CONNECT_FAILED: (502, "The remote could not be reached."),
    Result.REMOTE_UNTRUSTED: (502, "The remote's certificate could not be verified."),
    Result.NO_CERTIFICATE: (503, "There is no certificate for this alias."),
    Result.TIMEOUT: (504, "The connection was not set up in time."),
}
_BY_STATUS = {  # where the Outcome has its own
    (Result.DENIED, 403): "The alias does not allow this request.",
    (Result.OVER_LIMIT, 429): "The alias's rate limit is used up.",
    (Result.RESET, 502): "The remote closed the connection before it had answered.",
}
_GRPC_TYPE = re.compile(rb"application/grpc(?:-web(?:-text)?)?(?=[+;]|\Z)", re.I).match
_GRPC_STATUS = {403: 7, 404: 12, 429: 8, 502: 14, 503: 14, 504: 14}  # any other is 13, INTERNAL


class Answer(NamedTuple):
    status: int
    sentence: str
    retry_after: int | None

    @property
    def body(self) -> bytes:
        return f"egress-proxy: {self.sentence}\n".encode()


def answer_for(outcome: Outcome) -> Answer | None:
    """None if there is nothing to say, and the client should see a reset."""
    if outcome.result is Result.WRONG_RAMP:  # the caller has been authorised
        return Answer(421, f"Wrong ramp: {outcome.detail}.", None)
    status, sentence = _NOT_FOUND if outcome.hidden else _BY_RESULT.get(outcome.result, (0, ""))
    if outcome.status:
        status = outcome.status
        own = f"{outcome.detail}." if outcome.result is Result.BAD_HTTP else None  # few details are told
        sentence = outcome.sentence or own or _BY_STATUS.get((outcome.result, status), sentence)
    return Answer(status, sentence, outcome.retry_after) if status else None


def http1_reply(answer: Answer, close: bool = True, to_head: bool = False) -> bytes:
    lines = [f"HTTP/1.1 {answer.status} {HTTPStatus(answer.status).phrase}", "Content-Type: text/plain"]
    lines += [f"Content-Length: {len(answer.body)}"]
    lines += [f"Retry-After: {answer.retry_after}"] * bool(answer.retry_after)
    lines += ["Allow: CONNECT"] * (answer.status == 405)
    lines += ["Connection: close"] * close
    return "\r\n".join([*lines, "", ""]).encode() + (b"" if to_head else answer.body)


def http2_reply(answer: Answer, content_type: bytes) -> tuple[bytes, int | None]:
    """The head, for a request of that type. With a gRPC status, it is the whole response."""
    more = [(b"retry-after", b"%d" % answer.retry_after)] if answer.retry_after else []
    if not (grpc := _GRPC_TYPE(content_type)):
        return encode([(b":status", b"%d" % answer.status), (b"content-type", b"text/plain"), *more]), None
    code = _GRPC_STATUS.get(answer.status, 13)
    fields = [(b":status", b"200"), (b"content-type", grpc[0].lower()), (b"grpc-status", b"%d" % code)]
    return encode([*fields, (b"grpc-message", answer.body.rstrip()), *more]), code
