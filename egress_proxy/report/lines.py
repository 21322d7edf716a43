"""Writes lines to a descriptor that may stall, without ever making the caller wait."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

MAX_QUEUED = 4 << 20  # some 10,000 access lines
GATHER = 0.05  # seconds; waking the thread for each line would cost more than the line did
# Less its newline. A pipe takes that in one piece, so no other process's line can land inside it.
MAX_LINE = select.PIPE_BUF - 1
CUT = "..."


def fit(fields: dict[str, Any], render: Callable[[dict[str, Any]], bytes]) -> bytes:
    """Renders a line, with the middle of its longest values cut out until it is within MAX_LINE."""
    while len(line := render(fields)) > MAX_LINE:
        name = max(fields, key=lambda each: len(ascii(fields[each])))
        text = str(fields[name])
        half = min(len(text) * 7 // 8, MAX_LINE) // 2 - len(CUT)
        if half < 1:
            return line[:MAX_LINE]  # no value is long, so it has hundreds of fields
        fields = {**fields, name: f"{text[:half]}{CUT}{text[-half:]}"}
    return line


class LineWriter:
    """Takes lines within MAX_LINE.

    A thread does the writing: O_NONBLOCK would be shared with whoever else holds the descriptor.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque()
        self._waiting = threading.Event()
        # Each counter has one writer, so none needs a lock.
        self._bytes_in = self._bytes_out = self._overflowed = self._unwritable = 0
        threading.Thread(target=self._run, daemon=True, name=f"lines to {descriptor}").start()

    @property
    def dropped(self) -> int:
        return self._overflowed + self._unwritable

    def write(self, line: bytes) -> None:
        if self._bytes_in - self._bytes_out > MAX_QUEUED:
            self._overflowed += 1
            return
        data = line + b"\n"
        self._bytes_in += len(data)
        self._lines.append(data)
        if not self._waiting.is_set():
            self._waiting.set()

    def flush(self, patience: float = 0.5) -> None:
        deadline = time.monotonic() + patience
        while self._bytes_out < self._bytes_in and time.monotonic() < deadline:
            time.sleep(GATHER / 4)

    def _run(self) -> None:
        while self._waiting.wait():
            time.sleep(GATHER)
            self._waiting.clear()
            while self._lines:
                self._write(self._take())

    def _take(self) -> bytes:
        """Whole lines, and no more than a pipe takes in one piece, so other writers cannot split one."""
        lines = self._lines
        batch = [lines.popleft()]
        room = select.PIPE_BUF - len(batch[0])
        while lines and (room := room - len(lines[0])) >= 0:
            batch.append(lines.popleft())
        return b"".join(batch)

    def _write(self, batch: bytes) -> None:
        rest = batch
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                self._unwritable += rest.count(b"\n")
                break
        self._bytes_out += len(batch)
