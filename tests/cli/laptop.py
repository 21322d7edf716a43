"""A process in which Linux's own names are hidden. It runs each command line on its input, both in JSON."""

import errno
import fcntl
import io
import json
import os
import re
import select
import selectors  # noqa: F401
import socket
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import ModuleType

import trio  # noqa: F401

LINUX_ONLY = {
    select: "epoll|EPOLL.*",
    os: "splice|SPLICE_.*|pipe2|sched_[gs]etaffinity|memfd_create|MFD_.*|eventfd.*|pidfd_open|O_TMPFILE",
    fcntl: "F_[GS]ETPIPE_SZ",
    socket: "SOCK_NONBLOCK|SOCK_CLOEXEC|TCP_INFO|TCP_KEEPIDLE|TCP_USER_TIMEOUT|TCP_CORK|TCP_QUICKACK",
}


def hide():
    """Trio and `selectors` keep the real `select`, and so their epoll, in place of a laptop's kqueue."""
    sys.modules["select"] = ModuleType("select")
    vars(sys.modules["select"]).update(vars(select))
    for module, names in LINUX_ONLY.items():
        for name in filter(re.compile(names).fullmatch, dir(module)):
            delattr(sys.modules[module.__name__], name)
    sys.modules["egress_proxy.connection.io.compiled._core"] = None
    sys.addaudithook(refuse)


def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])
    if event == "ctypes.dlsym" and arguments[1] in ("memfd_create", "prctl", "mallopt", "malloc_trim"):
        raise AttributeError(arguments[1])


def run(arguments):
    from egress_proxy.cli import main

    sys.argv[1:] = arguments
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            main()
        except SystemExit as ended:
            return int(ended.code or 0), out.getvalue(), err.getvalue()


if __name__ == "__main__":
    hide()
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)
