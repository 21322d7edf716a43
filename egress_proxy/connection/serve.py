"""The story of one connection, from its first byte to its last."""

from collections.abc import Awaitable
from dataclasses import replace
from functools import partial

import trio

from egress_proxy.certs.leaves import Leaf
from egress_proxy.connection.base import BaseConnection
from egress_proxy.connection.downstream import protocol, refuse
from egress_proxy.connection.downstream.tls import accept
from egress_proxy.connection.http.http1 import Http1
from egress_proxy.connection.http.http1_pooled import PooledHttp1
from egress_proxy.connection.io.fibers import Interrupted, in_trio, take_turn
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.rewriter import Rewriter
from egress_proxy.connection.requests import Requests
from egress_proxy.connection.routing.claims import TlsQuestion, respect_opaque_claim
from egress_proxy.connection.routing.withdrawal import Review
from egress_proxy.connection.upstream.lease import Lease
from egress_proxy.connection.upstream.pool import PoolKey
from egress_proxy.model.alias import Protocol
from egress_proxy.model.callers import Caller, Scope
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.route import Route, Wire

HOLD = 5.0  # seconds to wait for a Pod to own an address; a kubelet takes one or two to publish it
GRACE = 1.0  # seconds past --connect-timeout, so that Failover, which keeps to that, can name each cause
_NOT_READY = "the remote was not ready within --connect-timeout"


