"""Count the bytecodes and system calls for a connection and for a request, in each mode.

The loads are those of `make compare`, on one connection at a time. It needs Python 3.12 or later.
Exits with 1 if a count is a tenth above the one recorded for this version of Python.
"""

import json
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from egress_proxy.connection.upstream import spares
from loadtest.support.lab import Lab, VoidRun, open_lab
from loadtest.support.load import WORKLOADS, Target, generate
from loadtest.support.measure import SETTLE
from loadtest.support.programs import from_debian
from loadtest.support.ramp import NO_POOL, Mode, Ramp, dns_name, service, start_ramp
from loadtest.support.remote import FALLBACK_NAME, start_remote

RECORDED = Path(__file__).with_name("counts.json")
ALLOWED = 1.1
# No count fails while it is this low. A request that the C part forwards alone has almost no bytecodes,
# and requests in HTTP/2 share their system calls.
NOISE = {"bytecodes": 25, "calls": 2}
WAITS = {"epoll_wait", "futex", "clock_nanosleep"}  # Only shown: they depend on who else has the core.
MAX_WAKE_UPS = 12  # Half of that is usual: the loop's two, and two for each file that it follows.
PYTHON = "{}.{}".format(*sys.version_info)
CELLS = [f"{mode} {name}" for name in ("connect", "small") for mode in Mode] + ["http pooled", "http h2"]
CELLS += ["passthrough connect address", "passthrough connect fallback"]  # The others dial a name alone.

Where = tuple[str, str]  # A file and a function.


class Counts(NamedTuple):
    """For one request."""

    bytecodes: dict[Where, float]
    calls: dict[str, float]

    @property
    def steady_calls(self) -> float:
        return sum(count for name, count in self.calls.items() if name not in WAITS)


def _measure(lab: Lab, ramp: Ramp, cell: str, at_rest: Counter[Where], calls: bool) -> Counts:
    mode, name, *variant = cell.split()
    workload = replace(WORKLOADS[name], connections=1)
    alias = mode if workload.may_reuse else "-".join([mode, *(variant or ["alone"])])
    load = partial(generate, lab, workload, Target(dns_name(alias), ramp.port), 1)
    load()
    counted, seconds, requests = _count(lab, ramp, load)
    bytecodes = {where: (count - seconds * at_rest[where]) / requests for where, count in counted.items()}
    return Counts(bytecodes, _system_calls(lab, ramp, load) if calls else {})


def _at_rest(lab: Lab, ramp: Ramp) -> Counter[Where]:
    """What the timers run in a second. On a slower machine more of that would fall on each request."""
    counted, seconds, _ = _count(lab, ramp, lambda: time.sleep(2) or 0)
    return Counter({where: count / seconds for where, count in counted.items()})


