"""`auth: oauth2` and `auth: google`: the request leaves with a token that the ramp has fetched."""

from functools import partial

from egress_proxy.connection.http.codec.message import FixedFields, Response
from egress_proxy.connection.http.exchange import Exchange, Retry, Wait
from egress_proxy.connection.http.filters.keys.base import Hosts, KeyFilter, set_fields
from egress_proxy.connection.http.screen import Keys
from egress_proxy.connection.io.fibers import in_trio, take_turn
from egress_proxy.connection.tokens.cache import Tokens
from egress_proxy.connection.tokens.grants import Grant


class _Bearer(FixedFields):
    def __init__(self, grant: Grant, token: bytes) -> None:
        super().__init__([(b"Authorization", b"Bearer " + token)])
        self.token, self.keys = token, Keys(grant.credentials.watched([(b"access_token", token)]))


class BearerToken(KeyFilter):
    retries = True
    _bearer: _Bearer | None = None

    def __init__(self, grant: Grant, hosts: Hosts, tokens: Tokens) -> None:
        super().__init__(grant.credentials, hosts)
        self._grant, self._tokens = grant, tokens

    def on_request(self, exchange: Exchange) -> Wait | None:
        self.admit(exchange)
        if token := self._tokens.at_hand(self._grant):
            self._send_with(exchange, token.value)
            return None
        return Wait(partial(self._await_token, exchange))

    async def _await_token(self, exchange: Exchange) -> None:
        token = await in_trio(self._tokens.get)(self._grant)
        await take_turn()
        self._send_with(exchange, token.value)

    def _send_with(self, exchange: Exchange, token: bytes) -> None:
        if not self._bearer or self._bearer.token != token:
            self._bearer = _Bearer(self._grant, token)
        set_fields(exchange, self._bearer)
        exchange.keys = self._bearer.keys

    def on_response(self, exchange: Exchange, response: Response) -> Retry | None:
        if response.status == 401 and isinstance(sent := exchange.credentials, _Bearer):
            if self._tokens.reject(self._grant, sent.token) and not exchange.sent:
                return Retry()
        return None
