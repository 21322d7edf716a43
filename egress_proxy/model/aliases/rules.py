"""`allow-requests`: which methods and paths may reach a remote."""

import re
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from egress_proxy.model.aliases import paths
from egress_proxy.model.names import quote
from egress_proxy.model.results import Reason

FORM = "write METHOD /PATH with commas between, such as GET /v1/charges/*, POST /v1/charges, * /health"
MAX_RULES = 256  # each request may be compared with all of them, on a worker that tenants share

_RULE = re.compile(r"(\*|[A-Za-z][-_A-Za-z]*)\s+(/[^\s?]*)").fullmatch
_WILDCARD = re.compile(r"\*|\{[-\w]+\}")
_OPEN_ENDED = re.compile(r"[^/*]\*\Z").search  # /v1/charges*
_PLAIN = re.compile(rb"(?:/[-\w][-.\w]*+)++/?").fullmatch  # most paths, and they need no closer look
_ADD_ONE = "add one to egress-proxy/allow-requests"


class Wildcard(NamedTuple):
    """A `*` in a rule. It matches one byte or more, within a segment."""

    before: bytes = b""
    after: bytes = b""

    def matches(self, text: bytes) -> bool:
        before, after = self
        return len(text) > len(before) + len(after) and text.startswith(before) and text.endswith(after)


_ANY_SEGMENT = Wildcard()


class Rule(NamedTuple):
    method: bytes
    path: str  # as it was written
    segments: tuple[bytes | Wildcard, ...]  # decoded
    any_depth: bool  # a ** follows them

    def __str__(self) -> str:
        return f"{self.method.decode()} {self.path}"

    def covers(self, method: bytes, segments: list[bytes]) -> bool:
        """The plain reading of a path: split at each /, then decoded once."""
        if self.method not in (method, b"*") and (self.method, method) != (b"GET", b"HEAD"):
            return False
        spare = len(segments) - len(self.segments)
        if spare <= 0 if self.any_depth else spare:
            return False
        for at, wanted in enumerate(self.segments):  # a loop, since this runs for every request
            if segments[at] != wanted and (isinstance(wanted, bytes) or not wanted.matches(segments[at])):
                return False
        return True

    def covers_other_readings(self, segments: list[paths.Segment]) -> bool:
        """Whether a path that matches also does so however a server reads it. Under ** it always does."""
        only_stars_follow = True
        for at in reversed(range(len(self.segments))):
            wanted, segment = self.segments[at], segments[at]
            if wanted == _ANY_SEGMENT:
                may_split = self.any_depth and only_stars_follow
                may_end = not self.any_depth and at == len(self.segments) - 1
                if segment.hollow or (segment.splits and not may_split) or (segment.ends and not may_end):
                    return False
                continue
            only_stars_follow = False
            if isinstance(wanted, Wildcard):
                written = len(paths.delimiters(wanted.before + wanted.after))
                if not segment.stable or segment.delimiters != written:
                    return False
        return True


def parse_rules(items: list[str]) -> tuple[Rule, ...]:
    if not 0 < len(items) <= MAX_RULES:
        raise ValueError(f"expected 1 to {MAX_RULES} rules; {FORM}")
    return tuple(map(_parse_rule, items))


def _parse_rule(text: str) -> Rule:
    if not (found := _RULE(text)):
        raise ValueError(f"{quote(text)} is not a method and a path with no query; {FORM}")
    method, path = found[1].upper(), found[2]
    if flaw := paths.flaw(path.encode()):
        raise ValueError(f"{quote(text)} would allow nothing, as its path has {flaw}; {FORM}")
    if "//" in path or paths.delimiters(paths.decoded(path.encode())).strip(b"/"):
        raise ValueError(f"{quote(text)} has // or one of \\ ; ? #, which servers read differently; {FORM}")
    parts = path.split("/")[1:]
    if any_depth := parts[-1] == "**":
        parts.pop()
    try:
        if _OPEN_ENDED(path):
            raise ValueError("a last * could mean any depth: write /** for that, or {name} for one segment")
        segments = tuple(map(_parse_segment, parts))
    except ValueError as error:
        raise ValueError(f"in {quote(text)}, {error}; {FORM}") from None
    return Rule(b"*" if method == "ANY" else method.encode(), path, segments, any_depth)


def _parse_segment(text: str) -> bytes | Wildcard:
    pieces = _WILDCARD.split(text)
    if len(pieces) > 2:
        raise ValueError("a segment may have one * or {name}, and a ** must be the last segment")
    if any("{" in piece or "}" in piece for piece in pieces):
        raise ValueError("braces may hold only a name, as in {id}")
    return Wildcard(*map(unquote_to_bytes, pieces)) if len(pieces) == 2 else unquote_to_bytes(text)


def forbids(rules: tuple[Rule, ...], method: bytes, target: bytes, show_path: bool = True) -> Reason | None:
    """Why the request may not go on. The words never hold its query."""
    path, _, query = target.partition(b"?")
    odd = None
    if _PLAIN(path):
        segments = path[1:].split(b"/")
    elif flaw := paths.flaw(path):
        return Reason(f"{_shown(method, path, show_path)} has {flaw}", "send the path in its plain form")
    else:
        depth = max(len(rule.segments) for rule in rules)  # what lies deeper can only be under a **
        odd = [paths.read_segment(raw) for raw in path[1:].split(b"/", depth)]
        segments = [segment.text for segment in odd]
    if not _allowed(rules, method, segments, odd):
        shown = _shown(method, path, show_path)
        if odd and _allowed(rules, method, segments, None):
            cause = f"{shown} has an encoded / or one of \\ ; ? #, and no rule allows every reading of that"
            return Reason(cause, "end a rule with /** ahead of that segment")
        return Reason(f"no rule allows {shown}", _ADD_ONE)
    others = paths.overriding_methods(query) if query else None
    if others and (len(others) > 1 or not _allowed(rules, others.pop(), segments, odd)):
        shown = _shown(method, path, show_path)
        return Reason(f"the query of {shown} overrides its method, and no rule allows that", _ADD_ONE)
    return None


def _allowed(
    rules: tuple[Rule, ...], method: bytes, segments: list[bytes], odd: list[paths.Segment] | None
) -> bool:
    for rule in rules:
        if rule.covers(method, segments) and (not odd or rule.covers_other_readings(odd)):
            return True
    return False


def _shown(method: bytes, path: bytes, show_path: bool) -> str:
    """A path may hold a secret, as Telegram's and Slack's do."""
    if show_path:
        return quote((method + b" " + path).decode("latin-1"))
    return f"a {quote(method.decode('latin-1'))} request"
