"""The buffer that every read goes into, and the pipe that every splice goes through."""

import fcntl
import os

Bytes = bytes | memoryview

# The most that one read takes, and so about the most that is kept for a stalled reader. Larger reads
# gain little, and this much costs other connections a fraction of a millisecond.
CHUNK = 256 << 10

FIRST_READ = 16 << 10  # a socket's reads start at one TLS record, and double for as long as they are quick
LEAST_READ = 2 << 10

scratch = memoryview(bytearray(CHUNK))


class Pipe:
    """Moves bytes between sockets inside the kernel.

    All connections share it, so it must be empty whenever `flush` returns or raises: a byte left
    behind would go to the next tenant.
    """

    def __init__(self) -> None:
        self._out, self._in = self.ends = os.pipe()
        for end in self.ends:
            os.set_blocking(end, False)
        try:
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, CHUNK)
        except (PermissionError, AttributeError):
            pass  # this user's pipes are over their quota, or this is not Linux; the default size works too

    def close(self) -> None:
        for end in self.ends:
            os.close(end)

    def fill(self, source: int, most: int = CHUNK) -> int:
        """Like recv. Unless it returns 0 or raises, `flush` must be the next call."""
        return os.splice(source, self._in, most, flags=os.SPLICE_F_NONBLOCK)

    def flush(self, sink: int, size: int) -> tuple[bytes, OSError | None]:
        """Sends the `size` bytes in the pipe. Returns those that `sink` did not take, and its error."""
        rest, failure = b"", None
        try:
            size -= os.splice(self._out, sink, size, flags=os.SPLICE_F_NONBLOCK)
        except OSError as error:
            failure = error.with_traceback(None)
        finally:
            while len(rest) < size:
                rest += os.read(self._out, size)
        return rest, failure
