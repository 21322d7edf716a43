"""`fallbacks`, `fail-over-on` and `split`: an alias's other hosts, and when traffic goes to them."""

import re
from typing import NamedTuple

from egress_proxy.model.names import parse_host, quote
from egress_proxy.model.parsers import split_list

MAX_HOSTS = 8  # in each list; each gets a share of --connect-timeout

_PART = re.compile(r"([^=]*?)\s*+=\s*+([0-9]{1,3})\s*+%?").fullmatch


class Part(NamedTuple):
    host: str
    percent: int

    def __str__(self) -> str:
        return f"{self.host}={self.percent}"


def _items(text: str) -> list[str]:
    if len(items := split_list(text)) > MAX_HOSTS:
        raise ValueError(f"there may be {MAX_HOSTS} at most")
    return items


def parse_fallbacks(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(parse_host, _items(text))))


def parse_split(text: str) -> tuple[Part, ...]:
    parts = []
    for item in _items(text):
        if not (found := _PART(item)):
            raise ValueError(f"{quote(item)} is not a host and a whole percentage, such as eu.example.com=10")
        parts.append(Part(parse_host(found[1]), int(found[2])))
    if sum(part.percent for part in parts) > 100:
        raise ValueError("the percentages add up to more than 100")
    return tuple(parts)


def parse_statuses(text: str) -> tuple[int, ...]:
    for item in (items := split_list(text)):
        if not re.fullmatch("[45][0-9][0-9]", item):
            raise ValueError(f"{quote(item)} is not a status from 400 to 599; write them as 502, 503, 504")
    return tuple(sorted(set(map(int, items))))
