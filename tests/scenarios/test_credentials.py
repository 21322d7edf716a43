"""The ramp adds a credential, and sends it only where its Secret allows."""

import json
from base64 import b64encode

import pytest
from h2.events import RequestReceived, ResponseReceived
from hpack import NeverIndexedHeaderTuple

from tests.support.clients import connect_tls, curl, refusal
from tests.support.http2 import H2Peer
from tests.support.messages import get, read_message, request
from tests.support.proxy import run, write_manifests
from tests.support.remotes import HttpRemote, Remote
from tests.support.servers import free_port, start_nginx
from tests.support.services import MARKER, core, reencrypt, secret, service
from tests.support.tenants import cut_off, opened
from tests.support.waiting import wait_for

TOKEN = f"Bearer {MARKER}"
PAY = "pay.shop.svc"
NGINX = """server {
  listen 127.0.0.1:%d ssl http2;
  if ($http_authorization != "%s") { return 401; }
  return 200 "$server_protocol";
}"""


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote())


@pytest.fixture(scope="module")
def token():
    return secret("shop/token", Authorization=f"{TOKEN}\n")


def pay(remote, name="shop/pay", **annotations):
    return reencrypt(name, {443: remote.port, 80: remote.port}, **{"credentials": "token"} | annotations)


def edit(proxy, *manifests):
    loaded = len(proxy.events("aliases loaded"))
    write_manifests(proxy.folder / "aliases.yaml", *manifests)
    proxy.wait_for_event("aliases loaded", loaded + 1)


@pytest.mark.parametrize("workers", [1, 2])
def test_curl_calls_nginx_with_no_token_of_its_own(lab, token, workers):
    start_nginx(lab, port := free_port(), NGINX % (port, TOKEN))
    ports = {443: port, 80: port}
    aliases = reencrypt("shop/pay", ports, credentials="token"), reencrypt("shop/bare", ports)
    with lab.serve(*aliases, token, flags=["--workers", workers]) as proxy:
        for url, version, spoken in [
            (f"https://{PAY}", "--http1.1", "HTTP/1.1"),
            (f"https://{PAY}", "--http2", "HTTP/2.0"),
            (f"http://{PAY}", "--http1.1", "HTTP/1.1"),
            (f"http://{PAY}", "--http2-prior-knowledge", "HTTP/2.0"),
        ]:
            assert curl(proxy, url, version, "--header", "authorization: mine").stdout == spoken
        assert "401" in curl(proxy, "https://bare.shop.svc").stdout
        assert proxy.metric("requests_total", alias="shop/pay", code="2xx") == 4


def test_it_replaces_every_copy_in_every_request_and_trace_is_refused(lab, remote, token):
    report = write_manifests(lab.folder / "report.yaml", {"enforcement": "report", "logRequests": True})
    alias = reencrypt("shop/pay", {8443: remote.port}, credentials="token")
    with lab.serve(alias, token, ports=[8443], flags=["--policy", report]) as proxy:
        remote.requests.clear()
        with connect_tls(proxy, PAY, 8443) as client:
            client.send(request(PAY, "Authorization: a", "AUTHORIZATION: b") + request(PAY))
            assert [read_message(client).status for _ in range(2)] == [200, 200]
            for method in "TRACE", "trace", "TRACK":
                client.send(request(PAY, line=f"{method} / HTTP/1.1"))
                assert read_message(client).status == 403
        assert [each.all("authorization") for each in remote.requests] == [[TOKEN]] * 2


def test_it_replaces_a_header_that_cgi_takes_for_the_same(lab, remote):
    with lab.serve(pay(remote), secret("shop/token", X_Account=MARKER)) as proxy:
        curl(proxy, f"https://{PAY}", "--http1.1", "--header", "X_Account: another")
    assert (remote.requests[-1].all("x-account"), remote.requests[-1].all("x_account")) == ([MARKER], [])


def test_in_http2_it_is_never_indexed(lab, token):
    remote = lab.add(Remote(alpn=["h2"]))
    keyed = secret("shop/token", X_Api_Key=MARKER * 3)
    with lab.serve(pay(remote), keyed) as proxy, connect_tls(proxy, PAY, alpn=["h2"]) as stream:
        (client := H2Peer(stream, True)).request(PAY, ("x-api-key", "mine"))
        server = H2Peer(remote.accept(), False)
        [field] = [each for each in server.wait_for(RequestReceived).headers if "api" in str(each[0])]
        assert isinstance(field, NeverIndexedHeaderTuple)
        assert MARKER * 3 in str(field[1])
        client.request(PAY, method="TRACE")
        assert "403" in str(client.wait_for(ResponseReceived).headers[0][1])


def test_basic_auth_and_base64_data(lab, remote):
    login = secret("shop/token", kind="kubernetes.io/basic-auth", username="shop\n")
    login["data"] = {"password": b64encode(f"{MARKER}\r\n".encode()).decode()}
    with lab.serve(pay(remote), login) as proxy:
        opened(proxy, None, PAY).close()
    assert remote.requests[-1]["authorization"] == "Basic " + b64encode(f"shop:{MARKER}".encode()).decode()


