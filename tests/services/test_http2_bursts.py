"""HTTP/2 at its most eager, and h2c ahead of its first request: directly, and through the ramp."""

import socket

import pytest
from h2 import events
from h2.connection import H2Connection
from hyperframe import frame as f

from tests.support.both_ways import both_ways, run, way_to
from tests.support.clients import tls_context
from tests.support.http2 import H2Peer
from tests.support.programs import need
from tests.support.servers import free_port, start, start_nginx
from tests.support.services import reencrypt, service
from tests.support.waiting import PATIENCE

SECURE = "secure", "eager"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + f.SettingsFrame().serialize()
WEBSOCKETS = """
require('http2').createServer({settings: {enableConnectProtocol: true}})
  .on('stream', stream => { stream.respond({':status': 200}); stream.pipe(stream); })
  .listen(%d, '127.0.0.1');
"""
CONNECT = """
const session = require('http2').connect(url, {createConnection: () => require('net').connect(via)});
"""


@pytest.fixture(scope="module")
def ports(lab):
    def nghttpd(*flags, keys=()):
        return start(lab, port := free_port(), "nghttpd", "-a127.0.0.1", "-d.", *flags, port, *keys)

    (lab.folder / "page").write_text("page")
    eager = free_port()
    start_nginx(lab, eager, f"server {{ listen 127.0.0.1:{eager} ssl http2; return 200 early; }}")
    return {
        "eager": eager,
        "secure": nghttpd("-m2000", keys=["remote.pem"] * 2),
        "clear": nghttpd("--no-tls"),
        "no-priorities": nghttpd("--no-tls", "--no-rfc7540-pri"),
        "websockets": start(lab, port := free_port(), "node", "--eval", WEBSOCKETS % port),
    }


@pytest.fixture(scope="module")
def proxy(lab, ports):
    clear = (service(f"shop/{name}", {80: port}) for name, port in ports.items() if name not in SECURE)
    return lab.serve(*(reencrypt(f"shop/{name}", {443: ports[name]}) for name in SECURE), *clear)


@pytest.fixture
def way(proxy, ports, direct):
    return lambda name: way_to(proxy, f"{name}.shop.svc", ports[name], direct, tls=name in SECURE)


@both_ways
def test_a_thousand_requests_in_one_write_are_all_answered(way):
    with way("secure").connect(["h2"]) as stream:
        client = H2Peer(stream, client_side=True)
        client.request("secure.shop.svc", path="/page")  # the remote's limit comes with its first answer
        client.wait_for(events.StreamEnded)
        for number in range(1, 1001):
            pseudo = {":method": "GET", ":scheme": "https", ":authority": "secure.shop.svc"}
            fields = {":path": f"/page?{number}"} | {f"x-{each}": f"{number}" for each in range(7)}
            client.h2.send_headers(2 * number + 1, list((pseudo | fields).items()), end_stream=True)
        client.flush()
        answers = [client.wait_for(events.ResponseReceived) for _ in range(1000)]
    assert {(dict(each.headers)[b":status"]) for each in answers} == {b"200"}
    assert len({each.stream_id for each in answers}) == 1000


@both_ways
def test_h2load_with_many_streams_and_fields(way, tmp_path):
    way = way("secure")
    (tmp_path / "urls").write_text("".join(f"{way.url}/page?{number}\n" for number in range(1500)))
    load = "-n1500", "-c1", "-m500", "-i", tmp_path / "urls", *(f"-Hx-{each}: value" for each in range(21))
    report = run(need("h2load"), "--connect-to={}:{}".format(*way.address), *load).stdout
    assert "1500 succeeded, 0 failed" in report and "1500 2xx" in report


@both_ways
def test_the_reset_after_an_early_response_has_its_own_tls_record(way):
    """Otherwise curl 7.88 loses the response, if it has not yet sent its body."""
    way = way("eager")
    context, client = tls_context(way.cafile, ["h2"]), H2Connection()
    pseudo = {":method": "POST", ":scheme": "https", ":authority": way.name, ":path": "/"}
    client.initiate_connection()
    with context.wrap_socket(
        socket.create_connection(way.address, PATIENCE), server_hostname=way.name
    ) as tls:
        for stream in range(1, 40, 2):
            client.send_headers(stream, list(pseudo.items()))
            tls.sendall(client.data_to_send())
            seen = []
            while events.StreamReset not in seen:
                record = tls.recv(65536)  # OpenSSL returns one at a time
                assert record
                seen = [type(event) for event in client.receive_data(record)]
            assert seen == [events.StreamReset]


