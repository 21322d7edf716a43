"""Asks the upstream proxy for a tunnel to a remote."""

import re
from http.client import responses

from egress_proxy.connection.io.socket import Socket
from egress_proxy.model.names import join_host_port
from egress_proxy.model.policy.upstream_proxy import UpstreamProxy
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.target import Target

MAX_ANSWER = 16 << 10  # bytes of its head
CHECK = "check --upstream-proxy"

# No field matters, not even a length (RFC 9110, 9.3.6), so none is read. Any 1xx is passed over.
_STATUS, _REST = rb"HTTP/1\.[0-9][ \t]++(%s[0-9]{2})\b", rb"[^\n]*+\n(?:(?!\r?\n)[^\n]*+\n)*+\r?\n"
_INTERIM, _FINAL = _STATUS % b"1" + _REST, rb"(?:%s)?%s" % (_STATUS % b"[2-9]", _REST)
_ANSWER = re.compile(rb"(?:[\r\n]*+%s)*+[\r\n]*+%s" % (_INTERIM, _FINAL)).match
_NOT_HTTP = 0, "it does not answer in HTTP"  # none of its words are logged: they may repeat ours
_WRONG_PASSWORD = "correct the user and password of --upstream-proxy"
_CURES = {
    401: _WRONG_PASSWORD,  # as tinyproxy answers one
    403: "have the proxy allow this host and port, or list the host in --no-proxy",
    407: _WRONG_PASSWORD,
}


async def open_tunnel(remote: Socket, proxy: UpstreamProxy, target: Target) -> None:
    """What came behind the answer is the remote's own greeting, and is left in `remote.early`."""
    authority = join_host_port(target.host, target.port)
    login = b"Proxy-Authorization: %s\r\n" % proxy.authorization if proxy.authorization else b""
    heard = b""
    try:
        await remote.send_all(
            f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n".encode() + login + b"\r\n"
        )
        while not (answer := _ANSWER(heard)):
            if len(heard) > MAX_ANSWER or not b"HTTP/".startswith(heard.lstrip(b"\r\n")[:5]):
                raise OSError(*_NOT_HTTP)
            if not (data := await remote.receive()):
                raise OSError(0, "it closed the connection")
            heard += data
        if not answer[2]:
            raise OSError(*_NOT_HTTP)
    except OSError as error:
        raise Refusal(Result.CONNECT_FAILED, f"the upstream proxy {proxy}: {error.strerror}", CHECK) from None
    if (status := int(answer[2])) >= 300:
        cause = f"the upstream proxy {proxy} answered CONNECT with {status} {responses.get(status, '')}"
        raise Refusal(Result.CONNECT_FAILED, cause.rstrip(), _CURES.get(status, ""))
    remote.early = heard[answer.end() :]
    remote.received = len(remote.early)
