"""How many connections to dial ahead for a target, and how old one may be. It is told the time.

Each spare is paid for from a credit, and refunded if a client takes it. Each new connection that clients
need earns a tenth of one. So a remote sees at most a tenth more connections than it would with none,
plus two.
"""

import math

LIFETIME = 4.0  # seconds; Node and Apache give a first request five
MARGIN = 0.1  # seconds, for a remote's coarse clock
SAFE_AGE = 1.0 - MARGIN  # servers mostly count that timeout in whole seconds
EARNED, AT_FIRST = 0.1, 2.0
MAX_CREDIT = 32.0  # also the most that can be wasted when a burst ends


class Demand:
    def __init__(self, workers: int) -> None:
        self._credit = AT_FIRST / workers
        self._last_need = -math.inf
        self.safe_age = SAFE_AGE  # from the start of its dial, so that the request's trip is allowed for

    def note_unused(self, seconds: float, still_open: bool) -> None:
        """A POST that crosses the remote's close is lost. So no spare is given out at an untried age."""
        self.safe_age = max(self.safe_age, seconds - MARGIN) if still_open else min(seconds / 2, SAFE_AGE)

    def note(self, now: float, took_spare: bool, waited: bool) -> int:
        """A client needed a new connection. Returns how many to dial: one for a spare, one for a wait."""
        recent, self._last_need = now - self._last_need < LIFETIME, now
        self._credit = min(self._credit + EARNED + took_spare, MAX_CREDIT)
        count = min(took_spare + waited, int(self._credit)) if recent else 0
        self._credit -= count
        return count
