"""Columns, as kubectl prints them."""

from collections.abc import Sequence


def as_table(lines: Sequence[Sequence[str]]) -> str:
    """A line's last cell may run on, in place of those that it lacks."""
    widths = [max(len(line[at]) for line in lines if at < len(line) - 1) for at in range(len(lines[0]) - 1)]
    return "\n".join("  ".join(map(str.ljust, line, [*widths, 0])).rstrip() for line in lines)
