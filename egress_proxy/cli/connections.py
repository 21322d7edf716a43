import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import msgspec

from egress_proxy.cli import options
from egress_proxy.cli.table import as_table
from egress_proxy.model.names import Endpoint, join_host_port
from egress_proxy.model.results import BadInput
from egress_proxy.report.connections import OpenConnection
from egress_proxy.sources.admin import get, get_through
from egress_proxy.sources.cluster.api import Api, ApiError
from egress_proxy.sources.cluster.ramps import running_ramps

PATH = "/connections"
REFRESH = 2.0  # seconds, as watch(1)

Readers = dict[str, Callable[[], bytes]]  # by the ramp's name


@click.command()
@options.kubeconfig
@options.ramp_namespace
# These two have no variable: in a ramp, EGRESS_PROXY_ADMIN is where that ramp listens.
@click.option("--admin", type=options.ENDPOINT, help="Ask the one ramp that has this admin address.")
@click.option("--namespace", "-n", type=options.NAME, help="Only those of callers in this namespace.")
@options.flag("--alias", metavar="[NAMESPACE/]NAME", help="Only those to this alias.")
@options.flag("--watch", "-w", is_flag=True, help="List them again every two seconds.")
@options.flag("--output", "-o", type=click.Choice(["table", "json"]), default="table", help="How to print.")
def connections(
    kubeconfig: Path | None,
    ramp_namespace: str,
    admin: Endpoint | None,
    namespace: str | None,
    alias: str | None,
    watch: bool,
    output: str,
) -> None:
    """List the connections that are open now, on every ramp Pod, the longest wait first.

    It needs the rights to list the ramp's Pods and to forward their ports. Exits 1 if one did not answer.
    """
    if not admin:
        options.need_cluster(kubeconfig, "--admin HOST:PORT or ")
    find = partial(_at, admin) if admin else partial(_in_cluster, Api(kubeconfig), ramp_namespace)
    while True:
        rows, problems = _read(find())
        rows = [row for row in rows if _is_to(row, alias) and namespace in (None, row.caller_namespace)]
        rows.sort(key=lambda row: (-row.longest_wait_seconds, -row.age_seconds))
        if output == "json":
            click.echo(json.dumps(msgspec.to_builtins(rows), indent=None if watch else 2))
        else:
            if watch:
                click.clear()
            if rows or not problems:
                click.echo(_table(rows, with_ramp=not admin) if rows else "No connection is open.")
        for problem in problems:
            click.echo(f"egress-proxy: {problem}", err=True)
        if not watch:
            sys.exit(bool(problems))
        time.sleep(REFRESH)


def _at(admin: Endpoint) -> Readers:
    return {join_host_port(admin.host or "127.0.0.1", admin.port): partial(get, admin, PATH)}


def _in_cluster(api: Api, namespace: str) -> Readers:
    try:
        ramps = running_ramps(api, namespace)
    except ApiError as error:
        raise BadInput(f"cannot list the ramp's Pods: {error}") from None
    if not ramps:
        raise BadInput(f"no ramp Pod is running in {namespace}; is --ramp-namespace right?")
    return {pod: partial(get_through, api, namespace, pod, port, PATH) for pod, port in ramps.items()}


def _read(readers: Readers) -> tuple[list[OpenConnection], list[str]]:
    rows, problems = [], []
    with ThreadPoolExecutor(8) as threads:
        for ramp, answer in {ramp: threads.submit(read) for ramp, read in readers.items()}.items():
            try:
                found = msgspec.json.decode(answer.result(), type=list[OpenConnection])
                rows += [msgspec.structs.replace(row, ramp=ramp) for row in found]
            except (ApiError, msgspec.DecodeError) as error:
                problems.append(f"{ramp} did not list its connections: {error}")
    return rows, problems


def _is_to(row: OpenConnection, alias: str | None) -> bool:
    """It may be written as it is dialled, too."""
    namespace, _, name = (row.alias or "").partition("/")
    dialled = f"{alias}.".lower()
    return not alias or alias.lower() in (row.alias, name) or dialled.startswith(f"{name}.{namespace}.")


def _table(rows: list[OpenConnection], with_ramp: bool) -> str:
    lines = [["ALIAS", "CALLER", "ADDRESS", "REMOTE", "AGE", "UP", "DOWN", "WAIT", "RAMP"]]
    for row in rows:
        caller = "/".join(filter(None, [row.caller_namespace, row.caller_pod]))
        wait = _duration(row.longest_wait_seconds) if row.longest_wait_seconds else None
        cells = [row.alias, caller, row.caller_address, row.remote, _duration(row.age_seconds)]
        cells += [_size(row.bytes_up), _size(row.bytes_down), wait, row.ramp]
        lines.append([cell or "-" for cell in cells])
    return as_table([line if with_ramp else line[:-1] for line in lines])


def _duration(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.{int(seconds < 10)}f}s"


def _size(count: int) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if count >> shift:
            return f"{count / (1 << shift):.1f}{unit}"
    return f"{count}B"
