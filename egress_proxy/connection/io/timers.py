"""The poller's timers. Nearly all are cancelled before they fire, so that is what must be cheap."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import takewhile
from time import monotonic

import structlog

Callback = Callable[[], object]
Pending = dict[Callback, float]  # timers of one length, which therefore fall due in the order that they began

log = structlog.get_logger()


class Timers:
    def __init__(self, wake: Callable[[], object]) -> None:
        """`wake` has the poller look at `next_due` again."""
        self._by_length = defaultdict[float, Pending](dict)
        self._wake = wake
        self.next_due = math.inf  # or earlier, if that timer was cancelled

    def start(self, seconds: float, callback: Callback) -> Pending:
        """To cancel it, and before starting it again, pop `callback` from what this returns."""
        pending = self._by_length[seconds]
        pending[callback] = due = monotonic() + seconds
        if due < self.next_due:
            self.next_due = due
            self._wake()
        return pending

    def fire(self, now: float) -> None:
        self.next_due = math.inf
        for seconds, pending in list(self._by_length.items()):
            for callback, due in list(takewhile(lambda timer: timer[1] <= now, pending.items())):
                if pending.get(callback) == due:  # an earlier one may have cancelled it
                    del pending[callback]
                    try:
                        callback()
                    except Exception:
                        log.exception("internal error")
            if pending:
                self.next_due = min(self.next_due, next(iter(pending.values())))
            else:
                del self._by_length[seconds]
