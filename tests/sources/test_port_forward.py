"""A ramp's admin page through the API server. There is no kubelet here, so the test plays its part."""

import json

import pytest
from wsproto import ConnectionType, WSConnection
from wsproto.events import AcceptConnection, BytesMessage

from egress_proxy.sources.admin import get_through
from egress_proxy.sources.cluster import api
from tests.support.messages import response
from tests.support.remotes import AskedRemote
from tests.support.waiting import background

PORT = 9901


@pytest.fixture
def server(lab):
    return lab.add(AskedRemote(names=()))


@pytest.fixture
def read(server, tmp_path):
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
        "users": [{"name": "it", "user": {"token": "mine"}}],
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    return lambda: background(get_through, api.Api(path), "system", "ramp-0", PORT, "/connections")


def next_event(stream, peer):
    while not (event := next(peer.events(), None)):
        peer.receive_data(stream.receive())
    return event


def forward(stream):
    """Agrees as the kubelet does: a data channel and an error channel, each of which first names the port."""
    asked = next_event(stream, peer := WSConnection(ConnectionType.SERVER))
    assert asked.target == f"/api/v1/namespaces/system/pods/ramp-0/portforward?ports={PORT}"
    assert (b"authorization", b"Bearer mine") in asked.extra_headers
    stream.send(peer.send(AcceptConnection("v4.channel.k8s.io")))
    for channel in b"\0", b"\1":
        stream.send(peer.send(BytesMessage(channel + PORT.to_bytes(2, "little"))))
    assert next_event(stream, peer).data.startswith(b"\0GET /connections ")
    return peer


def test_a_long_page_arrives_and_the_forward_is_closed(server, read):
    page, answer = b"x" * (1 << 20), read()
    with server.accept() as stream:
        peer, data = forward(stream), response(page)
        for start in range(0, len(data), 1 << 15):
            stream.send(peer.send(BytesMessage(b"\0" + data[start : start + (1 << 15)])))
        assert answer.result(10) == page
        assert next_event(stream, peer).code == 1000


@pytest.mark.parametrize("silent", ["the API server", "the ramp"])
def test_silence_is_an_error_and_no_hang(server, read, monkeypatch, silent):
    monkeypatch.setattr(api, "TIMEOUT", 1.0)
    answer = read()
    with server.accept() as stream:
        if silent == "the ramp":
            forward(stream)
        with pytest.raises(api.ApiError, match="timed out" if silent == "the ramp" else "did not forward"):
            answer.result(10)
