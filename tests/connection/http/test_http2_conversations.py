"""Random conversations through an HTTP/2 session, with the h2 package as the client and as each remote."""

import gc
import random
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import hpack
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import TooManyStreamsError
from h2.settings import SettingCodes
from h2.windows import WindowManager
from hyperframe.frame import GoAwayFrame

from egress_proxy.connection.http.codec.http2_framing import GOAWAY, HEADERS, PREFACE
from egress_proxy.connection.http.exchange import Chain, Filter, Reply, Retry, Wait
from egress_proxy.connection.http.http2 import Http2
from egress_proxy.connection.io.fibers import Signal, wait
from egress_proxy.model.results import Outcome, Result
from tests.support.rewriters import ALIAS, Relayed, chain_for

STATUSES = {"plain": 200, "waits": 200, "retried": 200, "refused": 403, "waits-refused": 403, "bad path": 400}
SETTINGS = {
    SettingCodes.INITIAL_WINDOW_SIZE: [0, 1, 1000, 65535, 1 << 20],
    SettingCodes.MAX_CONCURRENT_STREAMS: [2, 3, 100],
    SettingCodes.HEADER_TABLE_SIZE: [0, 100, 1 << 16],
    SettingCodes.MAX_FRAME_SIZE: [1 << 14, 1 << 20],
}
TRAILERS = [(b"x-sum", b"1")]
HINT = hpack.Encoder().huffman_coder.encode(b"103")
DENIED = Reply(Result.DENIED, "", status=403)


@pytest.fixture(autouse=True)
def empty_frames_need_no_window(monkeypatch):
    """As RFC 9113 says in 6.9.1. h2 rejects one while a window is below zero."""
    consume = WindowManager.window_consumed
    monkeypatch.setattr(WindowManager, "window_consumed", lambda self, size: size and consume(self, size))


class Script(Filter):
    """Does what each request's path says, and keeps what would be logged."""

    retries = True

    def __init__(self):
        self.signals, self.lines = [], []

    def on_request(self, exchange):
        path, poller = exchange.request.path, exchange.client.flow.poller

        async def step():
            self.signals.append(signal := Signal(poller))
            await wait(signal)
            return DENIED if b"refused" in path else None

        return Wait(step) if b"waits" in path else DENIED if b"refused" in path else None

    def on_response(self, exchange, response):
        return Retry() if response.status == 503 else None

    def on_end(self, exchange, result):
        self.lines.append((exchange.stream, exchange.status))


@dataclass
class Message:
    body: bytes = b""
    trailers: list | None = None
    ended: bool = True


@dataclass
class Call:
    kind: str
    request: Message
    response: Message
    hints: int  # 1xx responses
    early: bool  # the remote answers without waiting for the body
    uploaded: Message | None = None
    downloaded: Message = field(default_factory=lambda: Message(ended=False))
    statuses: list = field(default_factory=list)
    attempts: int = 0
    disturbed: bool = False  # by a reset, a GOAWAY or a remote that left


