"""What TLS itself can do in the middle of a re-encrypted connection."""

import re
import subprocess

import pytest

from tests.support.clients import connect_tls, roots
from tests.support.programs import need
from tests.support.remotes import Remote
from tests.support.services import reencrypt
from tests.support.waiting import PATIENCE

NAME = "opaque.shop.svc"


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(Remote())


@pytest.fixture(scope="module")
def proxy(lab, remote):
    return lab.serve(reencrypt("shop/opaque", {443: remote.port}, app_protocol="opaque"))


def s_client(proxy, *flags):
    """It takes a line that holds one capital letter as a command, and says on stderr that it did."""
    host, port = proxy.address(443)
    command = [need("openssl"), "s_client", "-connect", f"{host}:{port}", "-servername", NAME, *flags]
    command += ["-CAfile", roots(proxy), "-verify_return_error", "-quiet", "-no_ign_eof"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(["timeout", str(PATIENCE), *command], bufsize=0, **pipes)


def test_a_client_may_change_its_keys_and_ask_for_ours(proxy, remote):
    with s_client(proxy, "-tls1_3") as client, remote.accept() as server:
        client.stdin.write(b"K\n")
        assert b"KEYUPDATE\n" in iter(client.stderr.readline, b"")
        client.stdin.write(b"up\n")
        assert server.read(3) == b"up\n"
        server.send(b"down\n")
        assert client.stdout.readline() == b"down\n"


def test_renegotiation_is_declined_with_an_alert(proxy, remote):
    with s_client(proxy, "-tls1_2") as client, remote.accept():
        client.stdin.write(b"R\n")
        assert b"no renegotiation" in client.stderr.read()


@pytest.mark.parametrize("who", ["client", "remote"])
def test_a_damaged_record_resets_the_other_side(proxy, remote, who):
    with connect_tls(proxy, NAME) as client, remote.accept() as server:
        writer, reader = (client, server) if who == "client" else (server, client)
        writer.send(b"good")
        assert reader.read(4) == b"good"
        writer.socket.sendall(b"\x17\3\3\0\x20" + bytes(32))
        with pytest.raises(ConnectionResetError):
            reader.receive()
        assert re.match(f"the {who} aborted: .*record", proxy.logged(client)["detail"])
