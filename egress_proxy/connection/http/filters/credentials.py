"""Puts an alias's credentials in each request."""

from egress_proxy.connection.http.codec.message import FieldNames, FixedFields
from egress_proxy.connection.http.codec.syntax import bad_request, host_in
from egress_proxy.connection.http.exchange import Exchange, Filter, Reply
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.connection.http.screen import Keys
from egress_proxy.model.names import covers
from egress_proxy.model.results import Result
from egress_proxy.model.secrets.credentials import ECHOES, ECHOING, Credentials
from egress_proxy.model.secrets.secret import SecretId

_HOP_BY_HOP = FieldNames([b"connection", b"proxy-connection"])


class HeaderKeys(Filter):
    def __init__(self, credentials: Credentials, hosts: frozenset[str] | None) -> None:
        """`hosts` are those that a request may name, where it is the client that chooses."""
        self._fields, self._keys = FixedFields(credentials.headers), Keys(credentials.watched())
        self._hosts = hosts

    def on_request(self, exchange: Exchange) -> Reply | None:
        request = exchange.request
        if request.method.upper() in ECHOING:
            return Reply(Result.DENIED, str(ECHOES), status=403, reason=ECHOES)
        if self._hosts is not None and not covers(self._hosts, host_in(request.host or b"")):
            return bad_request("the alias's credentials may not go to the request's host", 421).outcome
        request.edit(_HOP_BY_HOP, self._spare_ours)
        request.set(self._fields)
        exchange.credentials, exchange.keys = self._fields, self._keys
        return None

    def _spare_ours(self, _: bytes, value: bytes) -> bytes | None:
        """No hop may be told to strip our fields."""
        items = [item.strip() for item in value.split(b",")]
        kept = [item for item in items if item.lower() != b"host" and not self._fields.has_name(item)]
        return value if kept == items else b", ".join(kept) or None


def make(site: Site) -> Filter | None:
    route, shared = site.route, site.shared
    if not route.credentials:
        return None
    secret = shared.facts.secrets[
        SecretId(route.effective_alias.id.namespace, route.effective_alias.credentials or "")
    ]
    key = (
        route.credentials,
        secret.patterns(route.target.port) if route.effective_alias.preserve_host else None,
    )
    if key not in shared.prepared:
        shared.prepared[key] = HeaderKeys(*key)
    made: Filter = shared.prepared[key]
    return made
