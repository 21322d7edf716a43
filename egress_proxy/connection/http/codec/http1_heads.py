"""Parses HTTP/1 heads. A field that nobody edits goes on byte for byte.

Requests are held to the letter of RFC 9112, since a request that we and the remote frame differently
could smuggle a Host past us. Responses are read only as far as is needed to find their end.
"""

import re

from msgspec import Struct

from egress_proxy.connection.http.codec.http1_framing import CHUNKED, ENDLESS
from egress_proxy.connection.http.codec.message import (
    HTTPS_URL,
    NOTED_IN_REQUESTS,
    NOTED_IN_RESPONSES,
    Change,
    FieldNames,
    FixedFields,
)
from egress_proxy.connection.http.codec.syntax import FIELD, TOKEN, bad_request, check_field, split_target
from egress_proxy.model.names import Endpoint, parse_host

_OTHERS = rb"(?:(?![Hh](?i:ost):)%s)*+" % FIELD
_REQUEST = re.compile(
    rb"(%s) ([!-~\x80-\xff]++) HTTP/1\.([01])\r\n%s(?:(?i:host):[ \t]*+([^\0\r\n]*+)\r\n%s)?\r\n"
    % (TOKEN, _OTHERS, _OTHERS)
).fullmatch
_CONNECT = re.compile(
    rb"CONNECT ([-\w.]{1,254}|\[[0-9A-Fa-f:.]{2,45}\]):([0-9]{1,5}) HTTP/1\.[01]\r?\n"
).match
_STATUS = re.compile(rb"HTTP/1\.[0-9][ \t\v\f]++([0-9]{3})\s").match
_FIELDS = re.compile(rb"\n([^:\r\n]++):[ \t]*+([^\r\n]*+)").findall
_FOLD = re.compile(rb"\r?\n[ \t]++")
_ENDS_CHUNKED = re.compile(rb"(?:\A|[\s,])chunked[\s,]*+\Z").search
_IN_REQUEST, _IN_RESPONSE = (
    # A folded line is noted with no name.
    re.compile(rb"\n(?:(%s)[ \t]*+:[ \t]*+([^\r\n]*+)|[ \t])" % b"|".join(sorted(names))).findall
    for names in (NOTED_IN_REQUESTS, NOTED_IN_RESPONSES)
)
# After these upgrades a client could name any host again, out of our sight.
_ESCAPES = re.compile(rb"h2|http|tls").search
_BODILESS = frozenset([*range(200), 204, 304])
_UPGRADE, _TRANSFER_ENCODING = FieldNames([b"upgrade"]), FieldNames([b"transfer-encoding"])


class _Head(Struct, gc=False):
    text: bytes
    length: int  # of the body; or CHUNKED, or ENDLESS
    noted: dict[bytes, bytes]  # in lower case

    def has(self, names: FieldNames) -> bool:
        return bool(names.lines.search(self.text))

    def values(self, names: FieldNames) -> bytes:
        return b",".join([line[2] for line in names.lines.findall(self.text)]).lower()

    def edit(self, names: FieldNames, change: Change) -> None:
        self.text = names.lines.sub(lambda line: _changed(line, change), self.text)

    def drop(self, names: FieldNames) -> None:
        self.text = names.lines.sub(b"", self.text)

    def add(self, name: bytes, value: bytes) -> None:
        check_field(name, value)
        self.text = b"%s\r\n%s: %s\r\n\r\n" % (self.text.rstrip(b"\r\n"), name, value)
        self.noted[name.lower()] = value.lower()


def _changed(line: re.Match[bytes], change: Change) -> bytes:
    name, colon, value, end = line.groups()
    changed = change(name.lower(), value)
    return b"" if changed is None else b"\n" + name + colon + changed + end


class Http1Request(_Head):
    """In `text` a NUL, which no head may hold, stands where `host` goes."""

    method: bytes
    path: bytes
    host: bytes | None
    minor: bytes
    original: bytes
    upgrades: bool = False

    @property
    def has_body(self) -> bool:
        return self.length != 0

    def as_it_came(self) -> "Http1Request":
        return parse_request(self.original)

    def fields(self) -> list[tuple[bytes, bytes]]:
        return [(name.lower(), value.rstrip(b" \t")) for name, value in _FIELDS(self.text)]

    def set_path(self, path: bytes) -> None:
        start = len(self.method) + 1
        self.text, self.path = self.text[:start] + path + self.text[start + len(self.path) :], path

    def set(self, fields: FixedFields) -> None:
        self.text = fields.clients_lines.sub(b"", self.text)[:-2] + fields.lines
        for name in fields.names.intersection(self.noted):
            del self.noted[name]


