"""Makes connections to the API server as kubectl does."""

import socket
import ssl

from urllib3 import HTTPSConnectionPool, PoolManager
from urllib3.connection import HTTPSConnection
from urllib3.util.ssl_ import create_urllib3_context, resolve_cert_reqs

# Load balancers forget an idle connection in silence, some after four minutes. 30 s is client-go's.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in _KEEPALIVE.items()
        if hasattr(socket, name)  # the first is Linux's name, and the second macOS's
    ),
]


class _Connection(HTTPSConnection):
    def connect(self) -> None:
        """Verifies chain and name, but not the profile of RFC 5280, which many clusters' CAs break.

        The context is not shared, since urllib3 loads the CA and the client's key into it on each connect.
        """
        self.ssl_context = create_urllib3_context(
            cert_reqs=resolve_cert_reqs(self.cert_reqs), verify_flags=ssl.VERIFY_X509_PARTIAL_CHAIN
        )
        if not (self.ca_certs or self.ca_cert_data):
            self.ssl_context.load_default_certs()
        super().connect()


class _Pool(HTTPSConnectionPool):
    ConnectionCls = _Connection


def configure(pools: PoolManager) -> None:
    pools.connection_pool_kw["socket_options"] = _SOCKET_OPTIONS
    if pools.pool_classes_by_scheme["https"] is HTTPSConnectionPool:  # SOCKS has a class of its own
        pools.pool_classes_by_scheme = {**pools.pool_classes_by_scheme, "https": _Pool}