class End:
    """It opens a window only once that is used up, so a byte that the ramp miscounts stalls a stream."""

    def __init__(self, world, socket, client_side):
        self.world, self.chance, self.socket = world, world.chance, socket
        self.h2 = H2Connection(H2Configuration(client_side, validate_outbound_headers=False))
        self.h2.initiate_connection()
        self.outgoing, self.incoming = b"", b""
        self.calls, self.heard, self.to_send = {}, {}, {}
        self.unacknowledged, self.pings, self.last = 1, 0, None
        self.preface = b"" if client_side else PREFACE

    def is_open(self, stream):
        return stream in self.h2.streams and not self.h2.streams[stream].closed

    def write(self):
        self.outgoing += self.h2.data_to_send()
        if self.socket.has_more:
            return self.world.relayed.read(self.socket, b"") or True
        if self.outgoing and not self.socket.paused:
            size = self.chance.choice([1, 9, 100, 65536, 65536, 65536])
            data, self.outgoing = self.outgoing[:size], self.outgoing[size:]
            return self.world.relayed.read(self.socket, data) or True

    def read(self):
        """One frame. h2 would take no other after a GOAWAY, so that is kept from it."""
        self.incoming += self.socket.take_sent()
        size = len(self.preface) or 9 + int.from_bytes(self.incoming[:3])
        frame, self.incoming = self.incoming[:size], self.incoming[size:]
        if frame and not self.preface and frame[3] == GOAWAY:
            assert frame[13:17] == bytes(4)
            self.on_goaway(int.from_bytes(frame[9:13]))
        elif frame and not self.is_late_hint(frame):
            self.preface = b""
            for event in self.h2.receive_data(frame):
                self.on_event(event)
        return frame

    def is_late_hint(self, frame):
        """h2 takes a 1xx that has crossed its reset for an error."""
        return frame[3] == HEADERS and frame.endswith(HINT) and not self.is_open(int.from_bytes(frame[5:9]))

    def on_goaway(self, last):
        assert not any(map(self.is_open, self.calls))

    def on_event(self, event):
        match event:
            case events.SettingsAcknowledged():
                self.unacknowledged -= 1
            case events.PingAckReceived():
                self.pings -= 1
            case events.DataReceived():
                self.heard[event.stream_id].body += event.data
            case events.TrailersReceived():
                self.heard[event.stream_id].trailers = event.headers
            case events.StreamEnded():
                self.heard[event.stream_id].ended = True
            case events.StreamReset():
                assert event.remote_reset
                assert event.error_code not in (1, 3, 6, 9)  # PROTOCOL, FLOW_CONTROL, FRAME_SIZE, COMPRESSION

    def send(self):
        """Some of each message."""
        moved = False
        for stream, (body, trailers) in list(self.to_send.items()):
            room = self.h2.local_flow_control_window(stream) if self.is_open(stream) else None
            if room is not None and body and room <= 0:
                continue
            moved = True
            del self.to_send[stream]
            if room is not None and body:
                padding = self.chance.choice([None, None, 0, 200]) if room > 201 else None
                size = min(self.chance.choice([10, 5000, 16000]), room - 201 * (padding is not None))
                end = size >= len(body) and not trailers and self.chance.random() < 0.7
                self.h2.send_data(stream, body[:size], end, padding)
                if not end:
                    self.to_send[stream] = body[size:], trailers
            elif room is not None:
                self.h2.send_headers(stream, trailers, True) if trailers else self.h2.end_stream(stream)
        return moved

    def open_windows(self):
        windows = {None: self.h2.inbound_flow_control_window}
        for stream in filter(self.is_open, self.calls):
            if self.calls[stream] is not self.world.stalled:
                windows[stream] = self.h2.streams[stream].inbound_flow_control_window
        shut = {stream: window for stream, window in windows.items() if window <= 0}
        for stream, window in shut.items():
            self.h2.increment_flow_control_window(self.chance.choice([1, 3000, 200_000]) - window, stream)
        return shut

    def change_settings(self):
        if not self.unacknowledged:
            key = self.chance.choice(list(SETTINGS))
            self.h2.update_settings({key: self.chance.choice(SETTINGS[key])})
            self.unacknowledged += 1

    def ping(self):
        self.h2.ping(self.chance.randbytes(8))
        self.pings += 1

    def reset(self):
        if streams := list(filter(self.is_open, self.calls)):
            self.h2.reset_stream(stream := self.chance.choice(streams), ErrorCodes.CANCEL)
            self.calls[stream].disturbed = True


class Client(End):
    def request(self):
        chance = self.chance
        kind = chance.choice(["plain", *STATUSES])
        request = Message() if kind == "retried" else self.world.some_message()
        call = Call(kind, request, self.world.some_message(), chance.choice([0, 0, 2]), chance.random() < 0.3)
        stream, bare = self.h2.get_next_available_stream_id(), request == Message()
        head = {":method": "PUT", ":scheme": "https", ":authority": ALIAS, ":path": f"/{kind}/{stream}"}
        head |= {"content-length": str(len(request.body))} if chance.random() < 0.5 else {}
        head |= {"x-large": "~" * 20_000} if chance.random() < 0.1 else {}
        with suppress(TooManyStreamsError):
            if self.last is None:
                self.h2.send_headers(stream, list(head.items()), bare)
                self.calls[stream], self.heard[stream] = call, call.downloaded
                self.to_send |= {} if bare else {stream: (request.body, request.trailers)}

    def on_event(self, event):
        if isinstance(event, events.ResponseReceived | events.InformationalResponseReceived):
            self.calls[event.stream_id].statuses.append(int(dict(event.headers)[b":status"]))
        super().on_event(event)

    def on_goaway(self, last):
        assert self.last is None or last <= self.last
        self.last = last
        for stream in [each for each in self.calls if each > last]:
            assert not self.calls[stream].statuses and not self.calls[stream].uploaded
            self.calls[stream].disturbed = True
            if self.is_open(stream):
                self.outgoing += self.h2.data_to_send()
                self.h2.reset_stream(stream)
                self.h2.clear_outbound_data_buffer()  # a client says nothing more of it


class Remote(End):
    def on_event(self, event):
        if isinstance(event, events.RequestReceived):
            self.on_request(event.stream_id, dict(event.headers)[b":path"])
        super().on_event(event)
        if isinstance(event, events.StreamEnded) and event.stream_id in self.calls:
            if not self.calls[event.stream_id].early:
                self.respond(event.stream_id)

    def on_request(self, stream, path):
        call = self.world.client.calls[int(path.rpartition(b"/")[2])]
        self.heard[stream] = Message(ended=False)
        assert STATUSES[call.kind] == 200
        if self.last is not None:
            call.disturbed = True
            return self.h2.reset_stream(stream, ErrorCodes.REFUSED_STREAM)
        call.attempts += 1
        if call.kind == "retried" and call.attempts == 1:
            self.h2.send_headers(stream, [(":status", "503")])
            self.to_send[stream] = b"busy", None
        else:
            self.calls[stream], call.uploaded = call, self.heard[stream]
            if call.early:
                self.respond(stream)

    def respond(self, stream):
        call = self.calls[stream]
        for status in ["103"] * call.hints + ["200"]:
            self.h2.send_headers(stream, [(":status", status)])
        self.to_send[stream] = call.response.body, call.response.trailers

    def go_away(self):
        if self.last is None:
            self.last = self.h2.highest_inbound_stream_id
            self.outgoing += self.h2.data_to_send() + GoAwayFrame(0, self.last).serialize()

    def leave(self):
        for call in self.world.client.calls.values():
            call.disturbed |= not (call.downloaded.ended and call.uploaded == call.request)
        self.world.relayed.flow.end_of_file(self.socket)
        self.world.relayed.read(self.world.client.socket, b"")
        self.world.cut = self.socket.ended


