"""Words for what is wrong with a document that somebody typed."""

import difflib
from collections.abc import Collection

from pydantic import ValidationError

from egress_proxy.model.names import quote


def suggest(word: str, choices: Collection[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word[:100], choices, n=1)
    return f"did you mean {prefix}{close[0]}?" if close else f"expected one of {', '.join(choices)}"


def keyword(text: str, choices: Collection[str]) -> str:
    word = text.strip().lower()
    if word not in choices:
        raise ValueError(f"unknown value {quote(text)}; {suggest(word, choices)}")
    return word


def describe(error: ValidationError) -> str:
    """The first of pydantic's findings, on one line."""
    first = error.errors()[0]
    where = ".".join(quote(part).strip("'") for part in first["loc"] if part != "[key]")
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        cause = "expected a mapping"
    elif first["type"] == "tuple_type":
        cause = "expected a list"
    return f"{where}: {cause}" if where else cause
