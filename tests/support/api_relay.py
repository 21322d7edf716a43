"""Stands in front of the real API server, to show the faults that it will not show on demand."""

import json
import queue
import secrets
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

from tests.support.messages import head, read_message, response
from tests.support.remotes import Remote
from tests.support.waiting import background

_GONE = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "Expired", "code": 410}


class Watch:
    """One watch in progress."""

    def __init__(self):
        self.silent = False  # once set, events are lost and the connection stays open
        self.events = queue.SimpleQueue()

    def end(self):
        self.events.put(b"")

    def expire(self):
        """Ends as when etcd has compacted past it: a 410 inside the 200."""
        self.events.put(json.dumps({"type": "ERROR", "object": _GONE}).encode() + b"\n")
        self.end()


class ApiRelay(Remote):
    """Passes on the requests that carry the token in its `kubeconfig`'s token file.

    It reads as the administrator, and writes with the token `writer`, if there is one.
    """

    def __init__(self, control_plane, folder, writer=None):
        super().__init__(["127.0.0.1"], ca=control_plane.ca)
        self._control_plane = control_plane
        self._writer = writer
        self._token_file = folder / "token"
        self.rotate_token()
        self.kubeconfig = control_plane.write_kubeconfig(
            folder / "kubeconfig", self.port, tokenFile=str(self._token_file)
        )
        self.lists = []  # the query of each list of Services
        self.watches = []  # each Watch of Services
        self._every_watch = []
        self.requests = []  # each one's method and target, refused or not
        self.throttles = lambda method, target: False  # whether to answer 429
        self.is_cut_off = False

    def cut_off(self):
        """The cluster goes on, and the client cannot reach it."""
        self.is_cut_off = True
        for watch in self._every_watch:
            watch.end()

    def rotate_token(self):
        """As the kubelet does it, except that the old token is void at once."""
        self._token = secrets.token_hex()
        self._token_file.write_text(self._token)

    def handle(self, stream):
        while True:
            request = read_message(stream)
            method, target, _ = request.line.split()
            self.requests.append((method, target))
            url = urlsplit(target)
            query = parse_qs(url.query.lower())
            of_services = url.path.endswith("/services")
            if self.is_cut_off:
                stream.send(response(status="503 Service Unavailable"))
            elif request.all("authorization") != [f"Bearer {self._token}"]:
                stream.send(response(status="401 Unauthorized"))
            elif self.throttles(method, target):
                stream.send(response(b"Too many requests", "Retry-After: 1", status="429 Too Many Requests"))
            elif query.get("watch") in (["true"], ["1"]):
                self._watch(stream, target, self.watches if of_services else [])
            else:
                sent = json.loads(request.body or "null")
                status, body = self._control_plane.call(method, target, sent, sent and self._writer)
                self.lists += [query] if of_services and query.get("limit") != ["1"] else []
                stream.send(response(body, "Content-Type: application/json", status=f"{status} Relayed"))

    def _watch(self, stream, target, record):
        reply = self._control_plane.open("GET", target).getresponse()
        stream.send(head(f"HTTP/1.1 {reply.status} Relayed", "Transfer-Encoding: chunked"))
        record.append(watch := Watch())
        self._every_watch.append(watch)
        background(_follow, reply, watch)
        while event := watch.events.get():
            stream.send(b"%x\r\n%b\r\n" % (len(event), event))
        stream.send(b"0\r\n\r\n")


def _follow(reply, watch):
    try:
        with closing(reply):
            for event in reply:
                if not watch.silent:
                    watch.events.put(event)
    finally:
        if not watch.silent:
            watch.end()
