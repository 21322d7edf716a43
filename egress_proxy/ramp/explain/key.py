"""Really fetches an alias's token, or logs in with its password."""

from time import monotonic

from egress_proxy.connection.io.fibers import in_fiber, move_on_after
from egress_proxy.connection.io.messages import Messages
from egress_proxy.connection.tokens.fetch import Fetcher
from egress_proxy.connection.tokens.grants import Grant, Token, grant_of
from egress_proxy.connection.upstream.connect import Connector
from egress_proxy.connection.upstream.postgresql_login import LoginFailed, log_in
from egress_proxy.model import postgresql
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.route import Route
from egress_proxy.model.routing.target import Target
from egress_proxy.model.secrets.credentials import Pair
from egress_proxy.ramp.explain.remote import PATIENCE
from egress_proxy.ramp.explain.steps import Step, doubt, failed

_START_UP = b"\0\3\0\0application_name\0egress-proxy explain\0database\0postgres\0\0"


async def key_step(connector: Connector, route: Route) -> Step | None:
    if grant := grant_of(route):
        try:
            token = await Fetcher(connector, PATIENCE).fetch(grant)
        except Refusal as refusal:
            return failed("token", refusal)
        return Step(
            "token", True, f"{grant.server.authority} gave one, for {token.expires - monotonic():.0f} s"
        )
    if route.login:
        return await in_fiber(connector.dialer.poller, _log_in(connector, route.target, route.login))
    return None


async def _log_in(connector: Connector, target: Target, login: Pair) -> Step:
    try:
        with move_on_after(PATIENCE):
            upstream = await connector.connect(target, postgresql=True)
            try:
                await log_in(Messages(upstream.socket), postgresql.as_user(_START_UP, login[0]), login)
                upstream.socket.write(postgresql.message(b"X", b""))
            finally:
                connector.close(upstream, close_notify=True)
            return Step("login", True, "PostgreSQL let the alias's user in")
        raise Refusal(Result.TIMEOUT, f"PostgreSQL did not answer within {PATIENCE:.0f} s")
    except Refusal as refusal:
        if isinstance(refusal, LoginFailed) and refusal.sqlstate == "28000":  # it may go by the database
            return doubt("login", f"{refusal.reason.cause}, to the database postgres", refusal.reason.cure)
        return failed("login", refusal)


async def stand_in_token(_: Grant, __: bytes | None) -> Token:
    """For the request that is not sent. `key_step` has tried for a real one."""
    return Token(b"not-sent", float("inf"), float("inf"))
