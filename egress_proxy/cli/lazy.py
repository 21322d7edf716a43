"""Imports a command only when it is used, since importing them all takes about a second."""

from collections import UserDict
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import click


class LazyGroup(click.Group):
    """`summaries` has a line for each command, so that `--help` can list them and import none."""

    def __init__(self, summaries: Mapping[str, str], **settings: Any) -> None:
        super().__init__(commands=_Commands(summaries), **settings)
        self._summaries = summaries

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self._summaries.items()))


class _Commands(UserDict[str, Any]):
    """The command `cluster-api` is `cluster_api` in the module of that name."""

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        identifier = name.replace("-", "_")
        return getattr(import_module(f"{__package__}.{identifier}"), identifier)
