"""The handshake with the remote, and what is remembered from one to the next."""

import ssl
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from egress_proxy.certs.contexts import Trust
from egress_proxy.connection.io.handshake import handshake
from egress_proxy.connection.io.handshake_errors import describe, remote_failure
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.tls import RenegotiatingSession, Session, TlsSession
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.target import Target

MAX_CONTEXTS = 1024  # for aliases with roots or a certificate of their own
MAX_SESSIONS = 2048  # each holds the remote's certificates
# Resuming skips every check of the certificate, so this bounds how long an expired one goes unseen.
REVERIFY = 300.0
NO_SESSIONS = 3600.0  # seconds without offering one to a remote that failed on it; it may have been mended
# A key_share extension that holds an X25519 key, and the length of a ServerHello that can hold it.
_X25519_SHARE, _SERVER_HELLO = bytes.fromhex("00330024001d0020"), 140
# Older Pythons lose some 6 KiB at each read of `session` (CPython gh-116810), so there one is kept while it
# resumes, and replaced only this often between two full checks.
_READING_LEAKS, MAX_READS = sys.version_info < (3, 13, 1), 3
_ALERT = 7  # bytes in a record that holds one


class ShortCutFailed(Refusal):
    """The handshake leant on something remembered, and may work without."""


class NothingInCommon(Refusal):
    """The remote answered our hello as one does that knows none of its suites."""


class Unanswered(Refusal):
    """The remote closed on our hello. Windows does that for suites that it lacks, and others when busy."""


@dataclass(slots=True)
class _Known:
    """What earlier handshakes showed."""

    until: float = 0.0  # then the remote is checked in full again
    x25519: bool = False  # it chose that from our whole offer, so it is offered only that
    session: ssl.SSLSession | None = None
    no_sessions_until: float = 0.0
    reads: int = 0  # of a session, since the last full check


class ContextKey(NamedTuple):
    roots: bytes | None
    client_cert: bytes | None


@dataclass(slots=True)
class OwnContext:
    """For the aliases with these roots or this certificate."""

    trust: Trust
    size: int  # bytes
    user: AliasId  # the latest
    targets: set[Target]  # those whose sessions it made


class RemoteTls:
    def __init__(self, trust: Trust) -> None:
        self._usual = trust
        self._own: dict[ContextKey, OwnContext] = {}  # the latest to be used comes last
        self._known: dict[Target, _Known] = {}
        self.contexts_size = 0  # bytes

    @property
    def contexts(self) -> Mapping[ContextKey, OwnContext]:
        return self._own

    @property
    def targets(self) -> Collection[Target]:
        """Those of which something is remembered, such as a session."""
        return self._known.keys()

    async def connect(
        self, remote: Socket, target: Target, offer: Sequence[str], afresh: bool = False
    ) -> str | None:
        """Verifies the remote, and returns the protocol that it chose from `offer`."""
        trust = self._own_trust(target) if target.roots or target.client_cert else self._usual
        known = self._known.get(target) or _Known()
        recent = not afresh and known.until > monotonic()
        x25519, session = (known.x25519, known.session) if recent else (False, None)
        context = (
            trust.legacy_context if target.legacy_tls else trust.x25519_context if x25519 else trust.context
        )
        context.offer(offer)
        tls = (RenegotiatingSession if target.legacy_tls else TlsSession)(
            context, target.server_name, session
        )
        until, before = known.until, remote.received
        try:
            greeting = await handshake(remote, tls, b"")
        except ssl.SSLCertVerificationError as error:
            known.until = 0.0
            raise Refusal(Result.REMOTE_UNTRUSTED, f"{target.server_name}: {error.verify_message}") from None
        except OSError as error:
            known.until = 0.0
            kind = _kind_of(error, remote.received - before, x25519, bool(session))
            raise kind(
                Result.CONNECT_FAILED, *remote_failure(error, remote.received - before > _ALERT)
            ) from None
        if trust is not self._usual:
            own = self._own_of(target)
            if not own or own.trust is not trust:  # it has made room meanwhile
                return tls.ssl_object.selected_alpn_protocol()
        if not recent:
            # A second context would be a second copy of the system's roots.
            chose_x25519 = _X25519_SHARE in greeting[:_SERVER_HELLO] and not target.client_cert
            until = self._learn(target, known, chose_x25519, afresh)
        if target.legacy_tls or x25519 == known.x25519:  # a session serves only the context that made it
            tls.checked_until = until
        return tls.ssl_object.selected_alpn_protocol()

    def _own_of(self, target: Target) -> OwnContext | None:
        return self._own.get(ContextKey(target.roots, target.client_cert))

    def _own_trust(self, target: Target) -> Trust:
        roots, identity = key = ContextKey(target.roots, target.client_cert)
        if not (own := self._own.pop(key, None)):
            trust = Trust(roots, False, identity) if roots else self._usual.presenting(identity)
            own = OwnContext(trust, trust.size(), target.owner, set())
            self.contexts_size += own.size
            if len(self._own) >= MAX_CONTEXTS:
                self.drop_context(next(iter(self._own)))
        self._own[key], own.user = own, target.owner
        return own.trust

    def drop_context(self, key: ContextKey) -> None:
        """Its sessions go too, since a session serves only the context that made it."""
        own = self._own.pop(key)
        self.contexts_size -= own.size
        for target in own.targets:
            del self._known[target]

    def drop_session(self, target: Target) -> None:
        if self._known.pop(target, None) and (own := self._own_of(target)):
            own.targets.discard(target)

    def _learn(self, target: Target, known: _Known, x25519: bool, after_failure: bool) -> float:
        if after_failure and known.session and x25519 == known.x25519:  # so it was not the curve
            known.no_sessions_until = monotonic() + NO_SESSIONS
        known.until, known.x25519, known.session, known.reads = monotonic() + REVERIFY, x25519, None, 0
        self._known.pop(target, None)
        if len(self._known) >= MAX_SESSIONS:
            self.drop_session(next(iter(self._known)))
        self._known[target] = known
        if own := self._own_of(target):
            own.targets.add(target)
        return known.until

    def remember(self, target: Target, tls: Session) -> None:
        """Called once a connection has been used, since TLS 1.3 sends its tickets after the handshake."""
        known = self._known.get(target)
        # A session from before the last full check must not outlive it by being passed on.
        if (
            known
            and known.until == tls.checked_until != 0
            and not tls.error
            and known.no_sessions_until < monotonic()
        ):
            if _READING_LEAKS:
                if tls.ssl_object.session_reused or known.reads >= MAX_READS:
                    return
                known.reads += 1
            known.session = tls.ssl_object.session


def _kind_of(error: OSError, received: int, x25519: bool, session: bool) -> type[Refusal]:
    """A remote that has sent its hello has taken our key share. A session then fails only in TLS."""
    refused_hello = received <= _ALERT
    if (refused_hello and (x25519 or session)) or (session and isinstance(error, ssl.SSLError)):
        return ShortCutFailed
    if refused_hello and describe(error) in ("alert handshake failure", "alert insufficient security"):
        return NothingInCommon
    return Unanswered if received == 0 else Refusal
