"""One kept-alive connection that asks again and again, to find the longest wait for an answer."""

import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from loadtest.support.lab import VoidRun
from loadtest.support.ramp import Mode, Ramp, dns_name
from loadtest.support.remote import Remote

PAUSE = 0.002  # Seconds between requests, and so the most by which a stall is underestimated.
TIMEOUT = 30


class Client:
    def __init__(
        self, name: str, port: int, ca: Path, source: str = "127.0.0.1", host: str = "127.0.0.1"
    ) -> None:
        self._name, self._address, self._source = name, (host, port), source
        self._tls = ssl.create_default_context(cafile=ca)

    def connect(self) -> HTTPConnection:
        connection = HTTPConnection(self._name)
        connection.auto_open = 0  # A lost connection is an error, and the name is never looked up.
        with socket.create_connection(self._address, TIMEOUT, (self._source, 0)) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sock = self._tls.wrap_socket(plain, server_hostname=self._name)
        return connection

    def is_served(self) -> bool:
        try:
            connection = self.connect()
        except ssl.SSLError as error:
            if "UNRECOGNIZED_NAME" in str(error):
                return False
            raise
        with closing(connection), suppress(ConnectionError):  # access was withdrawn after the handshake
            ask(connection)
            return True
        return False


def client_of(ramp: Ramp, remote: Remote, mode: Mode) -> Client:
    """For the alias that is named after `mode`."""
    return Client(dns_name(mode), ramp.port, remote.ca if mode is Mode.PASSTHROUGH else ramp.ca)


@dataclass
class Pulse:
    requests: int = 0
    longest: float = 0.0  # Seconds.
    busiest: float = 0.0  # The most CPU seconds that the server used during one request.


@contextmanager
def pulsing(client: Client, server_cpu: Callable[[], float] = lambda: 0.0) -> Iterator[Pulse]:
    pulse, done = Pulse(), threading.Event()

    def run() -> None:
        while not done.wait(PAUSE):
            start, cpu = time.monotonic(), server_cpu()
            ask(connection)
            pulse.longest = max(pulse.longest, time.monotonic() - start)
            pulse.busiest = max(pulse.busiest, server_cpu() - cpu)
            pulse.requests += 1

    with closing(client.connect()) as connection, ThreadPoolExecutor(1) as pool:
        ask(connection)
        running = pool.submit(run)
        try:
            yield pulse
        finally:
            done.set()
        running.result()


def ask(connection: HTTPConnection) -> None:
    connection.request("GET", "/small")
    read_reply(connection)


def read_reply(connection: HTTPConnection) -> None:
    reply = connection.getresponse()
    reply.read()
    if reply.status != 200:
        raise VoidRun(f"a request was answered with {reply.status}")
