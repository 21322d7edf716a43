"""Waiting for conditions, and doing two things at once."""

import os
import threading
import time
from concurrent.futures import Future

# Only a failing test waits this long, so it can be generous to a busy machine.
FULL_SIZE = bool(os.environ.get("EGRESS_TEST_FULL_SIZE"))  # a few tests then take minutes
PATIENCE = 15


def wait_for(condition, what="the condition", timeout=PATIENCE, first_pause=0.002, longest_pause=0.1):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    pause = first_pause
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)
    return value


def background(function, *args):
    """Runs `function` in a thread that cannot keep the tests from exiting, and returns its Future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
