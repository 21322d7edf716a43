"""Periodic work falls on the same instants, so that an idle process wakes once for all of it."""

import trio


async def tick(period: float) -> None:
    """Sleeps until the clock next shows a multiple of `period`."""
    await trio.sleep_until((trio.current_time() // period + 1) * period)
