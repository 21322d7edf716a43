"""An HTTP session in a real Flow, with its real filters, on sockets that only record what is sent."""

import weakref
from collections import Counter
from types import SimpleNamespace

from egress_proxy.connection.http.exchange import Chain
from egress_proxy.connection.http.filters.chain import filters_for
from egress_proxy.connection.http.filters.site import Shared, Site
from egress_proxy.connection.http.http1 import Http1
from egress_proxy.connection.io.compiled.load import open_socket
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.connection.upstream.failover import Failover
from egress_proxy.connection.upstream.pool import Destination
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.rules import parse_rules
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId
from egress_proxy.model.policy.policy import parse_policy
from egress_proxy.model.results import Outcome, Result
from egress_proxy.model.routing.route import Route
from egress_proxy.model.routing.target import Target
from egress_proxy.model.secrets.credentials import Credentials
from egress_proxy.model.secrets.secret import Secret
from egress_proxy.report.access import Record
from egress_proxy.report.requests import RequestStats

ALIAS, REMOTE = b"pay.shop.svc", b"api.example.com"
_poller = Poller()  # it never runs


def _ignore(*_, **__):
    pass


def _close(client, remotes):
    for each in client, *remotes:
        each.close()


def chain_for(port=443, client_tls=True, remote_tls=True, credentials=None, policy=None, **settings):
    """Of an alias from ALIAS to REMOTE. `settings` are Alias's fields."""
    host, facts = REMOTE.decode(), Facts(("cluster.local",))
    alias = Alias(AliasId("shop", "pay"), target=host, credentials=credentials and "key", **settings)
    facts.secrets[AliasId("shop", "key")] = Secret((), credentials, None)
    facts.policy = parse_policy(policy) if policy else facts.policy
    route = Route(
        alias.id, alias, Target(alias.id, host, port, host, remote_tls), None, credentials=credentials
    )
    dialled = ALIAS.decode(), 443 if client_tls else 80, client_tls
    site = Site(Shared(facts, None, None, _ignore, {}), route, "shop", *dialled, checks_host=False)
    return Chain(filters_for(site), Destination([route.target], True, None, bool), RequestStats())


class Recorder(Socket):
    def __init__(self):
        super().__init__(_poller, open_socket("127.0.0.1"), "127.0.0.1", _poller.turns.nobody)
        self.sent = bytearray()

    def send(self, data):
        self.sent += data
        return True

    def take_sent(self):
        sent, self.sent = bytes(self.sent), bytearray()
        return sent

    def is_open(self):
        return not self.ended


class _Pool:
    """It always has a new connection at hand."""

    def __init__(self):
        self.failover, self.remotes = Failover(1.0, None), []
        self.connector = SimpleNamespace(close=lambda upstream, *_, **__: upstream.close())
        self.give_back, self.habits = _ignore, lambda _: SimpleNamespace()

    def take(self, where, who, target, used):
        self.remotes.append(Recorder())
        return Upstream(self.remotes[-1], target, 0.0)


class Relayed:
    """`up` and `down` are one read from the client or the remote, and return what the other was sent."""

    def __init__(self, chain, version=Http1, **options):
        """`options` go to the session."""
        self.client, self.record, pool = Recorder(), Record(connection="", caller_address=""), _Pool()
        self.session = version(self.client, self.record, pool, Counter(), chain, None, **options)
        self.flow, self.remotes = self.session.flow, pool.remotes
        weakref.finalize(self, _close, self.client, self.remotes)
        self.flow.attend(self.client)

    def up(self, data=b""):
        self.read(self.client, data)
        return b"".join([remote.take_sent() for remote in self.remotes])

    def down(self, data=b""):
        self.read(self.remotes[-1], data)
        return self.client.take_sent()

    def read(self, source, data):
        """One turn. While `source.has_more`, the relay would come back with no bytes."""
        if not self.flow.ending and source.flow:
            self.flow.forward(source, data)
        self._run_due()

    def remote_closes(self):
        self.flow.end_of_file(self.remotes[-1])
        self._run_due()
        return self.client.take_sent()

    def _run_due(self):
        while _poller.due:
            _poller.due.popleft()()
        if self.flow.ending and self.flow.ending.error:
            raise self.flow.ending.error

    @property
    def failure(self):
        """The Outcome with which the connection was broken off, or else that of its first failed request."""
        return self.flow.ending.refusal if self.flow.ending else self.session.failure


def exchange_with_everything(request, response):
    """Through HTTP/1 with every filter that reads text, as far as the remote's return to the pool."""
    chain = chain_for(
        credentials=Credentials(((b"X-Api-Key", b"sk_live_0123456789"),)),
        allow_requests=parse_rules(["GET /a/*/b*c/**", "GET /*:generate", "GET /a"]),
        policy={"logRequests": True},
    )
    relayed = Relayed(chain)
    if relayed.up(request):
        relayed.down(response)
    relayed.session.close(relayed.failure or Outcome(Result.OK))
