"""From access lines to the Services that would give their hosts an alias."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from hashlib import sha256
from typing import Any, BinaryIO

import msgspec

from egress_proxy.model.names import LABEL, covers, is_address, is_local_name, parse_host
from egress_proxy.model.results import Result

MAX_LINE = 1 << 16  # bytes; no access line comes near it
MAX_HOSTS = 10_000
MAX_PORTS = 100  # of one host
# An alias would not help these.
_HOPELESS = (Result.DENIED, Result.ADDRESS_DENIED, Result.DNS_FAILED)


class _Line(msgspec.Struct):
    """Only a host that `otherHosts` let through has a remote and no alias."""

    remote: str
    caller_namespace: str
    alias: None
    result: str = ""


class Suggestions:
    def __init__(self) -> None:
        self.ports = defaultdict[tuple[str, str], set[int]](set)  # by namespace and host
        self.access_lines = 0
        self.overflowed = False

    def read(self, file: BinaryIO) -> None:
        """`kubectl logs` may put a prefix or a time ahead of each line."""
        decode = msgspec.json.Decoder(_Line).decode
        while text := file.readline(MAX_LINE):
            self.access_lines += b'"result"' in text
            if b'"remote"' in text:
                try:
                    self._add(decode(text[text.index(b"{") :]))
                except (ValueError, RecursionError, msgspec.MsgspecError):
                    continue

    def _add(self, line: _Line) -> None:
        host, _, port = line.remote.rpartition(":")
        host, number = parse_host(host), int(port)
        if line.result in _HOPELESS or not 0 < number < 65536:
            return
        if not LABEL.fullmatch(line.caller_namespace) or (is_local_name(host, ()) and not is_address(host)):
            return
        key = line.caller_namespace, host
        if len(self.ports.get(key, ())) >= MAX_PORTS or (
            key not in self.ports and len(self.ports) >= MAX_HOSTS
        ):
            self.overflowed |= number not in self.ports.get(key, ())
        else:
            self.ports[key].add(number)

    def services(
        self, ramp: Callable[[str], str], intercepted: Collection[str] = ()
    ) -> Iterator[dict[str, Any]]:
        """`ramp` gives the full name of a namespace's ramp."""
        for (namespace, host), ports in sorted(self.ports.items()):
            annotations = {"egress-proxy/mode": "passthrough"}
            if ports == {443} and covers(intercepted, host):
                annotations = {"egress-proxy/mode": "reencrypt", "egress-proxy/intercept": "true"}
            if not (plain := all(map(LABEL.fullmatch, host.split(".")))):  # externalName cannot hold it
                annotations["egress-proxy/target"] = host
            yield {
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": {"name": service_name(host), "namespace": namespace, "annotations": annotations},
                "spec": {
                    "type": "ExternalName",
                    "externalName": host if plain else ramp(namespace),
                    "ports": [{"name": f"tcp-{port}", "port": port} for port in sorted(ports)],
                },
            }


def service_name(host: str) -> str:
    """No two hosts get the same one, in this run or another, so applying one never replaces another."""
    name = host.replace("-", "--").replace(".", "-")
    if LABEL.fullmatch(name) and name[0].isalpha():
        return name
    stem = re.sub("[^a-z0-9]+", "-", f"host-{host}")[:54].rstrip("-")
    return f"{stem}-{sha256(host.encode()).hexdigest()[:8]}"