class Http1Response(_Head):
    status: int


def parse_request(head: bytes) -> Http1Request:
    if not (found := _REQUEST(head)):
        twice = head.lower().count(b"\nhost:") > 1
        raise bad_request("the request has two Host headers" if twice else "the request's head is malformed")
    method, path, minor, host = found.groups()
    if host is not None:
        start, end = found.span(4)
        text, host = head[:start] + b"\0" + head[end:], host.rstrip(b" \t")
    elif minor == b"0":
        text = head[:-2] + b"Host: \0\r\n\r\n"
    else:
        raise bad_request("the request has no Host header")
    request = Http1Request(text, 0, {}, method, path, host, minor, head)
    if found_fields := _IN_REQUEST(head.lower()):
        request.noted.update(found_fields)
        _frame_request(request, found_fields)
    if path[0] != 47 or method.upper() == b"CONNECT":  # 47 is a slash
        authority, request.path = split_target(method, path)
        request.text = request.text[: found.start(2)] + request.path + request.text[found.end(2) :]
        request.host = authority or host
        if path[:6].lower() == b"https:":
            request.noted[HTTPS_URL] = b""
    return request


def parse_connect(head: bytes) -> Endpoint:
    """Its fields say nothing that we use, and many clients send none."""
    if not head.startswith(b"CONNECT "):
        raise bad_request("this port takes CONNECT and https URLs; set HTTPS_PROXY, and not HTTP_PROXY", 405)
    try:
        if not (found := _CONNECT(head)) or not 0 < int(found[2]) < 65536:
            raise ValueError
        return Endpoint(parse_host(found[1].decode()), int(found[2]))
    except ValueError:
        raise bad_request("CONNECT needs a host and a port") from None


def _frame_request(request: Http1Request, found: list[tuple[bytes, bytes]]) -> None:
    if len(fields := request.noted) < len(found):
        names = [name for name, _ in found]
        if any(names.count(name) > 1 for name in (b"content-length", b"transfer-encoding", b"upgrade")):
            raise bad_request("the request repeats Content-Length, Transfer-Encoding or Upgrade")
    coding, length = fields.get(b"transfer-encoding"), fields.get(b"content-length")
    if coding is None:
        if (number := 0 if length is None else _number(length)) is None:
            raise bad_request("Content-Length is not a number")
        request.length = number
    elif length is not None:
        raise bad_request("the request has both Content-Length and Transfer-Encoding")
    elif coding.rstrip(b" \t") != b"chunked" or request.minor == b"0":
        raise bad_request("the only Transfer-Encoding that is relayed is HTTP/1.1's chunked")
    else:
        request.length = CHUNKED
    if b"upgrade" in fields:
        request.upgrades = request.method != b"HEAD" and not _ESCAPES(fields[b"upgrade"])
        if not request.upgrades:
            request.drop(_UPGRADE)


def parse_response(head: bytes, to_head: bool) -> Http1Response | None:
    """None if it is not HTTP/1. `to_head`: it answers a HEAD."""
    if head.startswith(b"HTTP/1.1 200 "):
        status = 200
    elif found := _STATUS(head):
        status = int(found[1])
    else:
        return None
    fields = dict(noted := _IN_RESPONSE(head.lower()))
    if b"" in fields:  # a proxy unfolds these (RFC 9112, 5.2)
        return parse_response(_FOLD.sub(b" ", head), to_head)
    if status in _BODILESS or to_head:
        length = ENDLESS if status == 101 else 0
        if b"transfer-encoding" in fields and not to_head:
            # Some clients would wait for a last chunk, and others would choke on one. So none is announced.
            head = _TRANSFER_ENCODING.lines.sub(b"", head)
    elif b"transfer-encoding" in fields:
        length = CHUNKED if _ENDS_CHUNKED(fields[b"transfer-encoding"]) else ENDLESS
    elif (
        (text := fields.get(b"content-length", b"")).isdigit()
        and len(text) < 19
        and len(fields) == len(noted)
    ):
        length = int(text)
    else:
        length = _stated_length([value for name, value in noted if name == b"content-length"])
    return Http1Response(head, length, fields, status)


def _stated_length(values: list[bytes]) -> int:
    """A list of equal lengths is one length (RFC 9110, 8.6). What is no length is left to the client."""
    lengths = {_number(each) for value in values for each in value.split(b",")}
    if len(lengths) > 1:
        raise bad_request("the response has two different lengths")
    return ENDLESS if not lengths or (length := lengths.pop()) is None else length


def _number(text: bytes) -> int | None:
    digits = text.strip(b" \t")
    return int(digits[-18:]) if digits.isdigit() and len(digits.lstrip(b"0")) <= 18 else None
