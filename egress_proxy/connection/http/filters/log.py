"""Writes a line for each request, if the policy asks."""

from collections.abc import Callable

from egress_proxy.connection.http.exchange import Exchange, Filter
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.model.results import Result
from egress_proxy.report.requests import request_line


class Log(Filter):
    def __init__(self, write_line: Callable[[bytes], None]) -> None:
        self._write_line = write_line

    def on_end(self, exchange: Exchange, result: Result) -> None:
        request, record = exchange.request, exchange.client.record
        self._write_line(
            request_line(
                record, request.method, request.path, exchange.started, exchange.status, exchange.grpc, result
            )
        )


def make(site: Site) -> Log | None:
    return Log(site.shared.write_line) if site.logs_requests() else None
