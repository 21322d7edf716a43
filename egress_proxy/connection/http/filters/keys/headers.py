"""`auth: headers`: the Secret's keys are the names of headers."""

from egress_proxy.connection.http.codec.message import FixedFields
from egress_proxy.connection.http.exchange import Exchange
from egress_proxy.connection.http.filters.keys.base import Hosts, KeyFilter, set_fields
from egress_proxy.model.secrets.credentials import Credentials


class HeaderKeys(KeyFilter):
    def __init__(self, credentials: Credentials, hosts: Hosts) -> None:
        super().__init__(credentials, hosts)
        self._fields = FixedFields(credentials.values)

    def on_request(self, exchange: Exchange) -> None:
        self.admit(exchange)
        set_fields(exchange, self._fields)
