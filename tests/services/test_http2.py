"""HTTP/2 between real programs: curl to nginx, and h2load to nghttpd."""

import subprocess

import pytest
from hyperframe.frame import ContinuationFrame, Frame, GoAwayFrame, HeadersFrame, SettingsFrame

from tests.support.clients import connect, connect_tls, curl
from tests.support.programs import need
from tests.support.remotes import Remote
from tests.support.servers import free_port, start, start_nginx
from tests.support.services import reencrypt, service
from tests.support.waiting import PATIENCE

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + SettingsFrame().serialize()
TABLES = [4096, 64, 0]  # the default, room for one field, and none
NGINX = """
  large_client_header_buffers 4 64k;
  server {
    listen 127.0.0.1:%d ssl http2;
    listen 127.0.0.1:%d http2;
    location / { return 200 "$server_protocol $scheme $http_host $http_cookie$http_x_big"; }
    location /login {
      add_header Set-Cookie "user=1; Domain=remote.test; Path=/";
      return 302 https://remote.test:$server_port/home;
    }
  }
"""


@pytest.fixture(scope="module")
def nginx(lab):
    """Its TLS port, and its h2c port."""
    ports = free_port(), free_port()
    start_nginx(lab, ports[1], NGINX % ports)
    return ports


@pytest.fixture(scope="module")
def proxy(lab, nginx):
    def nghttpd(table):
        flags = "--address=127.0.0.1", "--htdocs=.", f"--header-table-size={table}", "--trailer=x-sum: 1"
        return start(lab, port := free_port(), "nghttpd", *flags, port, "remote.pem", "remote.pem")

    def alias(name, port, **options):
        return reencrypt(f"shop/{name}", {443: port, 80: port}, **options)

    (lab.folder / "page").write_bytes(bytes(20_000))
    return lab.serve(
        alias("site", nginx[0]),
        alias("signed", nginx[0], host_header="preserve"),
        alias("old", lab.add(Remote(alpn=["http/1.1"])).port),
        service("shop/clear", {80: nginx[1]}),
        *(alias(f"table-{table}", nghttpd(table)) for table in TABLES),
    )


def fetch(proxy, url, *arguments):
    return curl(proxy, url, "--http2" if url.startswith("https") else "--http2-prior-knowledge", *arguments)


@pytest.mark.parametrize(
    ("url", "seen"),
    [
        ("https://site.shop.svc", "https remote.test:{0}"),
        ("http://site.shop", "https remote.test:{0}"),
        ("http://clear.shop", "http remote.test:{1}"),
        ("https://signed.shop.svc", "https signed.shop.svc"),
    ],
    ids=["reencrypted", "lifted", "passed through", "preserved"],
)
def test_the_remote_gets_http2_and_the_right_authority(proxy, nginx, url, seen):
    result = fetch(proxy, url)
    assert result.stdout == f"HTTP/2.0 {seen.format(*nginx)} ", result.stderr
    line = proxy.logged(result)
    assert (line["protocol"], line["result"]) == ("http2", "ok")


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_location_and_cookie_are_mapped_back(proxy, scheme):
    lines = fetch(proxy, f"{scheme}://site.shop.svc/login", "--include").stdout.splitlines()
    assert f"location: {scheme}://site.shop.svc/home" in lines
    assert "set-cookie: user=1; Domain=site.shop.svc; Path=/" in lines


def test_curl_follows_the_redirect_and_returns_the_cookie(proxy, nginx):
    result = fetch(proxy, "https://site.shop.svc/login", "--location", "--cookie", "")
    assert result.stdout == f"HTTP/2.0 https remote.test:{nginx[0]} user=1"


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_a_header_block_may_span_frames(proxy, scheme):
    big = "~" * 20_000
    assert fetch(proxy, f"{scheme}://site.shop.svc", "--header", f"x-big: {big}").stdout.endswith(big)


@pytest.mark.parametrize(
    ("name", "status", "result"), [("nobody", "404", "unknown_alias"), ("old", "502", "connect_failed")]
)
def test_an_h2c_client_is_refused_in_http2(proxy, name, status, result):
    answer = fetch(proxy, f"http://{name}.shop", "--write-out", "%{http_code}")
    assert answer.stdout.startswith("egress-proxy: ") and answer.stdout.endswith(status), answer.stderr
    assert proxy.logged(answer)["result"] == result


@pytest.mark.parametrize("scheme", ["https", "http"])
@pytest.mark.parametrize("table", TABLES)
def test_h2load_loses_nothing_whatever_the_header_tables(proxy, scheme, table):
    via = "--connect-to={}:{}".format(*proxy.address(443 if scheme == "https" else 80))
    load = "-n200", "-c2", "-m16", "--window-bits=14", f"--header-table-size={table}", "-Hx-same: each time"
    command = [need("h2load"), via, *load, f"{scheme}://table-{table}.shop.svc/page"]
    report = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE).stdout
    assert "200 succeeded, 0 failed" in report and "200 2xx" in report and "(4000000) data" in report


def frames(data):
    while data:
        frame, size = Frame.parse_frame_header(memoryview(data[:9]))
        frame.parse_body(memoryview(data[9 : 9 + size]))
        yield frame
        data = data[9 + size :]


@pytest.mark.parametrize("tls", [True, False], ids=["tls", "h2c"])
@pytest.mark.parametrize(("count", "size"), [(64, 0), (16, 16384)], ids=["frames", "bytes"])
def test_a_header_block_past_its_bounds_gets_goaway(proxy, tls, count, size):
    block = HeadersFrame(1, b"\x82").serialize() + ContinuationFrame(1, bytes(size)).serialize() * count
    with connect_tls(proxy, "site.shop.svc", alpn=["h2"]) if tls else connect(proxy) as client:
        client.send(PREFACE + block)
        first, *_, last = frames(client.read_to_end())
    assert (type(first), type(last), last.error_code) == (SettingsFrame, GoAwayFrame, 1)
    assert proxy.logged(client)["result"] == "bad_http"
