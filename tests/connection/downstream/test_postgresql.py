"""PostgreSQL's opening, however it is cut up or damaged."""

from itertools import pairwise

import pytest
import trio
from hypothesis import example, given
from hypothesis import strategies as st

from egress_proxy.connection.downstream.detect import Opening
from egress_proxy.connection.upstream.postgresql import ask_for_tls
from egress_proxy.model import postgresql
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.route import Wire
from tests.support.hellos import client_hello


def message(major, minor, body=b""):
    return (8 + len(body)).to_bytes(4) + major.to_bytes(2) + minor.to_bytes(2) + body


SSL, GSS, HELLO = message(1234, 5679), message(1234, 5680), client_hello("db.shop.svc")
start_ups = st.builds(message, st.just(3), st.integers(0, 2), st.binary(max_size=600))
cancels = st.builds(message, st.just(1234), st.just(5678), st.binary(min_size=8, max_size=260))
cuts = st.sets(st.integers(1, 12), max_size=12)
claims = st.sampled_from([None, Protocol.POSTGRESQL])


class Peer:
    """Sends each turn in pieces, and then leaves. `answers` holds what it was told, and after which bytes."""

    def __init__(self, turns, cuts=()):
        edges = list(pairwise([0, *sorted(cuts), None]))
        self.pieces = [piece for turn in turns for start, end in edges if (piece := turn[start:end])]
        self.sent, self.answers = b"", []

    def read(self):
        return None

    async def receive(self):
        piece = self.pieces.pop(0) if self.pieces else b""
        self.sent += piece
        return piece

    async def send_all(self, data):
        self.answers.append((self.sent, data))


def read(peer, claimed):
    detector = Opening(peer)
    trio.run(detector.read, 5432, claimed)
    return detector


@given(st.booleans(), cuts, claims)
def test_a_request_for_tls_is_granted_and_the_name_read(gss_first, cuts, claimed):
    peer = Peer([GSS] * gss_first + [SSL, HELLO], cuts)
    detector = read(peer, claimed)
    assert peer.answers == ([(GSS, b"N"), (GSS + SSL, b"S")] if gss_first else [(SSL, b"S")])
    assert (detector.wire, detector.name, detector.asked_for_tls) == (Wire.TLS, "db.shop.svc", True)
    assert detector.data == HELLO


@given(st.booleans(), start_ups | cancels, cuts, claims)
def test_a_message_in_the_clear_is_known_and_kept_for_the_remote(gss_first, first, cuts, claimed):
    peer = Peer([GSS] * gss_first + [first], cuts)
    detector = read(peer, claimed)
    assert peer.answers == [(GSS, b"N")] * gss_first
    assert (detector.wire, detector.name, detector.asked_for_tls) == (Wire.POSTGRESQL, None, False)
    assert detector.data + b"".join(peer.pieces) == first
    assert postgresql.is_cancel(detector.data) == (first[4] != 0)


@st.composite
def damaged(draw):
    whole = draw(st.sampled_from([SSL, GSS, HELLO]) | start_ups)
    at = draw(st.integers(0, 8))
    return whole[:at] + draw(st.binary(max_size=2)) + whole[at + draw(st.sampled_from([0, 1, 1000])) :]


@given(st.sampled_from([[], [SSL], [GSS], [GSS, SSL]]), st.lists(damaged(), max_size=2), cuts, claims)
@example([], [SSL + message(3, 0) + HELLO], set(), None)
@example([SSL], [message(3, 0), HELLO], set(), None)
@example([GSS], [GSS, SSL, HELLO], set(), None)
def test_any_opening_is_refused_or_loses_only_the_requests_that_were_answered(start, rest, cuts, claimed):
    peer = Peer(start + rest, cuts)
    try:
        detector = read(peer, claimed)
    except Refusal as refusal:
        assert refusal.result is Result.BAD_OPENING
        return
    answers = b"".join(answer for _, answer in peer.answers)
    assert {b"": b"", b"N": GSS, b"S": SSL, b"NS": GSS + SSL}[answers] + detector.data == peer.sent
    assert detector.asked_for_tls == answers.endswith(b"S")
    if detector.asked_for_tls:  # nothing in the clear may pass for part of the TLS session
        assert (detector.wire, detector.data[0]) == (Wire.TLS, 22)


@given(st.sampled_from([b"", b"S", b"N", b"E"]), st.binary(max_size=20))
def test_a_remote_must_answer_with_an_s_and_no_more(first, rest):
    remote = Peer([first + rest])
    if first + rest == b"S":
        trio.run(ask_for_tls, remote)
    else:
        with pytest.raises(Refusal) as caught:
            trio.run(ask_for_tls, remote)
        assert caught.value.result is Result.CONNECT_FAILED
    assert remote.answers == [(b"", SSL)]