@both_ways
def test_h2c_to_a_remote_that_turns_priorities_off(way):
    way = way("no-priorities")
    report = run(need("h2load"), "--connect-to={}:{}".format(*way.address), "-n5", f"{way.url}/page").stdout
    assert "5 2xx" in report


@both_ways
def test_node_sends_more_requests_at_once_than_the_remote_allows(way):
    script = """
    const one = () => new Promise(done => session.request({':path': '/page'})
      .on('response', head => done(head[':status'])).on('error', error => done(error.message)).resume());
    Promise.all(Array.from({length: 150}, one)).then(all => { console.log(all.join()); session.close(); });
    """
    assert way("clear").node(CONNECT + script).stdout.strip().split(",") == ["200"] * 150


@both_ways
def test_a_websocket_is_the_first_request(way):
    script = """
    session.once('remoteSettings', settings => {
      console.log(settings.enableConnectProtocol);
      session.request({':method': 'CONNECT', ':protocol': 'websocket', ':path': '/', ':scheme': 'http'})
        .on('data', data => console.log(`${data}`)).on('end', () => session.close()).end('echo');
    });
    """
    assert way("websockets").node(CONNECT + script).stdout.split() == ["true", "echo"]


@both_ways
def test_pings_and_settings_ahead_of_the_first_request_are_acknowledged_once(way):
    with way("clear").connect() as stream:
        client = H2Peer(stream, client_side=True)
        client.wait_for(events.SettingsAcknowledged)
        client.h2.update_settings({4: 1 << 20})
        client.h2.ping(b"12345678")
        client.flush()
        assert client.wait_for(events.PingAckReceived).ping_data == b"12345678"
        client.request("clear.shop.svc", path="/page")
        assert client.wait_for(events.DataReceived).data == b"page"
    counts = [
        sum(isinstance(each, kind) for each in client.seen)
        for kind in (events.SettingsAcknowledged, events.PingAckReceived)
    ]
    assert counts == [2, 1]


def raw(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def get(name, lead=b"", extra=b""):
    return lead + b"\x82\x86\x04\x05/page\x01" + bytes([len(name)]) + name.encode() + extra


BIG_FIELD = b"\0\1x\x7f\xa1\x9b\x01" + b"y" * 20_000
FAULTS = {
    "DATA on an idle stream": (lambda _: raw(0, 1, 1, b"x"), 1),
    "RST_STREAM on an idle stream": (lambda _: raw(3, 0, 1, bytes(4)), 1),
    "a short PING": (lambda _: raw(6, 0, 0, bytes(6)), 6),
    "a PING on a stream": (lambda _: raw(6, 0, 1, bytes(8)), 1),
    "a bad ENABLE_PUSH": (lambda _: raw(4, 0, 0, b"\0\2\0\0\0\2"), 1),
    "too large a window": (lambda _: raw(4, 0, 0, b"\0\4\x80\0\0\0"), 3),
    "an empty WINDOW_UPDATE": (lambda _: raw(8, 0, 0, bytes(4)), 1),
    "an overflowing WINDOW_UPDATE": (lambda _: raw(8, 0, 0, b"\x7f\xff\xff\xff"), 3),
    "a request on stream 0": (lambda name: raw(1, 5, 0, get(name)), 1),
    "a request on an even stream": (lambda name: raw(1, 5, 2, get(name)), 1),
    "an oversized HEADERS": (lambda name: raw(1, 5, 1, get(name, extra=BIG_FIELD)), 6),
    "too large a header table": (lambda name: raw(1, 5, 1, get(name, lead=b"\x3f\xe2\x1f")), 9),
    "an index of zero": (lambda name: raw(1, 5, 1, get(name, extra=b"\x80")), 9),
}


@both_ways
@pytest.mark.parametrize("remote", ["clear", "secure"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_rule_gets_the_same_goaway(way, remote, fault):
    (build, code), way = FAULTS[fault], way(remote)
    with way.connect(["h2"]) as stream:
        stream.send(PREFACE + build(way.name))
        while (header := stream.read(9))[3] != 7:
            stream.read(int.from_bytes(header[:3]))
        assert int.from_bytes(stream.read(8)[4:]) == code
