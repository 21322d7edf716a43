"""Sees the head of every request and response of a connection, in HTTP/1 and HTTP/2, and may change it."""

import sys
from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from egress_proxy.connection.http.credentials import Authoriser
from egress_proxy.connection.http.echo import BodyScreen
from egress_proxy.connection.http.message import Request, Response
from egress_proxy.connection.http.names import IN_RESPONSES, Names
from egress_proxy.model.results import Outcome, Result
from egress_proxy.report.requests import RequestLog, RequestStats, request_text

ENTRY = 160  # bytes for a request in a dict


class OpenRequest(Struct, gc=False):
    started: float
    text: tuple[str, str] | None  # its method and path, if it is to be logged
    status: int = 0  # until its response has begun
    authoriser: Authoriser | None = None  # whose keys it left with
    tunnel: bool = False


class Exchange:
    """A request is known by its HTTP/2 stream, or in HTTP/1 by its place in line."""

    def __init__(self, names: Names, stats: RequestStats) -> None:
        self.names, self._stats = names, stats
        # These three may be replaced at any time. None costs nothing.
        self.authoriser: Authoriser | None = None
        self.check: Callable[[Request], None] | None = None  # raises Refusal
        self.log: RequestLog | None = None
        self.open: dict[int, OpenRequest] = {}  # not yet answered in full, the oldest first
        self.count = 0
        self.failure: Outcome | None = None  # of the first request that failed

    def on_request(self, stream: int, request: Request) -> None:
        """Before it goes to the remote. If this raises Refusal, the caller answers and ends it."""
        self.count += 1
        text = request_text(request.method, request.path) if self.log else None
        self.open[stream] = OpenRequest(monotonic(), text)
        self.names.to_remote(request)
        if self.authoriser:
            self.authoriser.on_request(request)
            opened = self.open[stream]
            opened.authoriser, opened.tunnel = self.authoriser, request.method == b"CONNECT"
        if self.check:
            self.check(request)

    def screen(self, stream: int, response: Response) -> BodyScreen | None:
        """Ahead of `on_response`, once the connection has had credentials. Raises Refusal."""
        request = self.open.get(stream)  # a remote may answer unasked
        if authoriser := request.authoriser if request else self.authoriser:
            return authoriser.on_response(
                response, response.status == 101 or bool(request and request.tunnel)
            )
        return None

    def on_response(self, stream: int, response: Response) -> None:
        """Before it goes to the client. A 1xx may come ahead of the final one."""
        if not IN_RESPONSES.isdisjoint(response.noted):
            response.edit(IN_RESPONSES, self.names.to_client)
        status = response.status
        if (status >= 200 or status == 101) and (request := self.open.get(stream)) and not request.status:
            request.status = status
            self._stats.answered(status, monotonic() - request.started)

    def on_end(
        self, stream: int, result: Result = Result.OK, status: int = 0, grpc: int | None = None
    ) -> None:
        """The response is whole, or will never be. `status` is the ramp's own, if the remote gave none."""
        if request := self.open.pop(stream, None):
            if not request.status:
                self._stats.unanswered(status)
            if request.text and self.log:
                self.log.ended(request.text, request.started, request.status or status, grpc, result)

    def on_failure(self, stream: int, outcome: Outcome, grpc: int | None = None) -> None:
        """An end that also keeps the connection from being logged as `ok`."""
        if stream in self.open:
            self.failure = self.failure or outcome
            self.on_end(stream, outcome.result, outcome.status or 0, grpc)

    def on_close(self, result: Result, status: int) -> None:
        """The connection has ended. `status` is what the ramp told the client last, if anything."""
        for stream, request in list(self.open.items()):
            self.on_end(
                stream, Result.RESET if result is Result.OK and not request.status else result, status
            )

    @property
    def held(self) -> int:
        """In bytes. The latest request stands for all, since there may be thousands."""
        latest = next(reversed(self.open.values()), None)
        text = sum(map(sys.getsizeof, latest.text)) if latest and latest.text else 0
        return len(self.open) * (ENTRY + text)

    def longest_wait(self) -> float:
        return next((monotonic() - each.started for each in self.open.values() if not each.status), 0.0)
