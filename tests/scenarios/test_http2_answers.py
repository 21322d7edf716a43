"""The ramp's own answers in HTTP/2, and what they cost the remote."""

from contextlib import contextmanager

import pytest
from h2 import events
from h2.settings import SettingCodes

from tests.support.clients import connect_tls
from tests.support.http2 import H2Peer
from tests.support.proxy import write_manifests
from tests.support.remotes import DeadPort, Remote
from tests.support.services import reencrypt
from tests.support.waiting import wait_for


class Http2Server(Remote):
    """Answers each request with 204, at once. It would take heads of 1 MiB."""

    def __init__(self, window=None):
        self.window, self.served = window, []
        super().__init__(alpn=["h2"])

    def handle(self, stream):
        server = H2Peer(stream, client_side=False, window=self.window)
        server.h2.update_settings({SettingCodes.MAX_HEADER_LIST_SIZE: 1 << 20})
        while request := server.wait_for(events.RequestReceived):
            self.served.append(stream)
            server.h2.send_headers(request.stream_id, [(":status", "204")], end_stream=True)
            server.flush()


@pytest.fixture(scope="module")
def remotes(lab):
    names = {"pay": None, "spared": None, "limited": None, "shut": 0}
    return {name: lab.add(Http2Server(window)) for name, window in names.items()}


@pytest.fixture(scope="module")
def proxy(lab, remotes):
    def alias(name, port=None, **options):
        return reencrypt(f"shop/{name}", {443: port or remotes[name].port}, allow_requests="* /ok", **options)

    policy = write_manifests(lab.folder / "policy.yaml", {"logRequests": True})
    aliases = *map(alias, ["pay", "spared", "shut"]), alias("limited", rate_limit="1/h")
    dead, any_age = alias("dead", lab.add(DeadPort()).port), {"connection.upstream.spares.SAFE_AGE": 60}
    return lab.serve(*aliases, dead, flags=["--policy", policy], constants=any_age)


class Client(H2Peer):
    def ask(self, path, *fields, **options):
        return self.request(self.stream.tls.server_hostname, *fields, path=path, **options)

    def status(self, path, *fields, **options):
        self.ask(path, *fields, **options)
        return int(self.response()[b":status"])


@contextmanager
def client_of(proxy, alias, alpn=("h2",), **options):
    with connect_tls(proxy, f"{alias}.shop.svc", alpn=alpn) as stream:
        yield Client(stream, client_side=True, **options)


def lines(proxy, client):
    """The connection's line, and the status and result of each request."""
    [line] = wait_for(lambda: proxy.access_log(caller_address=client.stream.source, event="connection"))
    requests = proxy.access_log(event="request", connection=line["connection"])
    return line, [(each["status"], each["result"]) for each in requests]


def test_a_request_on_a_new_connection_takes_a_spare(proxy, remotes):
    remote = remotes["spared"]
    for _ in range(2):  # the second shows a demand
        with client_of(proxy, "spared") as client:
            assert client.status("/ok") == 204
    spare = wait_for(lambda: remote.connections[2:], "a spare")[0]
    with client_of(proxy, "spared") as client:
        assert [client.status("/ok") for _ in range(2)] == [204, 204]
    assert remote.served[2:] == [spare, spare]


@pytest.mark.parametrize("alpn", [["h2"], ["h2", "http/1.1"]], ids=str)
def test_429s_on_new_connections_cost_the_remote_no_handshake(proxy, remotes, alpn):
    with client_of(proxy, "limited") as client:
        client.status("/ok")
    for _ in range(9):
        with client_of(proxy, "limited", alpn) as client:
            assert client.status("/ok") == 429
    assert len(remotes["limited"].connections) == 1


def test_a_remote_that_is_down_is_a_502_with_its_cause_but_a_forbidden_request_is_a_403(proxy):
    with client_of(proxy, "dead") as client:
        assert (client.status("/admin"), client.status("/ok")) == (403, 502)
        assert (
            client.wait_for(events.DataReceived).data == b"egress-proxy: The remote could not be reached.\n"
        )
        assert client.wait_for(events.ConnectionTerminated).last_stream_id == 3
    line, requests = lines(proxy, client)
    assert "refused" in line["detail"] and requests == [(403, "denied"), (502, "connect_failed")]


def test_every_502_of_a_burst_has_a_line_and_ends_though_the_client_has_no_window(proxy):
    with client_of(proxy, "dead", window=0) as client:
        head = {":method": "GET", ":scheme": "https", ":authority": "dead.shop.svc", ":path": "/ok"}
        for stream in range(1, 100, 2):
            client.h2.send_headers(stream, list(head.items()), end_stream=True)
        client.flush()
        client.wait_for(events.ConnectionTerminated)
    assert sum(isinstance(each, events.StreamEnded) for each in client.seen) == 50
    assert lines(proxy, client)[1] == [(502, "connect_failed")] * 50


def test_a_fault_costs_one_stream_and_each_request_has_one_line(proxy):
    with client_of(proxy, "pay") as client:
        assert client.status("/ok") == 204
        limit = client.h2.remote_settings.max_header_list_size
        assert limit == 64 << 10
        assert client.status("/a b") == 400
        assert client.status("/ok", ("x-large", "a" * limit)) == 431
        assert client.status("/ok", ("x-large", "a" * (limit - 500))) == 204
        assert client.status("/admin") == 403
    expected = [(204, "ok"), (400, "bad_http"), (431, "bad_http"), (204, "ok"), (403, "denied")]
    assert lines(proxy, client)[1] == expected


@pytest.mark.parametrize("alias", ["pay", "shut"], ids=["a usual remote", "a remote with no window"])
def test_an_upload_is_read_to_its_end_and_then_refused(proxy, alias):
    with client_of(proxy, alias) as client:
        assert client.status("/ok") == 204
        stream = client.ask("/admin", ("content-length", "1000000"), method="POST", end=False)
        for _ in range(100):
            while client.h2.local_flow_control_window(stream) < 10_000:
                client.wait_for(events.WindowUpdated)
            client.h2.send_data(stream, bytes(10_000))
            client.flush()
        assert client.status("/ok") == 204  # meanwhile
        client.h2.end_stream(stream)
        client.flush()
        assert client.response()[b":status"] == b"403"
        client.wait_for(events.StreamEnded)
    assert not any(isinstance(each, events.StreamReset) for each in client.seen)


def test_the_body_of_a_refusal_waits_for_the_clients_window(proxy):
    with client_of(proxy, "pay", window=0) as client:
        assert (client.status("/admin"), client.status("/ok")) == (403, 204)
        client.h2.increment_flow_control_window(1000, 1)
        client.flush()
        assert client.wait_for(events.DataReceived).data.startswith(b"egress-proxy: ")


@pytest.mark.parametrize("kind", ["grpc", "grpc-web", "grpc-web-text"])
def test_grpc_and_grpc_web_are_refused_in_their_own_content_type(proxy, kind):
    with client_of(proxy, "pay") as client:
        client.ask("/admin", ("content-type", f"application/{kind}+proto"), method="POST", end=False)
        head = client.response()
    assert (head[b":status"], head[b"grpc-status"]) == (b"200", b"7")
    assert head[b"content-type"].decode() == f"application/{kind}"
