"""The one way to a remote, for `serve` and `explain` alike: resolve, guard, TCP, a tunnel, TLS."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from egress_proxy.certs.contexts import is_legacy_suite
from egress_proxy.connection.io.fibers import move_on_after
from egress_proxy.connection.io.handshake_errors import LEGACY
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream.addresses import Addresses
from egress_proxy.connection.upstream.guard import AddressGuard
from egress_proxy.connection.upstream.postgresql import ask_for_tls
from egress_proxy.connection.upstream.resolve import Resolver
from egress_proxy.connection.upstream.tcp import Dialer
from egress_proxy.connection.upstream.tls import NothingInCommon, RemoteTls, ShortCutFailed
from egress_proxy.connection.upstream.tunnel import CHECK, open_tunnel
from egress_proxy.model.policy.upstream_proxy import UpstreamProxy
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.model.routing.target import Target

DIAGNOSIS = 1.0  # seconds that a client waits for its refusal to be explained

OnConnected = Callable[[Socket], None] | None  # once TCP is up, whatever becomes of TLS


class Upstream(Struct, eq=False):
    """A connection to a remote, verified and ready."""

    socket: Socket
    target: Target
    opened: float
    alpn: str | None = None  # the remote's choice
    greeting: bytes = b""  # what it has said unasked, as an HTTP/2 server does
    spare: bool = False  # it has waited unused, so its remote may have given it up meanwhile
    used: bool = False  # by another client
    owner: tuple[str | None, str] | None = None  # the Pod and address whose own login it has carried

    def close(self) -> None:
        self.socket.close()


class Connector:
    """It runs in a fiber."""

    diagnosed: tuple[type[Refusal], ...] = (NothingInCommon,)  # the failures that are worth a second dial

    def __init__(
        self,
        resolver: Resolver,
        guard: AddressGuard,
        dialer: Dialer,
        tls: RemoteTls,
        proxy: UpstreamProxy | None,
    ) -> None:
        self.guard, self.dialer, self.tls, self.proxy = guard, dialer, tls, proxy
        self.addresses = Addresses(resolver, guard, proxy)

    async def connect(
        self,
        target: Target,
        alpn: Sequence[str] = (),
        postgresql: bool = False,
        on_connected: OnConnected = None,
    ) -> Upstream:
        """`postgresql`: ask for TLS as its clients do. No byte of the client's is sent, so it may retry."""
        try:
            try:
                return await self._attempt(target, alpn, postgresql, on_connected)
            except ShortCutFailed:
                return await self._attempt(target, alpn, postgresql, on_connected, afresh=True)
        except self.diagnosed as refusal:
            if not target.legacy_tls and await self._is_old(target, alpn, postgresql):
                refusal.reason = Reason(f"{refusal.reason.cause}: it has only old cipher suites", LEGACY)
            raise

    async def _attempt(
        self,
        target: Target,
        alpn: Sequence[str],
        postgresql: bool,
        on_connected: OnConnected,
        afresh: bool = False,
    ) -> Upstream:
        if self.proxy and self.proxy.carries(target.host):
            remote = await self._tunnel(target, self.proxy)
        else:
            remote = await self._reach(target)
        try:
            if on_connected:
                on_connected(remote)
            if postgresql:
                await ask_for_tls(remote)
            chosen = await self.tls.connect(remote, target, alpn, afresh) if target.tls else None
        except BaseException:
            remote.close()
            raise
        return Upstream(remote, target, remote.active, chosen)

    async def _tunnel(self, target: Target, proxy: UpstreamProxy) -> Socket:
        await self.vet(target)
        try:
            remote = await self._reach(target)
        except Refusal as refusal:
            if refusal.result is Result.OVER_LIMIT:
                raise
            cause = f"the upstream proxy {proxy}: {refusal.detail}"
            raise Refusal(Result.CONNECT_FAILED, cause, CHECK) from None
        try:
            await open_tunnel(remote, proxy, target)
            if remote.early and target.tls:
                raise Refusal(Result.CONNECT_FAILED, "the remote spoke ahead of TLS", "check the targetPort")
        except BaseException:
            remote.close()
            raise
        return remote

    async def _reach(self, target: Target) -> Socket:
        """Only an address that was judged is dialled."""
        endpoints = self.addresses.known(target) or await self.addresses.look_up(target)
        try:
            return await self.dialer.dial(endpoints)
        except Refusal as refusal:
            if refusal.result is Result.OVER_LIMIT:
                raise
            if not (endpoints := await self.addresses.others(target, endpoints)):
                raise
        return await self.dialer.dial(endpoints)

    async def vet(self, target: Target) -> None:
        """Raises the Refusal that `connect` would, as far as that takes no connection."""
        if not (self.proxy and self.proxy.carries(target.host)):
            await self.addresses.look_up(target)
        elif reason := self.guard.objection(target, target.host):
            raise Refusal(Result.ADDRESS_DENIED, *reason)

    async def _is_old(self, target: Target, alpn: Sequence[str], postgresql: bool) -> bool:
        """Many faults look alike, so the cure is tried before it is named. Only a handshake is sent."""
        with move_on_after(DIAGNOSIS):
            try:
                upstream = await self._attempt(target._replace(legacy_tls=True), alpn, postgresql, None)
            except Refusal:
                return False
            upstream.close()
            suite = upstream.socket.tls and upstream.socket.tls.ssl_object.cipher()
            return bool(suite and is_legacy_suite(suite[0]))  # or else the first failure was chance
        return False

    def close(self, upstream: Upstream, reset: bool = False, close_notify: bool = False) -> None:
        """`close_notify`: it is an HTTP connection that we have no more use for."""
        remote = upstream.socket
        if close_notify and remote.fd >= 0 and remote.account and remote.account.scarce:
            remote.skips_time_wait = remote.is_acknowledged()
        if remote.tls and remote.fd >= 0:
            alert = remote.tls.close_notify()  # even if unsent: without it OpenSSL would void the session
            if close_notify:
                remote.send(alert)
            self.tls.remember(upstream.target, remote.tls)
        remote.close(reset and not remote.shut)  # one that was sent its FIN has had a true ending
