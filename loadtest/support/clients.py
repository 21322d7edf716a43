"""Real clients that time their own requests, each on a new connection with a full, verified handshake."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from loadtest.support.lab import STOCK_OPENSSL, Command, VoidRun
from loadtest.support.load import CURL
from loadtest.support.remote import REPLY_SIZES, WITNESS

PATH = "/small"
TIMEOUT = 10  # Seconds for a request.

NODE_SCRIPT = """
const [name, port, path, roots, count] = process.argv.slice(1);
const ca = require("fs").readFileSync(roots);
// With no agent, neither a connection nor a session is kept.
const options = {host: "127.0.0.1", port, path, ca, servername: name, headers: {host: name}, agent: false};
function ask(left) {
    const start = performance.now();
    require("https").get(options, reply => {
        let size = 0;
        reply.on("data", chunk => size += chunk.length).on("end", () => {
            console.log(reply.statusCode, size, (performance.now() - start) / 1000);
            if (left > 1) ask(left - 1);
        });
    });
}
ask(count);
"""


@dataclass(frozen=True)
class Route:
    name: str  # For SNI and Host. It is never looked up.
    port: int
    ca: Path


Client = Callable[[Route, int], list[float]]  # Makes that many requests, and gives the seconds of each.


class _Named(HTTPAdapter):
    def __init__(self, name: str) -> None:
        self._name = name
        super().__init__()

    def init_poolmanager(self, *args: Any, **options: Any) -> None:
        super().init_poolmanager(*args, server_hostname=self._name, **options)


def python_requests(route: Route, count: int) -> list[float]:
    def ask() -> float:
        start = time.perf_counter()
        with requests.Session() as session:  # As `requests.get` does.
            session.trust_env = False
            session.mount("https://", _Named(route.name))
            url = f"https://127.0.0.1:{route.port}{PATH}{WITNESS}"
            reply = session.get(url, headers={"Host": route.name}, verify=str(route.ca), timeout=TIMEOUT)
        return _checked(reply.status_code, len(reply.content), time.perf_counter() - start)

    return [ask() for _ in range(count)]


def _curl(flags: list[str], route: Route, count: int) -> list[float]:
    command: Command = [
        *(CURL.find().path, "--disable", "--no-progress-meter", "--noproxy", "*", *flags),
        *("--cacert", route.ca, "--connect-to", f"::127.0.0.1:{route.port}", "--output", os.devnull),
        *("--write-out", "%{response_code} %{size_download} %{time_total}\n"),
        f"https://{route.name}{PATH}{WITNESS}",
    ]
    return [seconds for _ in range(count) for seconds in _run(command, 1)]


curl_http1: Client = partial(_curl, ["--http1.1"])
curl_post: Client = partial(_curl, ["--http1.1", "--data", "amount=42"])
curl_http2: Client = partial(_curl, ["--http2"])


def node(route: Route, count: int) -> list[float]:
    if not (program := shutil.which("node")):
        raise VoidRun("node is missing: sudo apt-get install nodejs")
    arguments = (route.name, str(route.port), PATH + WITNESS, route.ca, str(count))
    return _run([program, "--eval", NODE_SCRIPT, *arguments], count)


def _run(command: Command, count: int) -> list[float]:
    """The program prints a status, a size and the seconds for each request, so its start is not counted."""
    env = os.environ | STOCK_OPENSSL
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=count * TIMEOUT)
    except subprocess.TimeoutExpired as error:
        raise VoidRun(f"{command[0]} hung") from error
    if done.returncode:
        raise VoidRun(f"{command[0]} exited with {done.returncode}: {done.stderr.strip()[:500]}")
    rows = map(str.split, done.stdout.splitlines())
    return [_checked(int(status), int(size), float(seconds)) for status, size, seconds in rows]


def _checked(status: int, size: int, seconds: float) -> float:
    if (status, size) != (200, REPLY_SIZES[PATH]):
        raise VoidRun(f"a request was answered with {status} and {size} bytes")
    return seconds
