"""One request and its response through an HTTP/1 rewriter that has every feature switched on."""

from egress_proxy.connection.http.credentials import Authoriser
from egress_proxy.connection.http.http1_pooled import PooledHttp1
from egress_proxy.connection.http.names import Names

from egress_proxy.connection.http.exchange import Exchange
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.rules import forbids, parse_rules
from egress_proxy.model.names import AliasId
from egress_proxy.model.routing.route import Route
from egress_proxy.model.routing.target import Target
from egress_proxy.model.secrets.credentials import Credentials
from egress_proxy.report.access import Record
from egress_proxy.report.requests import RequestLog, RequestStats

ALIAS = Alias(AliasId("shop", "pay"), target="api.example.com")
ROUTE = Route(ALIAS.id, ALIAS, Target(ALIAS.id, ALIAS.target, 443, ALIAS.target, True), None)
RULES = parse_rules(["GET /a/*/b*c/**", "GET /*:generate"])
AUTHORISER = Authoriser(Credentials(((b"X-Api-Key", b"sk_live_0123456789"),)), None)


def exchange_with_everything(request, response):
    exchange = Exchange(Names(ROUTE, "pay.shop.svc", 443, True), RequestStats())
    exchange.check = lambda request: forbids(RULES, request.method, request.path)
    exchange.log = RequestLog(Record(connection="", caller_address=""), lambda _: None)
    rewriter = PooledHttp1(exchange, None)
    rewriter.authorise_with(AUTHORISER)
    rewriter.up(request)
    rewriter.down(response)
    return rewriter.reusable, rewriter.remote_timeout
