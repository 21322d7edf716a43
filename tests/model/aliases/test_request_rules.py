"""How `allow-requests` and `rate-limit` are read, and what the rules allow."""

import re
import sys
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egress_proxy.model.aliases.paths import decoded
from egress_proxy.model.aliases.rules import forbids
from egress_proxy.model.aliases.service import parse_alias
from egress_proxy.model.names import AliasId, covers, parse_long_name
from tests.support.services import service

RULES = "GET /v1/charges/*, post /v1/charges\n* /health, PUT /files/**, GET /a%2Cb/*/é, DELETE /"


def alias(**annotations):
    manifest = service("shop/pay", **annotations)
    return parse_alias(AliasId("shop", "pay"), manifest["metadata"]["annotations"], manifest["spec"])


def objection(line, rules=RULES):
    return forbids(alias(allow_requests=rules).allow_requests, *line.encode().split(b" "))


@pytest.mark.parametrize(
    "line",
    [
        "GET /v1/charges/ch_1",
        "HEAD /v1/charges/ch_1",
        "GET /v1/charges/a.b..c%20d?next=/../;%zz",
        "GET /v1/%63harges/100%25",
        "POST /v1/charges",
        "PROPFIND /health",
        "PUT /files/",
        "PUT /files/a/.well-known/c/",
        "GET /a,b/x/%C3%A9",
        "DELETE /",
    ],
)
def test_allowed(line):
    assert objection(line) is None


@pytest.mark.parametrize(
    "line",
    [
        "GET /v1/charges",
        "GET /v1/charges/",
        "GET /v1/charges/1/refunds",
        "GET /V1/charges/1",
        "get /v1/charges/1",
        "CONNECT /v1/charges/1",
        "POST /v1/charges/",
        "HEAD /v1/charges",
        "GET /healthy",
        "PUT /files",
        "DELETE /x?token=secret",
    ],
)
def test_not_allowed(line):
    assert objection(line).cause == f"no rule allows '{line.partition('?')[0]}'"


@pytest.mark.parametrize(
    "path",
    [
        *("*", "/.", "/a/..", "/a/./b", "/a/%2e%2E/b", "/a/.%2e", "/a/..%20/b", "//a", "/%2fa"),
        *(r"/a\..", "/a%5c..", "/..;b", "/..%3Bb", "/a%2f..", "/..%252Fb", "/%252e%252e/a", "/%25%32%65/a"),
        *("/a/..%3f", "/a/..%23", "/a/..%253F/b"),
        *("/a%2525252541", "/a#/b", "/a%00", "/a%0a", "/%u002e", "/a%", "/%c0%ae%c0%ae/a", "/%e0%80%af"),
    ],
)
def test_no_rule_allows_what_a_remote_might_read_as_another_path(path):
    assert " has " in objection(f"GET {path}", "* /**").cause


@pytest.mark.parametrize(
    "text",
    [
        *("", ",", "GET", "/v1", "GET v1", "GET /a POST /b", "GET|POST /a", "GET https://a.test/"),
        *("GET /a?b=1", "GET /a*", "GET /**/a", "GET /***", "GET /a/../b", "GET /a;b", "GET /a," * 257),
        *("GET /{id", "GET /{a}{b}", "GET /{id:.+}", "GET /a//b"),
    ],
    ids=lambda text: text[:20],
)
def test_unreadable_rules_show_the_right_form(text):
    assert "such as GET /v1/charges/*" in alias(allow_requests=text).problem


@pytest.mark.parametrize(
    "text", ["", "10", "0/s", "-1/s", "1.5/s", "10/week", "10/ms", "٣/s", "9" * 400 + "/s"]
)
def test_an_unreadable_rate_shows_the_right_form(text):
    assert "10/s, 600/m or 1000/h" in alias(rate_limit=text).problem


@pytest.mark.parametrize("bound", [{"rate_limit": " 10 / S "}, {"allow_requests": "GET /"}])
def test_a_way_round_a_bound_makes_the_alias_bad(bound):
    assert alias(**bound).problem is alias(mode="reencrypt", **bound).problem is None
    assert "pass through" in alias(mode="passthrough", **bound).problem
    assert "also-hosts" in alias(mode="reencrypt", also_hosts="cdn.test", **bound).problem


@pytest.mark.parametrize(
    ("text", "understood", "seconds"),
    [
        ("100/min", "100/m", 60),
        ("10000/d", "10000/d", 86400),
        ("10 / sec", "10/s", 1),
        ("5/second", "5/s", 1),
        ("7 requests per Hour", "7/h", 3600),
        ("10r/s", "10/s", 1),
    ],
)
def test_a_rate_as_people_write_it(text, understood, seconds):
    rate = alias(rate_limit=text).rate_limit
    assert (str(rate), rate.share(1).per_second) == (understood, rate.requests / seconds)


