"""`auth: query`: the Secret's keys are the names of parameters. The query's other bytes stay as they are."""

import re
from urllib.parse import quote_from_bytes

from egress_proxy.connection.http.codec.message import FieldNames, Response
from egress_proxy.connection.http.codec.syntax import bad_request
from egress_proxy.connection.http.exchange import Exchange
from egress_proxy.connection.http.filters.keys.base import Hosts, KeyFilter
from egress_proxy.model.secrets.credentials import Credentials

_WITH_URLS = FieldNames(
    b"location content-location operation-location azure-asyncoperation link refresh".split()
)
_QUERY = re.compile(rb"""\?([^#\s<>"]*+)""")


class QueryKeys(KeyFilter):
    def __init__(self, credentials: Credentials, hosts: Hosts) -> None:
        super().__init__(credentials, hosts)
        self._ours = [
            name + b"=" + quote_from_bytes(value, safe="").encode() for name, value in credentials.values
        ]
        # Servers decode names, some ignore case, and PHP reads `key[]` as `key` and a dot as an underscore.
        names = b"|".join(b"".join(map(_any_spelling, name)) for name, _ in credentials.values)
        self._is_ours = re.compile(rb"(?:%s)(?:[=\[]|%%5b|\Z)" % names, re.I).match

    def on_request(self, exchange: Exchange) -> None:
        self.admit(exchange)
        target, mark, fragment = exchange.request.path.partition(b"#")
        path, _, query = target.partition(b"?")
        if path == b"*":
            raise bad_request("a request for * has no query to take the alias's key")
        exchange.request.set_path(path + b"?" + b"&".join(self._others(query) + self._ours) + mark + fragment)

    def _others(self, query: bytes) -> list[bytes]:
        return [parameter for parameter in query.split(b"&") if not self._is_ours(parameter)] if query else []

    def on_response(self, exchange: Exchange, response: Response) -> None:
        """A redirect or a next page often repeats the query. The request that follows gets the key anew."""
        if not _WITH_URLS.isdisjoint(response.noted):
            response.edit(_WITH_URLS, lambda _, value: _QUERY.sub(self._without_ours, value))

    def _without_ours(self, found: re.Match[bytes]) -> bytes:
        others = self._others(found[1])
        return b"?" + b"&".join(others) if others or not found[1] else b""


def _any_spelling(byte: int) -> bytes:
    alike = b"._" if byte in b"._" else {*bytes([byte]).lower(), *bytes([byte]).upper()}
    return b"(?:%s)" % b"|".join(rb"\x%02x|%%%02x" % (each, each) for each in sorted(alike))
