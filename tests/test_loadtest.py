"""The load tests' own instruments: each check can fail, and a run that shows nothing is void."""

import json
import os
import socket
import ssl
import time
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from loadtest.profile.__main__ import CELLS, RECORDED, grown
from loadtest.soak import __main__ as soak
from loadtest.soak import remote as soak_remote
from loadtest.soak import reuse, stage
from loadtest.soak.traffic import Traffic
from loadtest.soak.verdict import Check, judge_extras, judge_traffic
from loadtest.soak.wire import Call, receive, send
from loadtest.support.delay import Relay
from tests.support.programs import need
from tests.support.remotes import PUBLIC_CA
from tests.support.waiting import background, wait_for

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a measurement needs two cores")


@pytest.fixture
def programs():
    need("etcd")
    need("kube-apiserver")


@pytest.fixture
def borrowed_cluster(api_server, monkeypatch):
    contents = api_server.contents()
    monkeypatch.setattr(stage, "start_cluster", lambda _: api_server)
    yield
    api_server.keep_only(contents)


def test_a_soak_whose_cluster_does_not_start_is_void(programs, tmp_path, monkeypatch):
    (tmp_path / "etcd").symlink_to(need("false"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    result = CliRunner().invoke(soak.main)
    assert (result.exit_code, "the run is void" in result.output) == (2, True)


def test_a_soak_whose_ramp_does_not_start_is_void(borrowed_cluster, monkeypatch):
    monkeypatch.setattr(stage, "FLAGS", ["--no-such-flag"])
    result = CliRunner().invoke(soak.main)
    assert (result.exit_code, "--no-such-flag" in result.output) == (2, True)


def test_a_soak_whose_ramp_dies_on_the_way_fails(borrowed_cluster, monkeypatch):
    def crash(stage, _):
        stage.ramp.process.kill()
        stage.ramp.wait_for_event("none such")

    monkeypatch.setattr(soak, "soak", crash)
    result = CliRunner().invoke(soak.main)
    assert (result.exit_code, type(result.exception)) == (1, AssertionError)


@pytest.mark.parametrize(("others_met", "exit_code"), [(True, 2), (False, 1)])
def test_a_soak_that_reused_nothing_is_void_unless_it_missed(monkeypatch, others_met, exit_code):
    traffic = Traffic(0, 0, None)
    monkeypatch.setattr(soak, "Stage", lambda _: SimpleNamespace(traffic=traffic))
    checks = [Check("Another", "", others_met), *reuse.judge_reuse(traffic, [])]
    monkeypatch.setattr(soak, "soak", lambda *_: checks)
    result = CliRunner().invoke(soak.main)
    assert (result.exit_code, result.output.count("| VOID |")) == (exit_code, 2)


class FaultyPool:
    """Talks to the soak's remote in the ramp's place, and has the soak judge what it did."""

    def __init__(self, remote):
        self.remote, self.context = remote, ssl.create_default_context()
        PUBLIC_CA.configure_trust(self.context)
        self.traffic = Traffic(remote.server_port, 0, self.context)

    def connect(self, name="remote.test"):
        connection = HTTPConnection(name)
        connection.auto_open = 0
        plain = socket.create_connection(self.remote.server_address, timeout=10)
        connection.sock = self.context.wrap_socket(plain, server_hostname=name)
        return closing(connection)

    def carry(self, connection, call):
        with self.traffic.visit("shared-http") as (visit, _):
            visit.call = call
            send(connection, call)
            receive(connection, call)

    def unmet(self, voids=False):
        checks = [
            *judge_traffic(self.traffic, self.remote, 0),
            *reuse.judge_reuse(self.traffic, self.remote.arrivals),
        ]
        return [check.name for check in checks if not check.met and check.voids == voids]


@pytest.fixture
def pool():
    with closing(soak_remote.Remote()) as remote:
        yield FaultyPool(remote)


def test_the_soak_finds_a_response_to_another_request_even_with_no_body(pool):
    left = Call("shop", None, 0)
    with pool.connect() as connection, pool.traffic.visit("shared-http"):
        send(connection, left)
        receive(connection, replace(left, seed="the next client's"))
    assert pool.unmet() == ["Responses to another request"]


@pytest.mark.parametrize(("up", "unmet"), [(None, []), (0, ["POSTs that arrived twice"])])
def test_the_soak_finds_a_post_that_was_sent_twice(pool, up, unmet):
    call = Call("shop", up, 100)
    for _ in range(2):
        with pool.connect() as connection:
            pool.carry(connection, call)
    assert pool.unmet() == unmet


@pytest.mark.parametrize(
    ("second", "unmet"), [("shop", []), ("bank", ["Remote connections that served two namespaces"])]
)
def test_the_soak_finds_a_connection_that_changed_namespace(pool, second, unmet):
    with pool.connect() as connection:
        for namespace in ("shop", second):
            pool.carry(connection, Call(namespace, None, 100))
    assert pool.unmet() == unmet


@pytest.mark.parametrize("in_flight", [0, 10], ids=["close arrived", "close on its way"])
@pytest.mark.parametrize(
    ("up", "unmet"), [(0, ["POSTs on such a connection"]), (None, [])], ids=["POST", "GET"]
)
def test_an_idle_close_excuses_nothing(pool, monkeypatch, in_flight, up, unmet):
    monkeypatch.setattr(soak_remote, "LONGEST_IDLE", 0)
    monkeypatch.setattr(soak_remote, "CLOSE_IN_FLIGHT", in_flight)
    call = Call("shop", up, 100)
    with pool.connect(soak_remote.CLOSING_NAME) as connection:
        pool.carry(connection, Call("shop", None, 100))
        time.sleep(0.3)  # For the remote to decide, which does not show while its close is on the way.
        pool.carry(connection, call)
        wait_for(lambda: len(pool.remote.arrivals) == 2)
    assert pool.unmet() == ["Failures that no fault explains", *unmet]
    assert pool.unmet(voids=True) == []


def test_the_soak_finds_a_remote_connection_that_is_never_given_up(pool, monkeypatch):
    monkeypatch.setattr(soak, "SETTLE", 0)
    with pool.connect() as connection, monkeypatch.context() as impatient:
        impatient.setattr(soak, "POOL_EMPTIES", 0)
        pool.carry(connection, Call("shop", None, 100))
        assert not soak.come_to_rest(pool).met
    assert soak.come_to_rest(pool).met


@pytest.mark.parametrize(
    ("alias", "token", "met"),
    [
        ("steady-http", "steady-http 3", True),
        ("steady-http", "", False),
        ("steady-http", "shared-http 3", False),
        ("flaky-http", "steady-http 3", False),
    ],
)
def test_the_soak_finds_a_credential_out_of_place(alias, token, met):
    (traffic := Traffic(0, 0, None)).tokens.add((alias, token))
    assert next(judge_extras(traffic)).met is met


def test_the_profile_fails_when_a_count_grows_by_a_tenth():
    for recorded in json.loads(RECORDED.read_text()).values():
        assert list(recorded["bytecodes"]) == list(recorded["calls"]) == CELLS
    assert grown("calls", {"a": 33.1, "b": 1.9}, {"a": 30.0, "b": 0.6}) == [
        "a takes 33.1 calls, and 30.0 are recorded"
    ]
    assert grown("bytecodes", {"a": 1099, "b": 1101}, {"a": 1000, "b": 1000}) == [
        "b takes 1101 bytecodes, and 1000 are recorded"
    ]


def test_the_delay_charges_for_the_connect_and_for_each_round_trip():
    """These are lower bounds, which a busy machine cannot break."""
    with socket.create_server(("127.0.0.1", 0)) as server, Relay(0, server.getsockname()[1], 100) as relay:
        background(relay.handle_request)
        start = time.monotonic()
        with socket.create_connection(relay.server_address, timeout=10) as near, server.accept()[0] as far:
            for round_trips in (2, 3):
                near.sendall(b"?")
                far.sendall(far.recv(1))
                assert near.recv(1) == b"?"
                assert time.monotonic() - start >= 0.1 * round_trips
            near.shutdown(socket.SHUT_WR)
            assert far.recv(1) == b""
            far.sendall(b"!")
            assert near.recv(1) == b"!"
