import ssl

import pytest
import trustme

from egress_proxy.connection import records
from egress_proxy.connection.buffers import CHUNK
from egress_proxy.connection.cipher import Cipher
from egress_proxy.connection.compiled import Records

GARBAGE = b"\x17\3\3\0\x20" + bytes(range(256)) * 100


@pytest.fixture(scope="module")
def contexts():
    ca = trustme.CA()
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.configure_trust(client)
    ca.issue_cert("remote.test").configure_cert(server)
    return client, server


def connect(contexts):
    client, server = Cipher(contexts[0], "remote.test"), Cipher(contexts[1])
    for _ in range(2):
        client.handshake(server.owed)
        server.handshake(client.owed)
    assert client.established and server.established
    return client, server


def left_behind():
    return records.incoming.pending + records.outgoing.pending + len(Records().written())


def test_garbage_for_a_handshake_leaves_nothing_behind(contexts):
    server = Cipher(contexts[1])
    server.handshake(GARBAGE)
    assert server.error and not left_behind()


@pytest.mark.parametrize("closes", [False, True], ids=["mid-stream", "after close_notify"])
def test_garbage_leaves_nothing_for_another_connection(contexts, closes):
    (client, server), (other_client, other_server) = connect(contexts), connect(contexts)
    mine = other_client.seal(b"mine")
    data = client.seal(b"good") + (client.close_notify() if closes else b"") + GARBAGE
    assert server.unseal(data) == b"good"
    assert (server.closed, bool(server.error), left_behind()) == (closes, not closes, 0)
    # OpenSSL's error queue is shared too, and is consulted on half a record.
    assert (other_server.unseal(mine[:9]), other_server.error) == (b"", None)
    assert other_server.unseal(mine[9:]) == b"mine"


def test_sealing_after_our_close_notify_fails_and_leaves_nothing_behind(contexts):
    client, _ = connect(contexts)
    client.close_notify()
    with pytest.raises(ssl.SSLError, match="shutdown"):
        client.seal(b"late")
    assert not left_behind()


@pytest.mark.parametrize("size", [999, CHUNK])
def test_unfinished_records_of_two_connections_do_not_mix(contexts, size):
    plain = [b"a" * 3 * CHUNK, b"b" * 3 * CHUNK]
    flows = [(server, client.seal(text), []) for text in plain for client, server in [connect(contexts)]]
    for at in range(0, 4 * CHUNK, size):
        for server, sealed, received in flows:
            received.append(bytes(server.unseal(sealed[at : at + size])))
    assert [b"".join(received) for _, _, received in flows] == plain
