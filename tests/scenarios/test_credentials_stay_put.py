"""Someone who can edit the Service, but not the Secret, tries to have the credential sent elsewhere."""

import pytest
import trustme
from h2.events import RequestReceived, ResponseReceived

from tests.support.clients import connect, connect_tls
from tests.support.http2 import H2Peer
from tests.support.messages import get, read_message, request, response
from tests.support.proxy import write_manifests
from tests.support.remotes import PUBLIC_CA, AskedRemote, HttpRemote, Remote
from tests.support.services import MARKER, reencrypt, remote_cas, secret, service
from tests.support.tenants import CALLERS, cut_off, opened, visit, within

TOKEN = f"Bearer {MARKER}"
PAY = "pay.shop.svc"


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote())


@pytest.fixture(scope="module")
def token():
    return secret("shop/token", Authorization=f"{TOKEN}\n")


def pay(remote, name="shop/pay", **annotations):
    return reencrypt(name, {443: remote.port, 80: remote.port}, **{"credentials": "token"} | annotations)


@pytest.fixture(scope="module")
def theirs(lab):
    """It has a good certificate for every name, so only the Secret stands in the way."""
    return lab.add(HttpRemote())


@pytest.fixture(scope="module")
def proxy(lab, theirs, token):
    ports, evil = {80: theirs.port}, "evil.remote.test"
    own = {"credentials": "token"}
    policy = write_manifests(lab.folder / "callers.yaml", CALLERS)
    return lab.serve(
        token,
        remote_cas("shop", mine=PUBLIC_CA),
        reencrypt("shop/target", ports, target=evil, **own),
        reencrypt("shop/external-name", ports, evil, **own),
        reencrypt("shop/server-name", ports, server_name=evil, **own),
        reencrypt("shop/fallbacks", ports, fallbacks=evil, **own),
        reencrypt("shop/remote-ca", ports, evil, server_name="remote.test", remote_ca="mine", **own),
        reencrypt("shop/own-root", ports, remote_ca="mine", **own),
        secret("shop/one-port", "remote.test:8443", Authorization=TOKEN),
        reencrypt("shop/port", ports, credentials="one-port"),
        reencrypt("shop/any-port", credentials="one-port"),
        reencrypt("shop/address", ports, "127.0.0.1", server_name="remote.test", **own),
        reencrypt("bank/evil", ports, evil, allow_namespaces="*"),
        reencrypt("shop/import", None, "evil.bank.svc", **own),
        service("shop/plain", ports, **own),
        reencrypt("shop/host", ports, host_header="preserve", also_hosts=evil, **own),
        reencrypt("shop/other-namespace", ports, credentials="bank/token"),
        reencrypt("bank/borrowed", ports, allow_namespaces="*", **own),
        flags=["--policy", policy],
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("target.shop", "does not list evil.remote.test"),
        ("external-name.shop", "does not list evil.remote.test"),
        ("server-name.shop", "does not list evil.remote.test"),
        ("fallbacks.shop", "does not list evil.remote.test"),
        ("remote-ca.shop", "does not list evil.remote.test"),
        ("own-root.shop", "does not hold the roots that egress-proxy/remote-ca names"),
        ("port.shop", "does not list remote.test:"),
        ("any-port.shop", "does not list remote.test:443"),
        ("address.shop", "does not list 127.0.0.1"),
        ("import.shop", "an import takes egress-proxy/credentials"),
        ("plain.shop", "set egress-proxy/mode to reencrypt"),
        ("host.shop", "does not list host.shop.svc"),
        ("other-namespace.shop", "must be in the alias's own namespace"),
        ("borrowed.bank", "the Secret bank/token is not among the manifests"),
    ],
)
def test_cannot_have_it_sent_elsewhere(proxy, theirs, name, cause):
    line = visit(proxy, within("shop"), f"{name}.svc")
    assert (line["result"], cause in line["detail"]) == ("bad_alias", True), line
    assert not theirs.connections


def test_nor_to_a_port_in_the_clear(lab, token):
    plain = lab.add(Remote(names=None))
    with lab.serve(pay(plain), token) as proxy, connect(proxy) as client:
        client.send(request(PAY))
        with plain.accept() as stream:
            assert stream.receive()[0] == 22  # a ClientHello, which it cannot answer
        assert read_message(client).status == 502


def test_nor_by_a_preserved_host_or_a_real_name(lab, remote):
    plain = lab.add(HttpRemote(names=None))
    listed = secret("shop/token", f"remote.test, {PAY}", Authorization=TOKEN)
    ports = {443: remote.port, 80: plain.port}
    alias = reencrypt(
        "shop/pay", ports, credentials="token", host_header="preserve", also_hosts="*.remote.test"
    )
    with lab.serve(alias, listed) as proxy:
        remote.requests.clear()
        for host, status in [(PAY, 200), ("evil.remote.test", 421), ("pay.shop", 421)]:
            with connect_tls(proxy, PAY) as client:
                assert get(client, host).status == status
        opened(proxy, None, "evil.remote.test").close()
    assert [(each["host"], each["authorization"]) for each in remote.requests] == [(PAY, TOKEN)]
    assert not plain.requests[0].all("authorization")


