"""How much memory the ramp may use, how much it does, and how much of that is one connection's."""

import mmap
import os
import re
import socket
import struct
from contextlib import suppress
from pathlib import Path, PurePath

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.io.socket import Socket

# Bytes, as `make footprint` measures them for an idle connection.
CONNECTION, TLS_SESSION = 6 << 10, 28 << 10
KERNEL_SOCKET = 4 << 10  # its structures, with epoll's and the file's

_SO_MEMINFO = 55  # asm-generic/socket.h
_MEMINFO = struct.Struct("I12xII")  # linux/sock_diag.h: received, reserved, and queued to send
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroup v2 and v1, by controller


def default_limit(root: Path = Path("/")) -> int:
    """The tightest limit on our cgroup or one above it. With none, half of the machine's memory."""
    machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    limits = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if name := _LIMIT_FILES.get(controller):
            # A container sees its own cgroup at the top, whatever the path says.
            for group in (own := PurePath(path.lstrip("/"))), *own.parents:
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int((root / "sys/fs/cgroup" / controller / group / name).read_text()))
    return min((limit for limit in limits if limit < machine), default=machine // 2)


class Gauges:
    """The files stay open, since they are needed most when descriptors have run out."""

    def __init__(self, supervised: bool) -> None:
        self._own = os.open("/proc/self/statm", os.O_RDONLY)
        self._supervisor = os.open(f"/proc/{os.getppid()}/statm", os.O_RDONLY) if supervised else None
        self._sockets = os.open("/proc/net/sockstat", os.O_RDONLY)

    def process(self) -> int:
        return _anonymous(self._own)

    def supervisor(self) -> int:
        with suppress(ProcessLookupError):  # it was killed, and we are draining
            return 0 if self._supervisor is None else _anonymous(self._supervisor)
        return 0

    def all_tcp(self) -> int:
        """The buffers of every TCP socket on the host. That is quick to ask, and ours cannot be more."""
        pages = re.findall(rb"TCP:.* mem (\d+)", os.pread(self._sockets, 4096, 0))
        return int(pages[0]) * mmap.PAGESIZE


def _anonymous(statm: int) -> int:
    """Pages of files do not count, since the kernel drops those before it kills."""
    _, resident, of_files, *_ = map(int, os.pread(statm, 256, 0).split())
    return (resident - of_files) * mmap.PAGESIZE


def held_by(connection: Connection) -> tuple[int, int]:
    """Bytes in the process, and in the kernel."""
    process, kernel = CONNECTION + connection.buffered, 0
    for each in connection.sockets:
        process += TLS_SESSION * bool(
            each.tls or (connection.plan and connection.plan.route.target.tls)
        ) + _backlog(each)
        kernel += KERNEL_SOCKET + _buffers(each)
    return process, kernel


def _buffers(sock: Socket) -> int:
    try:
        return sum(_MEMINFO.unpack(sock.raw.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)))
    except OSError:  # a sandbox's own network stack does not say
        return 0


def _backlog(sock: Socket) -> int:
    """What has been sent of it is freed only with the rest."""
    return memoryview(memoryview(sock.backlog).obj).nbytes if sock.backlog else 0
