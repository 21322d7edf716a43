"""Watches a handshake with the remote, for what would fail only later: a demand for a certificate."""

import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import trio
from cryptography import x509

from egress_proxy.certs.contexts import Trust
from egress_proxy.connection.io.handshake_errors import describe
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream.tls import RemoteTls
from egress_proxy.model.results import Result
from egress_proxy.model.routing.target import Target
from egress_proxy.ramp.explain.steps import Step, doubt

LATE = 1.0  # seconds; in TLS 1.3 the remote judges our certificate a round trip after we have finished
_HANDSHAKE, _CERTIFICATE_REQUEST, _CERTIFICATE_AUTHORITIES = 22, 13, 47


class Watcher:
    """Keeps the CertificateRequest of one connection."""

    def __init__(self) -> None:
        self.asked = False
        self.authorities = b""  # the names of the CAs that the remote accepts, if it lists them

    def watch(self, context: ssl.SSLContext) -> None:
        """`ssl` has no public way to learn that a certificate was asked for."""
        context._msg_callback = self._message  # type: ignore[attr-defined]

    def _message(self, _: Any, direction: str, version: int, content: int, kind: int, data: bytes) -> None:
        if (direction, content, kind) == ("read", _HANDSHAKE, _CERTIFICATE_REQUEST):
            self.asked, self.authorities = True, _authorities(data[4:], version)


class WatchedTls(RemoteTls):
    """For one target."""

    def __init__(self, trust: Trust, watcher: Watcher) -> None:
        super().__init__(trust.presenting(None))  # contexts of its own, to watch
        self._watcher = watcher

    async def connect(
        self, remote: Socket, target: Target, offer: Sequence[str], afresh: bool = False
    ) -> str | None:
        trust = self._own_trust(target) if target.roots or target.client_cert else self._usual
        self._watcher.watch(trust.legacy_context if target.legacy_tls else trust.context)
        return await super().connect(remote, target, offer, afresh)


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    end = width + int.from_bytes(data[:width])
    return data[width:end], data[end:]


def _authorities(request: bytes, version: int) -> bytes:
    """RFC 5246, 7.4.4, and RFC 8446, 4.3.2."""
    second, rest = _vector(_vector(request, 1)[1], 2)
    if version != ssl.TLSVersion.TLSv1_3:
        return _vector(rest, 2)[0]
    while second:
        kind, (value, second) = int.from_bytes(second[:2]), _vector(second[2:], 2)
        if kind == _CERTIFICATE_AUTHORITIES:
            return _vector(value, 2)[0]
    return b""


async def late_refusal(remote: Socket) -> str | None:
    """How the remote ended a connection on which nothing was sent, if it did so at once."""
    assert remote.tls
    data = remote.early
    with trio.move_on_after(LATE):
        with suppress(OSError):
            while True:
                remote.tls.decrypt(data)
                if remote.tls.error or remote.tls.closed or not (data := await remote.receive()):
                    break
        return describe(remote.tls.error) if remote.tls.error else "it closed the connection"
    return None


def client_cert_step(target: Target, watcher: Watcher, refusal: str | None) -> Step:
    """For a remote that asked for a certificate. Some, like nginx, refuse only once a request comes."""
    name, cure = "client-cert", "set egress-proxy/client-cert to a Secret that holds one which it trusts"
    if not target.tls:
        text = f"the remote {'demands' if refusal else 'asks for'} a client certificate"
        cure = f"have the client present its own; or set egress-proxy/mode to reencrypt, and {cure}"
        return doubt(name, f"{text}, which in passthrough is the client's to present", cure)
    if target.client_cert:
        cure = "put a certificate that it trusts in the Secret that egress-proxy/client-cert names"
    if refusal:
        what = "rejected the" if target.client_cert else "demands a"
        return Step(
            name, False, f"the remote {what} client certificate: {refusal}", Result.CONNECT_FAILED, cure
        )
    if not target.client_cert:
        text = "the remote asks for a client certificate, and the alias has none; it may refuse each request"
        return doubt(name, text, cure)
    issuers = (each.issuer.public_bytes() for each in x509.load_pem_x509_certificates(target.client_cert))
    if watcher.authorities and not any(issuer in watcher.authorities for issuer in issuers):
        text = (
            "the client certificate is from none of the CAs that the remote lists; it may refuse each request"
        )
        return doubt(name, text, cure)
    return Step(name, True, "presented, and the handshake was not refused")