class Connection(BaseConnection):
    async def _story(self) -> Outcome | None:
        steps, client, detector, record = self._steps, self._client, self._detector, self._record
        router = steps.router

        # Who is calling, and for which alias?
        scope = await self._identify() if router.identifies else None
        changes = router.changes
        if not await self._detect(scope):
            return None
        route = self._take(router.route(scope, detector.name, self._port, detector.wire))
        target = route.target
        requests = self._requests = Requests(steps, route, record, detector, self._port)
        opened = target.tls and detector.wire is Wire.TLS
        is_postgresql = protocol.is_postgresql(detector, route)
        if target.tls:
            protocol.check_origination(detector)
        if opened:
            leaf = steps.leaves.held(route.alias) or await self._await_leaf(route)

        # The remote: from the pool, or dialled and verified.
        self._allow_to_connect(route)
        offer = protocol.offer(detector) if target.tls else []
        lease = self._lease = self._lease or self._new_lease(route)
        key, remote = None, lease.socket  # a Tunnel may have dialled already
        if protocol.may_pool(detector, route, opened):
            caller = record.caller_namespace or client.address
            key = PoolKey(caller, lease.target, (route.alias, self._port, opened, *offer))
            routed = partial(router.still_routes, scope, detector.name, self._port, detector.wire, route)
            remote = remote or await lease.take(steps.pool, key, client)
        elif self._question and (upstream := self._question.take(lease.target)):
            remote = lease.adopt(upstream)
        remote = remote or await lease.connect(
            offer, detector.asked_for_tls or (is_postgresql and target.tls)
        )
        if route.fallbacks:
            self._follow(lease)
        agreed = protocol.agreement(offer, lease.alpn) if offer else None
        if router.changes != changes:  # while the client was opening, or we were connecting
            self.reconsider(Review(router))
            if self._fiber.cancelled:
                raise Interrupted

        # The client's handshake comes only now, because our leaf vouches for the remote.
        if opened:
            self._allow(steps.hello_timeout, "the client's handshake took longer than --hello-timeout")
            detector.wire = Wire.RAW  # an alert in the clear would no longer be understood
            await accept(client, leaf.context(agreed), bytes(detector.data))
        else:
            client.early = bytes(detector.data)
        detector.data.clear()

        # Relay to the end, and keep the remote if it can serve again.
        rewriter = None
        if not is_postgresql and protocol.is_http(detector, route, self._port, opened, agreed):
            rewriter = requests.read(opened, agreed, bool(key), lease.trial)
        record.protocol = "postgresql" if is_postgresql else protocol.protocol_name(detector, rewriter)
        requests.hold_to_alias(edited=router.changes != changes)
        outcome = await self._relay(remote, rewriter, is_postgresql and detector.wire is Wire.TLS)
        while not outcome and isinstance(rewriter, Http1):
            if key and lease.trial and not (lease.trial.sent or remote.received or client.ended):
                lease.give_back(steps.pool, key, routed, None, False)  # it may yet serve another
            if requests.moved_to and rewriter.ready_to_move:
                key, remote = None, await self._move(requests, requests.moved_to, rewriter, offer)
            else:
                assert isinstance(rewriter, PooledHttp1)
                remote = await self._redial(lease, rewriter, offer)
            outcome = await self._relay(remote, rewriter)
        if key and isinstance(rewriter, PooledHttp1) and rewriter.reusable:
            lease.give_back(steps.pool, key, routed, rewriter.remote_timeout, rewriter.private)
        return outcome

    async def _detect(self, scope: Scope | None) -> bool:
        """False for a probe. A client that will be refused is heard too, so as to be told in its protocol."""
        router, detector = self._steps.router, self._detector
        self._allow_to_open()
        unknown = router.identifies and not scope
        claimed = None if unknown else router.claimed(scope, self._port)
        if not await detector.read(self._port, claimed, self._claimant_has_tls if claimed else None):
            return False
        if detector.wire is Wire.TLS:
            self._record.sni = detector.name
        if unknown or self._permit.over:
            raise self._not_admitted()
        if claimed is Protocol.OPAQUE:
            respect_opaque_claim(router, scope, self._port, detector)
        return True

    @in_trio
    async def _await_leaf(self, route: Route) -> Leaf:
        self._allow(self._steps.connect_timeout, "no leaf within --connect-timeout", Result.NO_CERTIFICATE)
        leaf = await self._steps.leaves.get(route.alias)
        await take_turn()
        return leaf

    def _allow_to_open(self) -> None:
        if not (over := self._permit.over):
            self._allow(self._steps.hello_timeout, "no opening within --hello-timeout")
        elif self._permit.worth_telling:
            self._allow(refuse.LINGER, over, Result.OVER_LIMIT)
        else:
            raise self._not_admitted()

    def _allow_to_connect(self, route: Route, fail_over: bool = True) -> None:
        seconds, proxy, otherwise = self._steps.connect_timeout, self._steps.connector.proxy, _NOT_READY
        if proxy and proxy.carries(route.target.host):
            otherwise += f", through the upstream proxy {proxy}"
        self._allow(seconds + GRACE if route.fallbacks and fail_over else seconds, otherwise)

    def _take(self, route: Route) -> Route:
        record, self._route = self._record, route
        record.alias, record.mode, record.remote = route.label, route.mode, route.remote
        return route

    def _new_lease(self, route: Route) -> Lease:
        steps = self._steps
        return Lease(steps.connector, steps.failover, route, self._record, steps.totals.remotes)

    def _relay(
        self, remote: Socket, rewriter: Rewriter | None, postgresql_tls: bool = False
    ) -> Awaitable[Outcome | None]:
        del self._steps.deadlines.at[self._fiber]
        self._relayed = True
        outdated = bool(self._requests and self._requests.outdated)
        return self._steps.relay.carry(self._client, remote, rewriter, postgresql_tls, outdated)

    def _follow(self, lease: Lease) -> None:
        """Whichever of the targets answered is this connection's remote from here on."""
        if self._route and self._requests and (target := lease.target) != self._route.target:
            self._requests.fall_back(self._take(replace(self._route, target=target)))

    async def _redial(self, lease: Lease, http: PooledHttp1, offer: list[str]) -> Socket:
        """In place of a connection from the pool that failed, or that the request may not use."""
        is_repeat = bool(lease.trial and lease.trial.sent)
        self._check_awaited(is_repeat)
        self._relayed, self._detector.wire = False, Wire.HTTP  # a failure is told as any other in connecting
        if self._route:
            self._allow_to_connect(self._route, http.may_fall_back)
        remote = await lease.replace([name for name in offer if name != "h2"], http.may_fall_back)
        self._check_awaited(is_repeat)
        self._follow(lease)
        remote.write(http.start_over())
        return remote

    async def _move(self, requests: Requests, route: Route, http: Http1, offer: list[str]) -> Socket:
        """The alias has another remote now, and a kept-alive client has sent its next request."""
        received = self.record.bytes_down  # one count for the client's connection
        if self._lease:
            self._lease.close(close_notify=True)
        self._relayed, self._detector.wire = False, Wire.HTTP
        self._allow_to_connect(self._take(route))
        lease = self._lease = self._new_lease(route)
        remote = await lease.connect([name for name in offer if name != "h2"])
        remote.received += received
        http.start_over()
        requests.arrive(self._take(replace(route, target=lease.target)))
        return remote

    def _check_awaited(self, is_repeat: bool) -> None:
        if is_repeat and not self._client.is_open():
            raise Refusal(Result.RESET, "a request had no answer: the client closed first")

    async def _claimant_has_tls(self) -> bool:
        claim = self._steps.router.sole_claim(self._caller.scope if self._caller else None, self._port)
        if not claim or self._permit.over:
            return True
        if claim.fallbacks:
            claim = replace(claim, target=self._steps.failover.first((claim.target, *claim.fallbacks)))
        self._question = TlsQuestion(self._steps.connector, claim)
        return await self._question.answer()

    async def _identify(self) -> Scope | None:
        router, record = self._steps.router, self._record
        caller = router.caller_at(record.caller_address)
        if not caller and router.facts.has_pods and not self._permit.over:
            caller = await self._await_caller()
            await take_turn()
        if not caller:
            return None
        self._caller, namespace = caller, caller.scope.namespace
        record.caller_namespace, record.caller_pod = namespace, caller.pod
        self._permit.count_for(namespace, router.max_connections(namespace))
        if self._permit.over:
            self._client.tenant.connections.pop(self, None)
        return caller.scope

    @in_trio
    async def _await_caller(self) -> Caller | None:
        """Until now the connection was no tenant's."""
        client = self._client
        with trio.move_on_after(HOLD):
            caller = await self._steps.router.await_caller(client.address)
            client.tenant.connections.pop(self, None)
            client.tenant = self._fiber.tenant = client.poller.turns.tenant(caller.scope.namespace)
            if not self._permit.over:
                client.tenant.connections[self] = None
            return caller
        return None
