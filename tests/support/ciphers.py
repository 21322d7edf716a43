"""The proxy's own TLS sessions, joined in memory."""

import ssl
from functools import cache

import trustme

from egress_proxy.connection.cipher import Cipher


@cache
def contexts():
    """A client's and a server's."""
    ca = trustme.CA()
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.configure_trust(client)
    ca.issue_cert("remote.test").configure_cert(server)
    return client, server


def session():
    """The client's end and the server's, after their handshake."""
    client, server = Cipher(contexts()[0], "remote.test"), Cipher(contexts()[1])
    for _ in range(2):
        client.handshake(server.owed)
        server.handshake(client.owed)
    assert client.established and server.established
    client.unseal(server.owed)  # the session tickets
    client.owed = server.owed = b""
    return client, server