@pytest.mark.parametrize(
    ("rule", "allowed", "refused"),
    [
        ("GET /users/{id}/keys", "GET /users/7/keys", "GET /users/7/8/keys"),
        ("GET /files/{name}.json", "GET /files/a.json", "GET /files/.json"),
        ("any /health", "PATCH /health", "PATCH /"),
        ("POST /models/*:generate", "POST /models/m-1.5:generate", "POST /models/m:delete"),
        ("POST /models/*:generate", "POST /models/m%3Agenerate", "POST /models/m:delete%3F:generate"),
        ("GET /**", "GET /@acme%2fwidget", "GET /@acme%2f..%2fwidget"),
        ("GET /npm/**", "GET /npm/a%23b%3Bc;d//e%5C", "GET /npm%2fa"),
        ("GET /projects/*/**", "GET /projects/group%2Fapp/issues", "GET /projects/group%23/issues"),
        (
            "GET /projects/group%2Fapp/*",
            "GET /projects/group%2Fapp/issues",
            "GET /projects/group%2Fapp/a%2Fb",
        ),
        ("GET /tags/*", "GET /tags/c%23", "GET /tags/%23c"),
        ("GET /tags/*", "GET /tags/a%3Bb", "GET /tags/a%252Fb"),
        ("GET /v1/*/public", "GET /v1/a%20b/public", "GET /v1/admin%23/public"),
    ],
)
def test_a_rule_allows_a_path_if_it_covers_every_reading(rule, allowed, refused):
    assert objection(allowed, rule) is None
    assert objection(refused, rule)


@given(st.lists(st.sampled_from([b"%", b"25", b"5c", b"\\", b"x41", b"N{", b"\n"]) | st.binary(max_size=2)))
def test_decoding_agrees_with_urllib(pieces):
    text = b"".join(pieces)
    assert decoded(text) == unquote_to_bytes(unquote_to_bytes(unquote_to_bytes(text)))


def readings(path):
    """Of servers that decode up to three times, and treat each delimiter in any of the known ways."""
    found = {path}
    ways = [
        *[unquote_to_bytes] * 3,
        lambda text: text.replace(b"\\", b"/"),
        lambda text: re.sub(rb";[^/]*", b"", text),
        lambda text: re.split(rb"[?#]", text)[0],
        lambda text: text.partition(b";")[0],
        lambda text: re.sub(rb"//+", b"/", text),
    ]
    for way in ways:
        found |= set(map(way, found))
    return found


PIECES = ["/", "/", "a", "a", ":x", ".", "%2f", "%252f", "%23", "%3f", "%3B", ";", "\\"]
MEANINGS = {
    "/a/**": rb"/a/.*",
    "/a/*": rb"/a/[^/]+",
    "/a/*/**": rb"/a/[^/]+/.*",
    "/a/*/a": rb"/a/[^/]+/a",
    "/a/*:x": rb"/a/[^/]+:x",
}


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES), max_size=5), st.sampled_from(["", "/a", ":x"]))
def test_no_reading_of_an_allowed_path_leaves_its_rule(pieces, end):
    path = f"/a/{''.join(pieces)}{end}"
    for rule, meaning in MEANINGS.items():
        if not objection(f"GET {path}", f"GET {rule}"):
            for reading in readings(path.encode()):
                assert re.fullmatch(meaning, reading) and not {b".", b".."} & {*reading.split(b"/")}, rule


@pytest.mark.parametrize(
    "query",
    [
        *(
            "_method=DELETE",
            "a=1&_METHOD=delete",
            "a=1;_method=DELETE",
            "%5Fmeth%6Fd=DELETE",
            ".method=DELETE",
        ),
        *("_method[]=DELETE", "_method=POST&_method=DELETE", "_HttpMethod=DELETE", "%24httpMethod=DELETE"),
        "x-http-method-override=DELETE",
    ],
)
def test_a_method_in_the_query_needs_a_rule_too(query):
    assert "overrides its method" in objection(f"POST /charges/1?{query}", "POST /charges/*").cause


@pytest.mark.parametrize(
    "query", ["_method=put", "_method=", "payment_method=card", "method=card", "q=_method"]
)
def test_other_queries_are_left_alone(query):
    assert objection(f"POST /charges/1?{query}", "POST /charges/*, PUT /charges/*") is None


def work(function, text):
    """Calls made, and the bytes that the text methods among them were called on."""
    total = 0

    def count(_frame, event, called):
        nonlocal total
        subject = getattr(called, "__self__", None) if event == "c_call" else None
        total += 1 + (len(subject) if isinstance(subject, str | bytes) else 0)

    sys.setprofile(count)
    try:
        function(text)
    finally:
        sys.setprofile(None)
    return total


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*PIECES, "a.", "%25", "?", "&", "_method=a"]), min_size=1, max_size=3))
def test_work_is_linear_in_a_clients_text(pieces):
    rules = alias(allow_requests=RULES).allow_requests
    for function in (
        lambda text: forbids(rules, b"PUT", b"/files/" + text.encode()),
        lambda text: forbids(rules, b"PUT", b"/files/a?" + text.encode()),
        lambda text: covers(["*.test"], text),
        lambda text: parse_long_name(text, ["cluster.local"]),
    ):
        assert work(function, "".join(pieces) * 2400) < 10 * work(function, "".join(pieces) * 300)
