"""`auth: query`, with curl and nginx."""

import pytest

from tests.support.clients import curl
from tests.support.proxy import write_manifests
from tests.support.servers import free_port, start_nginx
from tests.support.services import MARKER, keys, reencrypt

SENT = f"api_key=k%2B%2F%26%20{MARKER}"
NGINX = """
log_format target escape=none '$request_uri';
server {
  listen 127.0.0.1:%d ssl http2;
  access_log targets.log target;
  location /moved { return 302 "/new?$args"; }
  location /page { add_header Link '</page?$args&n=2>; rel="next", </about?>; rel="about"'; return 204; }
  location /body { return 200 $args; }
  location / { return 204; }
}"""
both_versions = pytest.mark.parametrize("version", ["--http1.1", "--http2"])


@pytest.fixture(scope="module")
def proxy(lab):
    start_nginx(lab, port := free_port(), NGINX % port)
    return lab.serve(
        keys("shop/key", "query", {"api_key": f"k+/& {MARKER}"}),
        reencrypt("shop/maps", {443: port}, credentials="key"),
        flags=["--policy", write_manifests(lab.folder / "policy.yaml", {"logRequests": True})],
    )


def fetch(proxy, version, target):
    return curl(proxy, f"https://maps.shop.svc{target}", version, "--include", "--globoff").stdout


@both_versions
@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("", ""),
        ("?", ""),
        ("?q=a+b%2f&&x", "q=a+b%2f&&x&"),
        ("?api_key=dummy&q=1&api_key", "q=1&"),
        ("?API%5fKEY=a&api.key=b&api_key[]=c&api_key2=d", "api_key2=d&"),
    ],
)
def test_the_key_replaces_the_clients_and_other_bytes_stay(lab, proxy, version, query, kept):
    assert " 204" in fetch(proxy, version, f"/geocode{query}")
    fetch(proxy, version, "/next")  # nginx writes its line after it has answered
    assert (
        f"/geocode?{kept}{SENT}"
        == [each for each in (lab.folder / "targets.log").read_text().split() if "geo" in each][-1]
    )


@both_versions
def test_it_is_taken_out_of_location_and_link(proxy, version):
    assert "https://maps.shop.svc/new\n" in fetch(proxy, version, "/moved")
    assert "https://maps.shop.svc/new?a=1\n" in fetch(proxy, version, "/moved?a=1")
    assert '</page?n=2>; rel="next", </about?>; rel="about"' in fetch(proxy, version, "/page")


@both_versions
def test_a_body_that_holds_it_is_withheld(proxy, version):
    seen = fetch(proxy, version, "/body")
    assert " 502" in seen and MARKER not in seen
