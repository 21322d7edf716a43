"""Three times the text is no more than three times the work, wherever a client or its remote puts it."""

import re
import sys
from importlib import import_module
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.work import CountedPattern, Meter

GET, OK = b"GET /a HTTP/1.1\r\nHost: pay.shop.svc\r\n", b"HTTP/1.1 200 OK\r\n"
REQUESTS = [
    b"GET /%s HTTP/1.1\r\nHost: pay.shop.svc\r\n\r\n",
    b"GET http://%s/ HTTP/1.1\r\nHost: pay.shop.svc\r\n\r\n",
    b"GET /a HTTP/1.1\r\nHost: %s\r\n\r\n",
    GET + b"Transfer-Encoding: chunked\r\n\r\n%s\r\n",
    GET + b"Transfer-Encoding: chunked\r\n\r\n0\r\n%s\r\n\r\n",
    GET + b"%s: a\r\n\r\n",
    GET + b"Referer: https://%s/\r\n\r\n",
    *(
        GET + name + b": %s\r\n\r\n"
        for name in b"Origin Connection Authorization Accept-Encoding Upgrade Content-Length".split()
    ),
]
RESPONSES = [
    OK + b"\r\n%s",
    OK + b"Transfer-Encoding: chunked\r\n\r\n%s\r\n",
    OK + b"%s: a\r\n\r\n",
    OK + b"Location: https://%s/\r\n\r\n",
    *(
        OK + b"Content-Length: 0\r\n" + name + b": %s\r\n\r\n"
        for name in b"Link Refresh WWW-Authenticate Set-Cookie Connection Keep-Alive Content-Type".split()
    ),
]
WORDS = [
    *(bytes([each]) for each in b'a0. \t,;:=/"\\<%'),
    b"%2f",
    b"realm",
    b"domain",
    b"\r\nConnection: ",
    b"sk_l",
]
units = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map(b"".join)
meter = Meter()


@pytest.fixture(scope="module")
def exchange():
    """A copy of the product, made with counted patterns, that has every request feature switched on."""
    with patch.dict(sys.modules), patch.object(re, "_compile", meter.compiler(re._compile)):
        for name in [name for name in sys.modules if name.startswith("egress_proxy")]:
            del sys.modules[name]
        sys.modules.pop("tests.support.rewriters", None)
        yield import_module("tests.support.rewriters").exchange_with_everything


def grows_linearly(work):
    return meter.measure(lambda: work(270)) < 3.3 * meter.measure(lambda: work(90))


@settings(max_examples=30)
@given(st.sampled_from(REQUESTS), units)
@example(GET + b"Referer: https://%sa/\r\n\r\n", b"a.")
@example(GET + b"Connection: close%s\r\n\r\n", b" ,")
def test_requests(exchange, template, unit):
    assert grows_linearly(lambda count: exchange(template % (unit * count), OK + b"\r\n"))


@settings(max_examples=30)
@given(st.sampled_from(RESPONSES), units)
@example(OK + b"Location: https://%sa/\r\n\r\n", b"a.")
def test_responses(exchange, template, unit):
    assert grows_linearly(lambda count: exchange(GET + b"\r\n", template % (unit * count)))


def test_the_meter_sees_a_quadratic_pattern_and_a_quadratic_loop():
    def parents(count):
        name = "a." * count
        while name := name.partition(".")[2]:
            pass

    pattern = CountedPattern(re.compile(" +x"), meter)
    assert not grows_linearly(lambda count: pattern.search(" " * count))
    assert not grows_linearly(parents)
    assert grows_linearly(lambda count: pattern.match(" " * count))