def test_a_stream_that_is_not_http_is_refused_even_under_report(lab, token):
    remote = lab.add(Remote(alpn=["mqtt"]))
    report = write_manifests(lab.folder / "report.yaml", {"enforcement": "report"})
    opaque = reencrypt("shop/raw", {443: remote.port}, app_protocol="redis", credentials="token")
    with lab.serve(pay(remote), opaque, token, flags=["--policy", report]) as proxy:
        assert refusal(proxy, "raw.shop.svc")["result"] == "denied"
        assert not remote.connections
        with connect_tls(proxy, PAY, alpn=["mqtt"]) as client:
            assert "cannot read this connection as HTTP" in proxy.logged(client)["detail"]


def test_open_connections_follow_the_secret(lab, remote, token):
    def sent():
        assert get(client, PAY).status == 200
        return remote.requests[-1].all("authorization")

    bare = reencrypt("shop/pay", {443: remote.port, 80: remote.port})
    with lab.serve(bare) as proxy:
        client = opened(proxy, None, PAY)
        for manifests, expected in [
            ([pay(remote), token], [TOKEN]),
            ([pay(remote), secret("shop/token", Authorization=f"{TOKEN}-2")], [f"{TOKEN}-2"]),
            ([bare], []),
            ([pay(remote), token], [TOKEN]),
        ]:
            edit(proxy, *manifests)
            wait_for(lambda expected=expected: sent() == expected)
        edit(proxy, pay(remote))
        assert "is not among the manifests" in cut_off(proxy, client)["detail"]


def test_a_typo_in_the_annotation_sends_nothing_without_the_credential(lab, remote, token):
    with lab.serve(pay(remote), token) as proxy:
        client = opened(proxy, None, PAY)
        edit(proxy, reencrypt("shop/pay", {443: remote.port, 80: remote.port}, credential="token"), token)
        assert cut_off(proxy, client)["result"] == "bad_alias"


def test_an_import_takes_the_owners_credential(lab, remote, token):
    own = secret("bank/token", Authorization="the importer's")
    with lab.serve(pay(remote, allow_namespaces="bank"), service("bank/pay", None, PAY), token, own) as proxy:
        opened(proxy, None, "pay.bank.svc").close()
    assert remote.requests[-1]["authorization"] == TOKEN


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (secret("shop/token", None, Authorization=TOKEN), "annotate --overwrite secret token"),
        (secret("shop/token", "https://remote.test", Authorization=TOKEN), "leave out the scheme"),
        (secret("shop/token"), "has no keys"),
        (secret("shop/token", Authorization="\n"), "has no value"),
        (secret("shop/token", Authorization=f"{TOKEN}\r\nHost: evil"), "control character"),
        (secret("shop/token", Authorization=f"{TOKEN}\n\n"), "control character"),
        (secret("shop/token", Authorization=TOKEN * 2000), "larger than 16 KiB"),
        (secret("shop/token", Authorization=TOKEN, authorization=TOKEN), "name one header"),
        (secret("shop/token", Authorization=f"Bearer\xa0{MARKER}"), "no-break space"),
        (secret("shop/token", **{f"k{number}": "v" for number in range(33)}), "more than 32 keys"),
        (secret("shop/token", "remote.test," * 257, Authorization=TOKEN), "256 at most"),
        (secret("shop/token", Host=MARKER), "frames or routes"),
        (secret("shop/token", Transfer_Encoding=MARKER), "frames or routes"),
        (secret("shop/token", **{TOKEN: ""}), "not a header's name"),
        (secret("shop/token", kind="kubernetes.io/basic-auth", username=f"a:{MARKER}"), "colon"),
        (secret("shop/token") | {"data": {"Authorization": TOKEN}}, "not base64"),
        (secret("shop/token") | {"stringData": {"Authorization": {TOKEN: None}}}, "in quotes"),
    ],
)
def test_check_aliases_and_explain_say_what_is_wrong_with_a_secret(tmp_path, remote, manifest, words):
    file = write_manifests(tmp_path / "all.yaml", pay(remote), manifest)
    checked = run("check", file)
    assert (checked.returncode, words in checked.stdout) == (1, True), checked.stdout
    if "list" in checked.stdout or "colon" in words:
        [row] = json.loads(run("aliases", "--aliases", file, "-o", "json").stdout)
        assert (row["ready"], words in row["problem"]) == (False, True)
        explained = run("explain", PAY, "--from", "shop/web", "--aliases", file)
        assert (explained.returncode, words in explained.stdout) == (1, True)


def test_check_shows_the_settings_and_what_it_could_not_see(tmp_path, remote):
    unrelated = core("Secret", "shop/sealed", data={"key": "ENC[not base64]"})
    file = write_manifests(tmp_path / "all.yaml", pay(remote, fallbacks="b.remote.test"), unrelated)
    assert run("check", "--strict", file).stdout.splitlines() == [
        "shop/pay: credentials: token; fallbacks: b.remote.test",
        "shop/pay: the Secret shop/token is not among these files, so it was not checked",
        "ok: 1 alias",
    ]


@pytest.mark.parametrize("value", [f"*{MARKER}", f"!{MARKER} x", f"!!int {MARKER}", f"!a!{MARKER}"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_syntax_error_in_a_secret_does_not_quote_it(tmp_path, value, encoding):
    text = f"kind: Secret\nmetadata: {{name: token}}\nstringData:\n  Authorization: {value}\n"
    (file := tmp_path / "secret.yaml").write_text(text, encoding)
    checked = run("check", file)
    assert (checked.returncode, "needs quotes" in checked.stdout) == (1, True), checked.stdout