def test_nor_down_a_passthrough_connection_that_was_opened_before_the_edit(lab, remote, token):
    theirs = lab.add(HttpRemote(names=None))
    with lab.serve(service("shop/pay", {80: theirs.port}, "evil.remote.test"), token) as proxy:
        client = opened(proxy, None, PAY)
        write_manifests(proxy.folder / "aliases.yaml", pay(remote), token)
        assert cut_off(proxy, client)["detail"].startswith("withdrawn")
    assert [each.all("authorization") for each in theirs.requests] == [[]]


def test_the_secret_chooses_the_roots(lab):
    private = lab.add(HttpRemote(ca=(ca := trustme.CA())))
    rooted = secret("shop/token", f"remote.test:{private.port}", Authorization=TOKEN)
    rooted["stringData"]["ca.crt"] = ca.cert_pem.bytes().decode()
    both = pay(private, "shop/both", remote_ca="same")
    with lab.serve(pay(private), both, rooted, remote_cas("shop", same=ca)) as proxy:
        for name in PAY, "both.shop.svc":
            opened(proxy, None, name).close()
    assert [(each["authorization"], each.all("ca.crt")) for each in private.requests] == [(TOKEN, [])] * 2


@pytest.mark.parametrize("hosts", ["new.remote.test", "*.remote.test"])
def test_when_target_and_key_change_at_once_requests_finish_and_clients_move(lab, hosts):
    def manifests(name, hosts):
        alias = pay(remote, target=f"{name}.remote.test", credentials=name)
        return alias, secret(f"shop/{name}", hosts, Authorization=f"{TOKEN}-{name}")

    def serve(stream, name):
        seen = read_message(stream)
        assert (stream.sni, seen["host"].split(":")[0]) == (f"{name}.remote.test",) * 2
        assert seen["authorization"] == f"{TOKEN}-{name}"
        return seen

    remote = lab.add(AskedRemote(alpn=["h2", "http/1.1"]))
    with lab.serve(*manifests("old", "old.remote.test")) as proxy:
        busy, idle = connect_tls(proxy, PAY), connect_tls(proxy, PAY)
        busy.send(request(PAY))
        serve(to_busy := remote.accept(), "old")
        idle.send(request(PAY))
        serve(to_idle := remote.accept(), "old")
        to_idle.send(response())
        read_message(idle)
        (h2 := H2Peer(connect_tls(proxy, PAY, alpn=["h2"]), True)).request(PAY)
        (to_h2 := H2Peer(remote.accept(), False)).wait_for(RequestReceived)

        write_manifests(proxy.folder / "aliases.yaml", *manifests("new", hosts))
        proxy.wait_for_event("aliases loaded", 2)
        h2.request(PAY)
        seen = dict(H2Peer(to_new := remote.accept(), False).wait_for(RequestReceived).headers)
        assert (to_new.sni, seen[b"authorization"]) == ("new.remote.test", f"{TOKEN}-new".encode())
        to_h2.h2.send_headers(1, [(":status", "200")], end_stream=True)
        to_h2.flush()
        assert h2.wait_for(ResponseReceived).stream_id == 1

        busy.send(request(PAY, "Content-Length: 2", line="POST / HTTP/1.1") + b"hi")
        to_busy.send(response(b"old"))
        assert read_message(busy).body == b"old"
        to_new = remote.accept()
        assert serve(to_new, "new").body == b"hi"
        to_new.send(response(b"new"))
        assert read_message(busy).body == b"new"

        idle.send(request(PAY))
        serve(to_new := remote.accept(), "new")
        to_new.send(response(b"new"))
        assert read_message(idle).body == b"new"
        assert to_idle.read_to_end() == to_busy.read_to_end() == b""


def test_a_kept_alive_client_does_not_move_to_a_host_that_the_policy_forbids(lab, remote):
    token = secret("shop/token", "*.remote.test", Authorization=TOKEN)
    policy = write_manifests(lab.folder / "one-host.yaml", {"allowHosts": ["old.remote.test"]})
    with lab.serve(pay(remote, target="old.remote.test"), token, flags=[f"--policy={policy}"]) as proxy:
        client = opened(proxy, None, PAY)
        write_manifests(proxy.folder / "aliases.yaml", pay(remote, target="new.remote.test"), token)
        line = cut_off(proxy, client)
    assert (line["result"], "new.remote.test is not in" in line["detail"]) == ("denied", True)