def _wake_ups(ramp: Ramp) -> float:
    """In a second, of all its threads."""

    def so_far() -> int:
        threads = Path(f"/proc/{ramp.process.child.pid}/task").glob("*/status")
        return sum(
            int(re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", each.read_text())[0]) for each in threads
        )

    time.sleep(spares.LIFETIME)  # The pool watches a spare until then.
    before = so_far()
    time.sleep(3)
    return (so_far() - before) / 3


def _count(lab: Lab, ramp: Ramp, load: Callable[[], int]) -> tuple[Counter[Where], float, int]:
    """The bytecodes, the seconds, and the requests."""
    _toggle(lab, ramp)
    start, requests, counted = time.monotonic(), load(), Counter[Where]()
    for file, function, count in _toggle(lab, ramp):
        counted[_short(file), function] += count
    return counted, time.monotonic() - start, requests


def _toggle(lab: Lab, ramp: Ramp) -> list[tuple[str, str, int]]:
    time.sleep(SETTLE)
    (file := lab.folder / "counts").unlink(missing_ok=True)
    ramp.process.child.send_signal(signal.SIGUSR1)
    ramp.process.wait_until(file.stat)
    return list(json.loads(file.read_text()))


def _system_calls(lab: Lab, ramp: Ramp, load: Callable[[], int]) -> dict[str, float]:
    summary, strace = lab.folder / "strace", from_debian("strace", "-V").path
    command = [
        strace,
        "-fc",
        "--summary-columns=calls,name",
        "-o",
        summary,
        "-p",
        str(ramp.process.child.pid),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            if not tracer.stderr or "attached" not in (said := tracer.stderr.readline()):
                raise VoidRun(said)
            requests = load()
        finally:
            tracer.send_signal(signal.SIGINT)
            tracer.communicate()
    rows = re.findall(r"^ *(\d+) (?!total)(\w+)$", summary.read_text(), re.MULTILINE)
    return {name: int(count) / requests for count, name in rows}


def _short(file: str) -> str:
    return re.sub(r".*/(egress_proxy|site-packages|python3\.\d+)/", "", file)


def _print_table(title: str, columns: dict[str, Counter[str]], least: float, digits: int) -> None:
    """Rows that reach `least` in no column are left to the total."""
    most: Counter[str] = Counter()
    for column in columns.values():
        most |= column
    rows = [[title, *columns], ["---"] * (1 + len(columns))]
    rows.append(["**All**", *(f"{column.total():.{digits}f}" for column in columns.values())])
    for name in (name for name, count in most.most_common() if count >= least):
        rows.append(
            [
                name,
                *(
                    f"{each[name]:.{digits}f}" if each[name] >= least / 10 else ""
                    for each in columns.values()
                ),
            ]
        )
    click.echo("".join(f"| {' | '.join(row)} |\n" for row in rows))


def grown(unit: str, totals: dict[str, float], recorded: dict[str, float]) -> list[str]:
    return [
        f"{cell} takes {count} {unit}, and {recorded[cell]} are recorded"
        for cell, count in totals.items()
        if count > max(ALLOWED * recorded[cell], NOISE[unit])
    ]


def _hold_to_record(totals: dict[str, dict[str, float]], record: bool) -> None:
    """`totals` are by unit, and then by cell."""
    recorded = json.loads(RECORDED.read_text())
    if record:
        for unit, counts in totals.items():
            recorded.setdefault(PYTHON, {}).setdefault(unit, {}).update(counts)
        RECORDED.write_text(json.dumps(recorded, indent=2) + "\n")
        return
    causes = []
    for unit, counts in totals.items():
        if not (before := recorded.get(PYTHON, {}).get(unit)):
            raise VoidRun(f"no {unit} are recorded for Python {PYTHON}; --record does that")
        if any(count < before[cell] / 2 - NOISE[unit] for cell, count in counts.items()):
            raise VoidRun("a count is under half of the recorded one; if that is true, --record it")
        causes += grown(unit, counts, before)
    if causes:
        raise click.ClickException("; ".join(causes))


@click.command(help=__doc__)
@click.option("--only", "cells", type=click.Choice(CELLS), multiple=True, default=CELLS, help="Repeats.")
@click.option("--functions", is_flag=True, help="Count by function, and not by file.")
@click.option("--calls/--no-calls", default=True, help="Count system calls too, which takes strace.")
@click.option("--record", is_flag=True, help=f"Write the counts to {RECORDED.name}, as the new baseline.")
def main(cells: Sequence[str], functions: bool, calls: bool, record: bool) -> None:
    if sys.version_info < (3, 12):
        raise VoidRun(f"Python {PYTHON} cannot count bytecodes; give make a later PYTHON and its own VENV")
    with open_lab() as lab:
        remote = start_remote(lab, dns_name("*"), named=True)
        aliases = [service(mode.value, mode, remote) for mode in Mode]
        aliases += [service(f"{mode}-alone", mode, remote, NO_POOL) for mode in Mode]
        aliases += [
            service("passthrough-address", Mode.PASSTHROUGH, replace(remote, resolver=None)),
            service(
                "passthrough-fallback", Mode.PASSTHROUGH, remote, {"egress-proxy/fallbacks": FALLBACK_NAME}
            ),
        ]
        counts = {"COUNTS": str(lab.folder / "counts")}
        ramp = start_ramp(lab, remote, aliases, module=f"{__package__}.counted", more_env=counts)
        at_rest = _at_rest(lab, ramp)
        measured = {cell: _measure(lab, ramp, cell, at_rest, calls) for cell in cells}
        wake_ups = _wake_ups(ramp)
    bytecodes = {cell: Counter[str]() for cell in cells}
    for cell, each in measured.items():
        for where, count in each.bytecodes.items():
            bytecodes[cell][" ".join(where) if functions else where[0]] += count
    _print_table("Bytecodes", bytecodes, least=5, digits=0)
    if calls:
        _print_table("System calls", {cell: Counter(each.calls) for cell, each in measured.items()}, 0.1, 1)
    click.echo(f"Idle, it wakes {wake_ups:.1f} times a second.")
    if wake_ups > MAX_WAKE_UPS:
        raise click.ClickException("an idle ramp does not sleep")

    totals: dict[str, dict[str, float]] = {
        "bytecodes": {cell: max(round(each.total()), 0) for cell, each in bytecodes.items()}
    }
    if calls:
        totals["calls"] = {cell: round(each.steady_calls, 1) for cell, each in measured.items()}
    _hold_to_record(totals, record)


if __name__ == "__main__":
    main()
