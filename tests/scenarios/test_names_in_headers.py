"""Headers that name the alias or the remote, in both HTTP versions."""

import pytest
from h2 import events

from tests.support.both_ways import both_ways, way_to
from tests.support.clients import connect_tls
from tests.support.http2 import H2Peer
from tests.support.messages import read_message, request, response
from tests.support.remotes import AskedRemote
from tests.support.servers import free_port, start_nginx
from tests.support.services import reencrypt

PAY = "https://pay.shop.svc"
NGINX = """
server {
  listen 127.0.0.1:%(port)d ssl http2;
  location /items { add_header Link "<https://remote.test:%(port)d/last?page=2>; rel=next"; return 200 one; }
  location /last { return 200 two; }
  location /csrf { if ($http_origin != "https://$http_host") { return 403; } return 200; }
  location /dav/ { root %(root)s; dav_methods PUT COPY; }
}
"""
UP = [
    ("origin", PAY, "{remote}"),
    ("origin", "HTTPS://Pay.Shop.svc.cluster.local.:443", "{remote}"),
    ("referer", f"{PAY}/a?b={PAY}", f"{{remote}}/a?b={PAY}"),
    ("destination", f"{PAY}/b", "{remote}/b"),
    ("origin", "null", None),
    ("origin", "http://pay.shop.svc", None),
    ("origin", f"{PAY}:8443", None),
    ("origin", f"{PAY}.other.test", None),
    ("referer", f"{PAY}@other.test/", None),
    ("x-origin", PAY, None),
]
DOWN = [
    (
        "link",
        '<{remote}/2>; rel="next", <{remote}/9>; rel=last',
        f'<{PAY}/2>; rel="next", <{PAY}/9>; rel=last',
    ),
    ("link", '</a>; title="see \\"<{remote}/x>", <https://remote.test.other.test/>', None),
    ("content-location", "{remote}/a", f"{PAY}/a"),
    ("operation-location", "{remote}/jobs/1?v=2", f"{PAY}/jobs/1?v=2"),
    ("azure-asyncoperation", "{remote}/operations/1?v=2", f"{PAY}/operations/1?v=2"),
    ("refresh", "5; URL='{remote}/a'", f"5; URL='{PAY}/a'"),
    ("refresh", "0;url={remote}", f"0;url={PAY}"),
    ("refresh", "5", None),
    ("access-control-allow-origin", "{remote}", PAY),
    ("access-control-allow-origin", "*", None),
    (
        "www-authenticate",
        'Bearer realm="{remote}/token",service="remote.test"',
        f'Bearer realm="{PAY}/token",service="remote.test"',
    ),
    ("www-authenticate", "Basic realm=remote.test", "Basic realm=pay.shop.svc"),
    ("www-authenticate", 'Digest realm="remote.test", nonce="1"', None),
    ("www-authenticate", 'Basic realm="Files on remote.test"', None),
    ("www-authenticate", 'Bearer realm="https://auth.remote.test/token"', None),
]


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(AskedRemote(alpn=["h2", "http/1.1"]))


@pytest.fixture(scope="module")
def nginx(lab):
    (lab.folder / "dav").mkdir()
    return start_nginx(lab, port := free_port(), NGINX % {"port": port, "root": lab.folder})


@pytest.fixture(scope="module")
def proxy(lab, remote, nginx):
    return lab.serve(
        reencrypt("shop/pay", {443: remote.port}),
        reencrypt("shop/signed", {443: remote.port}, host_header="preserve"),
        reencrypt("shop/site", {443: nginx}),
    )


@pytest.fixture(params=["http/1.1", "h2"])
def exchange(proxy, remote, request):
    return lambda *fields, host="pay.shop.svc": play(proxy, remote, request.param, host, *fields)


def play(proxy, remote, version, host, up, down):
    """Sends one field each way, and returns the values that arrive under their names."""
    with connect_tls(proxy, host, alpn=[version]) as near:
        if version == "h2":
            (client := H2Peer(near, client_side=True)).request(host, up)
            server = H2Peer(remote.accept(), client_side=False)
            asked = server.wait_for(events.RequestReceived).headers
            server.h2.send_headers(1, [(":status", "200"), down], end_stream=True)
            server.flush()
            pairs = (asked, up), (client.wait_for(events.ResponseReceived).headers, down)
            return [[v.decode() for key, v in fields if key.decode() == name] for fields, (name, _) in pairs]
        near.send(request(host, f"{up[0].title()}: {up[1]}"))
        asked = read_message(far := remote.accept())
        far.send(response(b"", f"{down[0].title()}: {down[1]}", "Connection: close"))
        return [asked.all(up[0]), read_message(near).all(down[0])]


@pytest.mark.parametrize(("name", "sent", "seen"), UP)
def test_to_the_remote(exchange, remote, name, sent, seen):
    wanted = (seen or sent).format(remote=f"https://remote.test:{remote.port}")
    assert exchange((name, sent), ("x", "y"))[0] == [wanted]


@pytest.mark.parametrize(("name", "sent", "seen"), DOWN)
def test_back(exchange, remote, name, sent, seen):
    sent = sent.format(remote=f"https://remote.test:{remote.port}")
    assert exchange(("x", "y"), (name, sent))[1] == [seen or sent]


def test_pipelined_requests_each_get_their_own_host_back(proxy, remote):
    hosts = ["pay.shop.svc", "pay.shop.svc.cluster.local", "pay.shop.svc:443"]
    with connect_tls(proxy, hosts[0]) as client:
        client.send(b"".join(map(request, hosts)))
        with remote.accept() as server:
            [location] = {f"Location: https://{read_message(server)['host']}/a" for _ in hosts}
            server.send(response(b"", location, status="302 Found") * len(hosts))
            assert [read_message(client)["location"] for _ in hosts] == [f"https://{it}/a" for it in hosts]


def test_preserve_leaves_requests_alone_and_alt_svc_is_dropped(exchange):
    origin = "https://signed.shop.svc"
    assert exchange(("origin", origin), ("alt-svc", 'h3=":443"'), host="signed.shop.svc") == [[origin], []]


@both_ways
def test_requests_pages_through_links(proxy, nginx, direct, monkeypatch):
    way = way_to(proxy, "site.shop.svc", nginx, direct)
    with way.session(monkeypatch) as session:
        url = session.get(f"{way.url}/items").links["next"]["url"]
        assert (url.startswith(way.url), session.get(url).text) == (True, "two")


@both_ways
@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_an_origin_check_and_a_webdav_copy_pass(lab, proxy, nginx, direct, version):
    way, status = way_to(proxy, "site.shop.svc", nginx, direct), (version, "-o/dev/null", "-w%{http_code}")
    assert way.curl(*status, f"-HOrigin: {way.url}", f"{way.url}/csrf").stdout == "200"
    (lab.folder / "dav/a").write_text("text")
    copy = f"dav/b-{direct}{version}"
    assert way.curl(*status, "-XCOPY", f"-HDestination: {way.url}/{copy}", f"{way.url}/dav/a").stdout == "204"
    assert (lab.folder / copy).read_text() == "text"
