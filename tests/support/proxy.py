"""The real `egress-proxy` process, and what it says about itself."""

import http.client
import json
import os
import re
import subprocess
import threading
from pathlib import Path
from tempfile import TemporaryFile

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.launcher import launch
from tests.support.services import MARKER
from tests.support.waiting import PATIENCE, wait_for


def environment(extra=None):
    """Ours, less what would point a program at someone's cluster or web proxy, or hide a missing flush."""
    unwanted = re.compile("PROXY|^KUBE|^PYTHONUNBUFFERED$|^PYTHONDONTWRITEBYTECODE$", re.IGNORECASE)
    kept = {name: value for name, value in os.environ.items() if not unwanted.search(name)}
    kept |= {name: os.environ[name] for name in ["EGRESS_PROXY_PURE_PYTHON"] if name in os.environ}
    return kept | (extra or {})


def run(*arguments, env=None):
    """Runs a command to its end."""
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        process = launch(arguments, environment(env), out, err)
        try:
            status = process.wait(4 * PATIENCE)
        finally:
            process.kill()
        out.seek(0), err.seek(0)
        ran = subprocess.CompletedProcess(arguments, status, out.read(), err.read())
    assert MARKER not in ran.stdout + ran.stderr
    return ran


def write_manifests(path, *documents):
    """Replaces the file in one step, so that a reader never sees half of it."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(yaml.dump_all(documents, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper)))
    draft.replace(path)
    return path


class Proxy:
    """`serve` or `controller`, with its output kept in `folder`. Leaving it checks for crashes and leaks."""

    def __init__(self, folder, flags, *, env=None, stdout=None, command="serve", **options):
        self.folder = folder
        self._signalled = False
        self._events, self._access_log = _Records(folder / "stderr"), _Records(folder / "stdout")
        with open(folder / "stdout", "wb") as out, open(folder / "stderr", "wb") as err:
            self.process = launch([command, *flags], environment(env), stdout or out, err, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        died = self.process.poll() is not None and not self._signalled
        self._signalled = True
        self.process.kill()
        self.process.wait()
        assert not died, self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        assert MARKER not in self.stderr + (self.folder / "stdout").read_text()

    def terminate(self):
        self._signalled = True
        self.process.terminate()

    def exit_code(self):
        return self.process.wait(PATIENCE)

    # Standard error

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def events(self, event, **fields):
        return self._events.matching({"event": event, **fields})

    def wait_for_event(self, event, count=1, timeout=2 * PATIENCE, **fields):
        """The `count`th such event since the start."""

        def seen():
            assert self.process.poll() is None, self.stderr
            return self.events(event, **fields)[count - 1 :]

        return wait_for(seen, f"{event!r} {fields} in {self.folder}/stderr", timeout)[0]

    def address(self, port=443):
        """Where the listener that stands for `port` really is."""
        host, _, real = self.wait_for_event("listening", port=port)["address"].rpartition(":")
        return host, int(real)

    # The access log

    def access_log(self, **fields):
        return self._access_log.matching(fields)

    def wait_for_line(self, count, **fields):
        return wait_for(lambda: self.access_log(**fields)[count - 1 :], "the access line")[0]

    def logged(self, client):
        """The one line for a client's connection, which is found by its source address."""
        [line] = wait_for(lambda: self.access_log(caller_address=client.source), "the access line")
        return line

    # The admin server

    def admin(self, path, source="127.0.0.1", headers=None):
        """The status and text of a GET."""
        connection = http.client.HTTPConnection(
            self.wait_for_event("admin listening")["address"], timeout=PATIENCE, source_address=(source, 0)
        )
        try:
            connection.request("GET", path, headers=headers or {})
            reply = connection.getresponse()
            text = reply.read().decode()
            assert MARKER not in text
            return reply.status, text
        finally:
            connection.close()

    def ready(self):
        return self.admin("/readyz")[0] == 200

    def metric(self, name, **labels):
        """The sum of the samples of `egress_proxy_<name>` that have these labels."""
        lines = re.findall(rf"^egress_proxy_{name}[ {{].*\n", self.admin("/metrics")[1], re.MULTILINE)
        return sum(
            sample.value
            for family in text_string_to_metric_families("".join(lines))
            for sample in family.samples
            if labels.items() <= sample.labels.items()
        )

    # What the kernel knows

    def open_files(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def resident_bytes(self):
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGE_SIZE"
        )

    def peak_bytes(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    def cpu_seconds(self):
        user, system = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class _Records:
    """The JSON lines of a file that grows. Each is parsed once, however often a test asks."""

    def __init__(self, path):
        self._path, self._offset, self._parsed, self._lock = path, 0, [], threading.Lock()

    def matching(self, fields):
        with self._lock, open(self._path, "rb") as file:
            file.seek(self._offset)
            whole_lines = file.read().split(b"\n")[:-1]
            self._parsed += [json.loads(line) for line in whole_lines if line.startswith(b"{")]
            self._offset += sum(len(line) + 1 for line in whole_lines)
        wanted = fields.items()
        return [dict(record) for record in self._parsed if wanted <= record.items()]
