"""A remote, as one alias reaches it."""

from typing import NamedTuple

from egress_proxy.model.names import AliasId, join_host_port
from egress_proxy.model.secrets.secret import ClientCert


class Target(NamedTuple):
    """All that makes one remote connection unlike another. What is remembered of a remote is keyed by it."""

    owner: AliasId  # the alias that names the remote
    host: str
    port: int
    server_name: str
    tls: bool = False  # the ramp originates it
    roots: bytes | None = None  # in place of the usual ones
    legacy_tls: bool = False
    client_cert: ClientCert | None = None

    @property
    def authority(self) -> str:
        """The remote's own Host."""
        return join_host_port(self.server_name, self.port, 443 if self.tls else 80)
