"""What a claimed port changes for a client whose first bytes look like something that we know."""

from egress_proxy.connection.downstream.detect import Opening
from egress_proxy.connection.io.fibers import move_on_after
from egress_proxy.connection.routing.router import Router
from egress_proxy.connection.upstream.connect import Connector, Upstream
from egress_proxy.connection.upstream.postgresql import NoTls
from egress_proxy.model import postgresql
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.callers import Scope
from egress_proxy.model.results import Refusal
from egress_proxy.model.routing.route import Route, Wire
from egress_proxy.model.routing.target import Target

PATIENCE = 2.0  # seconds that a claimant's remote may hold up a client which might want another alias


def respect_opaque_claim(router: Router, scope: Scope | None, port: int, opening: Opening) -> None:
    """Where the owner says that a port is opaque, cleartext that names no alias is the owner's."""
    if opening.wire not in (Wire.HTTP, Wire.POSTGRESQL) or postgresql.is_cancel(opening.data):
        return
    claim = _find(router, scope, None, port)
    named = opening.name and _find(router, scope, opening.name, port)
    if claim and claim.protocol is Protocol.OPAQUE and not named:
        opening.wire, opening.name = Wire.RAW, None


def _find(router: Router, scope: Scope | None, name: str | None, port: int) -> Route | None:
    try:
        return router.route(scope, name, port, Wire.HTTP)
    except Refusal:
        return None


class TlsProbe:
    """PostgreSQL's clients ask for TLS before they name a server, and most do not go on after a false yes.

    So where only one server can be meant, it is asked first.
    """

    def __init__(self, connector: Connector, claim: Route) -> None:
        self._connector, self._target = connector, claim.target
        self._upstream: Upstream | None = None

    async def answer(self) -> bool:
        with move_on_after(PATIENCE):
            try:
                self._upstream = await self._connector.connect(self._target, postgresql=True)
            except Refusal as refusal:
                return not isinstance(refusal, NoTls)
        return True

    def take(self, target: Target | None) -> Upstream | None:
        """The connection that said yes, if it leads to `target`. Otherwise that is closed."""
        upstream, self._upstream = self._upstream, None
        if upstream and target != self._target:
            upstream.socket.close()
            return None
        return upstream
