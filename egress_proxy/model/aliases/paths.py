"""How servers may read a request's path and query, where they differ.

A server may decode a path more than once, split it at an encoded / or a backslash, merge slashes,
drop a segment's ;parameters, and end the path at a decoded ; ? or #.
"""

import re
from typing import NamedTuple

DECODINGS = 3  # a gateway, a server and an application may each decode a path
SLASHES, ENDINGS = b"/\\", b";?#"

_NOT_DELIMITERS = bytes(byte for byte in range(256) if byte not in SLASHES + ENDINGS)
_ESCAPE = re.compile(rb"%(?=[0-9A-Fa-f]{2})")
_MALFORMED = re.compile(rb"#|%(?![0-9A-Fa-f]{2})").search
_UNBOUNDED = re.compile(
    rb"\A/[/\\;]"  # what follows may be taken for a host
    rb"|[/\\]\.\.? *+(?:[/\\;?#]|\Z)"  # Windows drops the spaces
    rb"|[\0-\x1f\x7f]"
    rb"|[\xc0\xc1]|\xe0[\x80-\x9f]|\xf0[\x80-\x8f]"  # overlong UTF-8, which can spell any of these
).search
_EMPTY_PIECE = re.compile(rb"\A[/\\;?#]|[/\\][/\\]|[/\\]\Z").search
_PARAMETERS = re.compile(rb"(?:\A|[&;])([^&;=]{7,}+)=([^&;]++)").findall  # none is shorter than _method
# _method and its spellings in PHP, Salesforce's _HttpMethod, Google's $httpMethod, and the headers' names.
_OVERRIDING = re.compile(
    rb"(?i)(?:[ ._$]++(?:http_?)?method(?:_?override)?"
    rb"|[ ._$]*+x[-_. ](?:http[-_. ])?method(?:[-_. ]override)?)"
    rb" *+(?:[\[\0]|\Z)"
).match


class Segment(NamedTuple):
    """A path segment that is not plain text, analysed once for all the rules."""

    text: bytes  # decoded once
    stable: bool  # decoding it again changes nothing
    delimiters: int  # how many bytes of it some server ends a segment at
    splits: bool  # it may be read as several segments
    ends: bool  # the path may be read as ending inside it
    hollow: bool  # a reading has an empty segment there


def _unquote(text: bytes) -> bytes:
    """urllib's unquote_to_bytes, less its Python loop, in which a long path would hold up other tenants."""
    if b"%" not in text:
        return text
    return _ESCAPE.sub(rb"\\x", text.replace(b"\\", b"\\\\")).decode("unicode_escape").encode("latin-1")


def decoded(text: bytes) -> bytes:
    for _ in range(DECODINGS):
        text = _unquote(text)
    return text


def delimiters(text: bytes) -> bytes:
    return text.translate(None, _NOT_DELIMITERS)


def read_segment(raw: bytes) -> Segment:
    once, last = _unquote(raw), decoded(raw)
    found = delimiters(last)
    splits, ends = (any(byte in found for byte in kind) for kind in (SLASHES, ENDINGS))
    return Segment(once, once == last, len(found), splits, ends, bool(_EMPTY_PIECE(last)))


def flaw(path: bytes) -> str | None:
    """Why the path could be read as almost any other, so that no rule covers it."""
    if not path.startswith(b"/"):
        return "no leading /"
    if _MALFORMED(path):
        return "a #, or a % that is no escape"
    last = decoded(path)  # decoding takes none of these away
    if _UNBOUNDED(last):
        return "a dot segment, a leading //, a control character or overlong UTF-8"
    return "too many layers of encoding" if _unquote(last) != last else None


def overriding_methods(query: bytes) -> set[bytes]:
    """The methods that a framework may take from the query, in place of the request's own."""
    if b"method" not in decoded(query).lower():
        return set()
    parameters = _PARAMETERS(query.replace(b"+", b" "))
    return {decoded(value).upper() for name, value in parameters if _OVERRIDING(decoded(name))}
