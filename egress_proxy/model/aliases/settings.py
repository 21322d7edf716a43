"""How an alias treats requests, as `check`, `aliases`, `explain` and its status show it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.annotations import ANNOTATIONS, DEFAULTS, Annotation, OnImport

_SHOWN = sorted(
    ((row.shown, row) for row in ANNOTATIONS.values() if row.shown), key=lambda pair: pair[0].position
)
_ADDED = [(shown, row) for shown, row in _SHOWN if row.on_import is OnImport.ADDS]


class Settings(NamedTuple):
    values: Mapping[str, Any]  # as `aliases -o json` prints them

    @classmethod
    def of(cls, alias: Alias, log_requests: bool = False, auth: str | None = None) -> Self:
        """`auth` is the kind of its key, where that is known."""
        values = {_json_key(row): shown.as_json(row.value(alias)) for shown, row in _SHOWN}
        own = alias.narrowed_by
        values["import"] = own and {_json_key(row): shown.as_json(row.value(own)) for shown, row in _ADDED}
        return cls(values | {"auth": auth, "log_requests": log_requests})

    def __str__(self) -> str:
        """Lists the settings that are not at their defaults, spelt as they are set."""
        parts = []
        for shown, row in _SHOWN:
            value = self.values[_json_key(row)]
            if value != shown.as_json(row.value(DEFAULTS)):
                parts.append(f"{row.name}: {_as_text(value)}")
        added = (self.values["import"] or {}).items()
        parts += [f"the import's {key.replace('_', '-')}: {_as_text(value)}" for key, value in added if value]
        if self.values["auth"]:
            parts.append(f"auth: {self.values['auth']}")
        if self.values["log_requests"]:
            parts.append("logRequests: true")
        return "; ".join(parts)


def _json_key(row: Annotation) -> str:
    return row.name.replace("-", "_")


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return ", ".join(value) if isinstance(value, tuple) else str(value)