class World:
    stalled = None  # a call whose receivers open no window
    cut = False  # the only remote has left, and the client was told

    def __init__(self, seed):
        self.chance, self.script, usual = random.Random(seed), Script(), chain_for()
        chain = Chain([usual.on_request[0].__self__, self.script], usual.destination, usual.stats)
        self.relayed = Relayed(chain, Http2, speaks_http1=False, extended_connect=False)
        self.client, self._remotes = Client(self, self.relayed.client, True), {}

    @property
    def remotes(self):
        for socket in self.relayed.remotes:
            if socket not in self._remotes:
                self._remotes[socket] = Remote(self, socket, False)
        return [each for each in self._remotes.values() if each.socket.flow]

    def some_message(self):
        body = self.chance.randbytes(self.chance.choice([0, 0, 1, 3000, 70_000, 150_000]))
        return Message(body, self.chance.choice([None, None, TRAILERS]))

    def end_a_wait(self):
        if signals := self.script.signals:
            signals.pop(self.chance.randrange(len(signals))).send(None)
            return self.relayed.read(self.client.socket, b"") or True

    def step(self):
        end = self.chance.choice([self.client, *self.remotes])
        odds = {end.read: 300, end.write: 200, end.send: 100, end.open_windows: 50, end.change_settings: 20}
        odds |= {self.client.request: 30, self.end_a_wait: 5, end.ping: 5, end.reset: 4}
        odds |= {end.go_away: 1, end.leave: 1} if end is not self.client and not end.socket.paused else {}
        self.chance.choices(list(odds), odds.values())[0]()

    def settle(self):
        acts = End.write, End.read, End.send, End.open_windows
        while not self.cut and sum(bool(act(end)) for end in (self.client, *self.remotes) for act in acts):
            pass

    def open_calls(self):
        return [call for stream, call in self.client.calls.items() if self.client.is_open(stream)]


def converse(world):
    client, session = world.client, world.relayed.session
    for _ in range(600):
        if not world.cut:
            world.step()
    world.stalled = next(iter(world.open_calls()), None)
    world.settle()
    assert world.cut or all(call is world.stalled or "waits" in call.kind for call in world.open_calls())
    world.stalled = None
    while world.end_a_wait():
        pass
    world.settle()
    assert not world.relayed.flow.ending
    if not world.cut:
        assert (world.open_calls(), client.pings, client.unacknowledged) == ([], 0, 0)
        assert client.h2.outbound_flow_control_window > 0 or world.remotes
        assert not (session.client.unsent or session.client.unsent_size or session.client.draining)
        for peer in session.client, *session._remotes:
            assert (peer.legs, peer.blocked, peer.queued) == ({}, {}, 0)
        assert not any(remote.h2.open_inbound_streams for remote in world.remotes)
    session.close(Outcome(Result.OK))


def check(call, logged):
    status = STATUSES[call.kind]
    if not call.disturbed:
        assert call.statuses == [103] * call.hints * (status == 200) + [status]
        assert call.downloaded.ended and logged == [status]
        assert status != 200 or (call.uploaded, call.downloaded) == (call.request, call.response)
        assert call.attempts == (status == 200) + (call.kind == "retried")
    assert logged == [each for each in call.statuses if each >= 200] or not call.downloaded.ended
    for got, sent in [(call.uploaded, call.request)] + [(call.downloaded, call.response)] * (logged == [200]):
        assert not got or (got == sent if got.ended else sent.body.startswith(got.body))


@pytest.mark.parametrize("seeds", [range(start, start + 10) for start in range(0, 40, 10)], ids=str)
def test_no_stream_is_damaged_stalled_or_left_behind(seeds, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    for seed in seeds:
        print("seed", seed)
        converse(world := World(seed))
        lines = defaultdict(list)
        for stream, status in world.script.lines:
            lines[stream].append(status)
        assert [len(each) for each in lines.values()] == [1] * world.relayed.record.requests
        for stream, call in world.client.calls.items():
            check(call, lines[stream])
        session = weakref.ref(world.relayed.session)
        world.relayed.session = world.relayed.client.rewrite = None  # the second, as Flow.run does
        assert session() is None
