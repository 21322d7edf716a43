import csv
import socket
import subprocess
import sys
from itertools import islice, pairwise, tee
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egress_proxy.connection.downstream.hello import MAX_HELLO, Hello, HelloReader, whole_hello
from egress_proxy.model.results import Refusal, Result
from tests.support.hellos import in_records
from tests.support.programs import need

CAPTURES = Path(__file__).resolve().parents[4] / "shared" / "hellos"
NOT_A_RECORD = "zeek-sslv2-framing.bin"
NAME = "pay.shop.svc"


def sized(data, width=2):
    return len(data).to_bytes(width) + data


def extension(kind, data):
    return kind.to_bytes(2) + sized(data)


def sni(*names):
    return extension(0, sized(b"".join(b"\0" + sized(name) for name in names)))


def alpn(*protocols):
    return extension(16, sized(b"".join(sized(protocol, 1) for protocol in protocols)))


def message(*extensions):
    fixed = b"\3\3" + bytes(32) + sized(b"", 1) + sized(b"\x13\x01") + sized(b"\0", 1)
    return b"\1" + sized(fixed + sized(b"".join(extensions)), 3)


def cut(data, points):
    return [data[a:b] for a, b in pairwise(sorted({0, len(data), *(p % len(data) for p in points)}))]


def records(data, points=None):
    pieces = cut(data, range(0, len(data), 16384) if points is None else points)
    return b"".join(b"\x16\3\1" + sized(piece) for piece in pieces)


def read(pieces):
    """The first verdict: a hello, a refusal's result, or None."""
    pieces, again = tee(pieces)
    verdict = first_verdict(HelloReader().feed, pieces)
    assert first_verdict(whole_hello, islice(again, 1)) in (
        None,
        verdict,
    )  # the short cut agrees, or abstains
    return verdict


def first_verdict(feed, pieces):
    try:
        return next(filter(None, map(feed, pieces)), None)
    except Refusal as refusal:
        return refusal.result


def test_the_usual_hello_takes_the_short_cut():
    assert whole_hello(records(message(sni(NAME.encode()), alpn(b"h2")))) == (NAME, (b"h2",))


def captures():
    if not CAPTURES.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason="the captured hellos are not here"))]
    rows = csv.DictReader((CAPTURES / "index.tsv").read_text().splitlines(), delimiter="\t")
    return [pytest.param(row, id=row["file"]) for row in rows]


@pytest.mark.parametrize("row", captures())
def test_captured_hello_whole_and_cut_at_every_byte(row):
    data = (CAPTURES / row["file"]).read_bytes()
    protocols = () if row["alpn"] == "-" else tuple(row["alpn"].encode().split(b","))
    expected = Hello(None if row["sni"] == "-" else row["sni"], protocols)
    if row["file"] == NOT_A_RECORD:
        expected = Result.BAD_OPENING
    assert read([data]) == read(cut(data, range(len(data)))) == expected
    assert {read([data[:at], data[at:]]) for at in range(len(data))} == {expected}


PYTHON = """
import socket, ssl
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.set_alpn_protocols(['http/1.1'])
context.wrap_socket(socket.create_connection(('127.0.0.1', PORT)), server_hostname='NAME')
"""
NODE = "tls.connect({host: '127.0.0.1', port: PORT, servername: 'NAME', ALPNProtocols: ['http/1.1']})"
CLIENTS = {
    "python": ["-c", PYTHON],
    "node": ["-e", NODE],
    "curl": ["-q", "--http1.1", "--noproxy", "*", "--connect-to", "::127.0.0.1:PORT", "https://NAME/"],
    "openssl": ["s_client", "-connect", "127.0.0.1:PORT", "-servername", "NAME", "-alpn", "http/1.1"],
}


@pytest.mark.parametrize("client", CLIENTS)
def test_hello_of_a_real_client(client):
    program = sys.executable if client == "python" else need(client)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        port = str(listener.getsockname()[1])
        command = [program, *(word.replace("PORT", port).replace("NAME", NAME) for word in CLIENTS[client])]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                with listener.accept()[0] as peer:
                    peer.settimeout(30)
                    assert read(iter(lambda: peer.recv(65536), b"")) == (NAME, (b"http/1.1",))
            finally:
                process.kill()


SAMPLE = message(extension(0x0A0A, b""), sni(b"Pay.Shop."), alpn(b"h2", b"http/1.1"), extension(21, bytes(9)))
points = st.lists(st.integers(0, 999))


@given(points, points)
def test_cuts_and_record_splits_do_not_matter(splits, cuts):
    data = records(SAMPLE, splits)
    assert read(cut(data, cuts)) == ("Pay.Shop.", (b"h2", b"http/1.1"))
    assert read(cut(data[:-1], cuts)) is None


@settings(max_examples=400)
@given(st.dictionaries(st.integers(0, len(SAMPLE) + 4), st.integers(0, 255), min_size=1, max_size=4), points)
def test_damage_raises_only_refusals_and_cuts_do_not_change_the_verdict(changes, cuts):
    data = bytes(changes.get(at, byte) for at, byte in enumerate(records(SAMPLE)))
    assert read(cut(data, cuts)) == read([data])


REFUSED = {
    "an alert": b"\x15\3\1\0\2",
    "an empty record": b"\x16\3\1\0\0",
    "a record too large, by its header": b"\x16\3\1\x40\x01",
    "a hello too large, by its header": records(b"\1" + (MAX_HELLO + 1).to_bytes(3)),
    "a ServerHello": records(b"\2" + SAMPLE[1:]),
    "two name extensions": records(message(sni(b"a"), sni(b"b"))),
    "two names": records(message(sni(b"a", b"b"))),
    "an empty name": records(message(sni(b""))),
    "an empty protocol": records(message(alpn(b"h2", b""))),
    "an extension that overruns": records(message(sni(b"abc")[:-1])),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    assert read([REFUSED[case]]) is Result.BAD_OPENING


def test_the_largest_hello_is_read():
    room = MAX_HELLO + 4 - len(message(extension(21, b""), sni(b"last")))
    assert read([records(message(extension(21, bytes(room)), sni(b"last")))]) == ("last", ())


def steps_to_read(data):
    """The lines of Python that are run, when it comes in small pieces."""
    reader, steps = HelloReader(), 0

    def count(*_):
        nonlocal steps
        steps += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        hellos = [reader.feed(data[at : at + 7]) for at in range(0, len(data), 7)]
    finally:
        sys.settrace(before)
    assert hellos[-1]
    return steps


@pytest.mark.parametrize("record", [1, 100, 16384])
@pytest.mark.parametrize(
    "filled",
    [lambda n: sni(b"a." * n), lambda n: alpn(*[b"a"] * n), lambda n: extension(21, b"") * n],
    ids=["name", "protocols", "extensions"],
)
def test_work_is_linear_in_the_hellos_size(filled, record):
    small, large = (steps_to_read(in_records(bytes(5) + message(filled(n)), record)) for n in (500, 5000))
    assert large < 11 * small
