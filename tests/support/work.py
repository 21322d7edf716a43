"""Counts the work that the product does, so that a test of growth needs no clock.

Work is the calls made, the bytes that string methods go through, and the steps of each regular expression.
`re` does not tell its steps, so each match is made again by a small backtracking matcher that counts them.
"""

import sys
from functools import cache
from re import _compiler, _parser

SCANNING = {
    "partition",
    "rpartition",
    "split",
    "lower",
    "strip",
    "lstrip",
    "rstrip",
    "replace",
    "count",
    "encode",
}


class Meter:
    def __init__(self):
        self.work = None  # while it is not measuring

    def measure(self, function):
        self.work = 0
        sys.setprofile(self._on_call)
        try:
            function()
        finally:
            sys.setprofile(None)
        work, self.work = self.work, None
        return work

    def _on_call(self, _, event, called):
        self.work += 1
        if event == "c_call" and called.__name__ in SCANNING and isinstance(called.__self__, str | bytes):
            self.work += len(called.__self__)

    def compiler(self, real):
        """In place of `re._compile`: the product's own patterns are counted."""

        def compile_(pattern, flags):
            ours = sys._getframe(2).f_globals["__name__"].startswith("egress_proxy")
            return CountedPattern(real(pattern, flags), self) if ours else real(pattern, flags)

        return compile_


class CountedPattern:
    def __init__(self, real, meter):
        self._real, self._meter = real, meter
        self._tree = _parser.parse(real.pattern, real.flags)

    def __getattr__(self, method):
        def call(*args, **options):
            if self._meter.work is not None:
                hook = sys.getprofile()
                sys.setprofile(None)
                text, start = (args[1], 0) if method == "sub" else (*args, 0)[:2]
                self._count(method, bytes(text) if isinstance(text, bytearray) else text, start)
                sys.setprofile(hook)
            return getattr(self._real, method)(*args, **options)

        return call

    def _count(self, method, text, at):
        while at <= len(text):
            end = self._run(self._tree, self._real.flags, text, at, method == "fullmatch")
            if "match" in method or (end is not None and method == "search"):
                return
            at = max(end or 0, at + 1)

    def _run(self, nodes, flags, text, at, whole=False):
        """Where the first match from `at` ends, or None. What is still to match is a linked list."""
        choices = [(at, _then(nodes, flags, None))]
        while choices:
            at, todo = choices.pop()
            self._meter.work += 1
            if not todo:
                if not whole or at == len(text):
                    return at
                continue
            (kind, value), flags, rest = todo
            match kind.name:
                case "SUBPATTERN":
                    choices.append((at, _then(value[3], flags | value[1], rest)))
                case "BRANCH":
                    choices += [(at, _then(each, flags, rest)) for each in reversed(value[1])]
                case "MAX_REPEAT" | "MIN_REPEAT":
                    least, most, body = value
                    again = (kind, (least - 1, most - 1, body)), flags, rest
                    ways = [(at, rest)] * (least <= 0) + [(at, _then(body, flags, again))] * (most > 0)
                    choices += ways if kind.name == "MAX_REPEAT" else ways[::-1]
                case "POSSESSIVE_REPEAT":
                    end = self._run([(_parser.MAX_REPEAT, value)], flags, text, at)
                    choices += [(end, rest)] * (end is not None)
                case "ASSERT" | "ASSERT_NOT":
                    start = at if value[0] > 0 else max(at - value[1].getwidth()[0], 0)
                    holds = self._run(value[1], flags, text, start) is not None
                    choices += [(at, rest)] * (holds == (kind.name == "ASSERT"))
                case _:
                    found = _leaf(kind, tuple(value) if isinstance(value, list) else value, flags).match(
                        text, at
                    )
                    choices += [(found.end(), rest)] if found else []
        return None


def _then(nodes, flags, rest):
    for node in reversed(list(nodes)):
        rest = node, flags, rest
    return rest


@cache
def _leaf(kind, value, flags):
    """One character, or one anchor."""
    node = kind, list(value) if isinstance(value, tuple) else value
    return _compiler.compile(_parser.SubPattern(_parser.State(), [node]), flags)
