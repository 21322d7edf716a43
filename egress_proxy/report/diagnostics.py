"""Everything but the access log: JSON on standard error, or plain lines for a terminal."""

import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import structlog

from egress_proxy.report.lines import LineWriter, fit

_console = structlog.dev.ConsoleRenderer(
    colors=False,
    repr_native_str=True,
    exception_formatter=structlog.dev.plain_traceback,  # the others print local variables, and so credentials
)


class _Logger:
    def __init__(self, lines: LineWriter) -> None:
        self._lines = lines
        self._lock = threading.Lock()  # the cluster's threads log too

    def msg(self, line: bytes) -> None:
        with self._lock:
            self._lines.write(line)

    info = warning = error = exception = msg


class _Libraries(logging.Handler):
    """Their warnings would go straight to standard error, as text of any length."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning("a library warns", library=record.name, cause=record.getMessage())


def _render(for_terminal: bool, fields: dict[str, Any]) -> bytes:
    text = _console(None, "", dict(fields)) if for_terminal else json.dumps(fields, default=repr)
    return text.encode(errors="backslashreplace")


@contextmanager
def diagnostics() -> Iterator[None]:
    lines = LineWriter(2)
    logger, render = _Logger(lines), partial(_render, os.isatty(2))
    structlog.configure(
        processors=[
            structlog.processors.TimeStamper("iso"),
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            lambda _logger, _level, fields: fit(dict(fields), render),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda: logger,
    )
    logging.lastResort = _Libraries(logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").addHandler(logging.lastResort)
    try:
        yield
    finally:
        lines.flush()
