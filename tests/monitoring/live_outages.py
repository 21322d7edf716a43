"""Nine outages at once, under the shipped rules on a real Prometheus. It takes eight minutes."""

import threading
import time
from contextlib import suppress

from tests.support.clients import connect_tls
from tests.support.helm import CHART
from tests.support.messages import head, read_message, request, response
from tests.support.oauth import TokenServer
from tests.support.prometheus import Prometheus
from tests.support.proxy import write_manifests
from tests.support.remotes import Remote
from tests.support.services import reencrypt, secret
from tests.support.waiting import background

GOOD, BAD = 180, 300  # seconds
EXPECTED = {
    "secret": "RemoteFailing",
    "s401": "RemoteErrors",
    "s429": "RemoteErrors",
    "limit": "RateLimited",
    "slow": "RemoteSlow",
    "stall": "RemoteStalling",
    "s503": "RemoteErrors",
    "changing": "RemoteErrors",
    "token": "RemoteErrors",
}
ORDINARY = "s404", "poll"


class Vendor(Remote):
    failed_at = None

    def handle(self, stream):
        while True:
            stream.socket.settimeout(None)
            name, status = read_message(stream).line.split()[1][1:], "200"
            if self.failed_at and name == "stall":
                stream.send(head("HTTP/1.1 200 OK", "Content-Length: 9"))
                continue
            if self.failed_at and name[1:].isdigit():
                status = name[1:]
            elif self.failed_at and name == "changing":
                status = "429" if time.monotonic() < self.failed_at + 240 else "503"
            time.sleep(20 if name == "poll" or (self.failed_at and name == "slow") else 0.2)
            stream.send(response(status=f"{status} So"))


def test_each_fires_within_five_minutes_and_ordinary_traffic_does_not(lab):
    vendor, server, stop = lab.add(Vendor()), lab.add(TokenServer(lifetime=20)), threading.Event()
    settings = {"secret": {"credentials": "key"}, "token": {"credentials": "oauth"}}

    def manifests():
        for name in *EXPECTED, *ORDINARY:
            yield reencrypt(f"shop/{name}", {443: vendor.port}, **settings.get(name, {}))
        yield server.secret("shop/oauth")

    def call_on(name):
        while not stop.wait(0.5):
            with (
                suppress(OSError, EOFError),
                connect_tls(proxy, f"{name}.shop.svc", source="127.1.0.1") as client,
            ):
                client.socket.settimeout(60)
                client.send(request(f"{name}.shop.svc", line=f"GET /{name} HTTP/1.1"))
                read_message(client)

    policy = write_manifests(lab.folder / "policy.yaml", {"callers": {"127.1.0.0/16": "shop"}})
    key = secret("shop/key", Authorization="Bearer 0123456789abcdef")
    proxy = lab.serve(*manifests(), key, flags=["--policy", policy])
    prometheus = Prometheus(lab, proxy, rules=[CHART / "alerts.yaml"])
    lab.callback(stop.set)
    for name in [*EXPECTED, *ORDINARY] * 3:
        background(call_on, name)
    time.sleep(GOOD)

    settings["limit"] = {"rate_limit": "1/s"}
    write_manifests(proxy.folder / "aliases.yaml", *manifests())
    server.fault, vendor.failed_at, fired = lambda: ("", 503), time.monotonic(), {}
    while (seconds := time.monotonic() - vendor.failed_at) < BAD:
        for alert in prometheus.query('ALERTS{alias!="", alertstate="firing"}'):
            fired.setdefault((alert["alias"], alert["alertname"]), round(seconds))
        time.sleep(5)
    print(*sorted(fired.items()), sep="\n")
    assert set(fired) == {(f"shop/{name}", f"EgressProxy{alert}") for name, alert in EXPECTED.items()}
