"""`rate-limit`: how many requests an alias takes, and one ramp Pod's part of that."""

import re
from typing import NamedTuple

from egress_proxy.model.names import quote

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# 10/s, 10 per second, 10 req/s and nginx's 10r/s.
_RATE = re.compile(
    r"([1-9][0-9]{0,8})\s*+(?:r|reqs?|requests?)?\s*+(?:/|per\s)\s*+"
    r"(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)"
).fullmatch


class Share(NamedTuple):
    per_second: float
    burst: float


class Rate(NamedTuple):
    requests: int
    unit: str

    def __str__(self) -> str:
        return f"{self.requests}/{self.unit}"

    def share(self, ramps: int) -> Share:
        """A burst of less than one request would let none through."""
        requests = self.requests / ramps
        return Share(requests / _SECONDS[self.unit], max(requests, 1))


def parse_rate(text: str) -> Rate:
    if not (found := _RATE(text.strip().lower())):
        raise ValueError(
            f"{quote(text)} is not a rate; write a whole number above 0 and a unit: "
            "10/s, 600/m or 1000/h, or /d for a day"
        )
    return Rate(int(found[1]), found[2][0])
