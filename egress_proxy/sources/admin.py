"""Reads a page of a ramp's admin port: directly, or through the API server. Each raises ApiError."""

import socket
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from egress_proxy.model.names import Endpoint
from egress_proxy.sources.cluster.api import TIMEOUT, Api, ApiError


def get(admin: Endpoint, path: str, connected: socket.socket | None = None) -> bytes:
    with closing(HTTPConnection(admin.host or "127.0.0.1", admin.port, timeout=TIMEOUT)) as connection:
        connection.sock = connected
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            body = response.read()
        except (OSError, HTTPException) as error:
            raise ApiError(0, ascii(str(error))[1:-1]) from None
    if response.status != 200:
        raise ApiError(response.status, ascii(body[:300].decode(errors="replace").strip()))
    return body


def get_through(api: Api, namespace: str, pod: str, port: int, path: str) -> bytes:
    """A forwarded port comes from the Pod's own loopback, which needs no token and no NetworkPolicy."""
    return get(Endpoint("localhost", port), path, api.forward_port(namespace, pod, port))
