"""What holds for every kind of key."""

from functools import partial

from egress_proxy.connection.http.codec.message import FieldNames, FixedFields
from egress_proxy.connection.http.codec.syntax import bad_request, host_in
from egress_proxy.connection.http.exchange import Exchange, Filter
from egress_proxy.connection.http.screen import Keys
from egress_proxy.model.names import covers
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.secrets.credentials import ECHOES, ECHOING, Credentials

Hosts = frozenset[str] | None  # those that a request may name, where it is the client that chooses

_HOP_BY_HOP = FieldNames([b"connection", b"proxy-connection"])


class KeyFilter(Filter):
    def __init__(self, credentials: Credentials, hosts: Hosts) -> None:
        self._hosts, self.keys = hosts, Keys(credentials.watched())

    def admit(self, exchange: Exchange) -> None:
        """Raises Refusal, unless the request may have the key. Its response is then searched for that."""
        request = exchange.request
        if request.method.upper() in ECHOING:
            raise Refusal(Result.DENIED, *ECHOES, status=403)
        if self._hosts is not None and not covers(self._hosts, host_in(request.host or b"")):
            raise bad_request("the alias's credentials may not go to the request's host", 421)
        exchange.keys = self.keys


def set_fields(exchange: Exchange, fields: FixedFields) -> None:
    request = exchange.request
    if not _HOP_BY_HOP.isdisjoint(request.noted):
        request.edit(_HOP_BY_HOP, partial(_spare, fields))
    request.set(fields)
    exchange.credentials = fields


def _spare(fields: FixedFields, _: bytes, value: bytes) -> bytes | None:
    """No hop may be told to strip our fields."""
    items = [item.strip() for item in value.split(b",")]
    kept = [item for item in items if item.lower() != b"host" and not fields.has_name(item)]
    return value if kept == items else b", ".join(kept) or None
