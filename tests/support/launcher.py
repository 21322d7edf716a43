"""Starts `egress-proxy` by forking a process that has imported it already, which saves a second each time."""

import ctypes
import multiprocessing
import os
import re
import subprocess
import sys
from importlib import import_module
from multiprocessing.reduction import DupFd

COMMAND = [sys.executable, "-m", "egress_proxy"]
# Python and OpenSSL read these as they start, and a limit on memory is weighed against a process's own.
_NEEDS_NEW_PYTHON = re.compile("PYTHON|OPENSSL|SSL_CERT|--memory-limit").search
# Or each test that reads the access log would wait for its line.
_USUAL_CONSTANTS = {"report.lines.GATHER": 0.002}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["__main__", "tests.support.preloaded"])


def launch(arguments, env, stdout, stderr, *, fresh=False, constants=None):
    """A Popen, or its like. `constants` shortens the product's own waits: `{"sources.files.POLL": 0.02}`."""
    arguments, changed = list(map(str, arguments)), [key for key in env if env[key] != os.environ.get(key)]
    if fresh or any(map(_NEEDS_NEW_PYTHON, [*changed, *arguments])):
        assert not constants
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        return subprocess.Popen([*COMMAND, *arguments], env=env, **streams)
    outputs, constants = (_Descriptor(stdout), _Descriptor(stderr)), _USUAL_CONSTANTS | (constants or {})
    with open("/proc/thread-self/ns/net") as network:
        given = arguments, env, outputs, _Descriptor(network), constants
        return Forked(_context.Process(target=_run, args=given))


class Forked:
    def __init__(self, process):
        process.start()
        self._process, self.pid = process, process.pid
        self.kill, self.terminate = process.kill, process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(COMMAND, timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


class _Descriptor:
    """Arrives in the other process as a number that is open there."""

    def __init__(self, file):
        self._number = file if isinstance(file, int) else file.fileno()

    def __reduce__(self):
        return _detach, (DupFd(self._number),)


def _detach(duplicate):
    return duplicate.detach()


def _join(network):
    """A fork starts in the fork server's network namespace, and a test may have made one of its own."""
    if not os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
        assert ctypes.CDLL(None).setns(network, 0) == 0
    os.close(network)


def _run(arguments, env, outputs, network, constants):
    _join(network)
    for number, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # As a new Python would have them, whatever the tests' own environment says of buffering.
    sys.stdout, sys.stderr = open(1, "w", closefd=False), open(2, "w", 1, closefd=False)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(env, SSL_CERT_FILE=os.devnull)  # the system's roots take 50 ms, and sign no remote here
    for name, value in constants.items():
        module, _, constant = f"egress_proxy.{name}".rpartition(".")
        getattr(import_module(module), constant)
        setattr(import_module(module), constant, value)
    sys.argv = ["egress-proxy", *arguments]
    import_module("egress_proxy.cli").main()
