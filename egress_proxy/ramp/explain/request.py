"""Puts a request through the ramp's own filters, and does not send it."""

from dataclasses import dataclass
from typing import NoReturn

import trio

from egress_proxy.connection.http.codec.http1_heads import parse_request
from egress_proxy.connection.http.exchange import Exchange
from egress_proxy.connection.http.filters.site import Shared
from egress_proxy.connection.io.fibers import in_fiber
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.plan import Plans
from egress_proxy.connection.routing.router import Router
from egress_proxy.connection.tokens.cache import Tokens
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.ramp.explain.key import stand_in_token
from egress_proxy.ramp.explain.steps import Question, Step, failed
from egress_proxy.report.access import Record
from egress_proxy.report.totals import Totals


@dataclass
class _Client:
    record: Record
    would_deny: Reason | None = None
    leave_at = 0.0

    def hold_body(self, exchange: Exchange) -> NoReturn:
        raise AssertionError("explain's request has no body, and is not sent")

    heard = hold_body

    def wind_down(self) -> None:
        pass


async def request_step(
    nursery: trio.Nursery, poller: Poller, router: Router, question: Question, enforced: bool
) -> Step:
    """`router` only reports what it would deny, and `enforced` says whether the ramp's does more."""
    assert question.request
    tokens = Tokens(nursery, router.facts, stand_in_token)
    plans = Plans(router, Shared(router.facts, None, tokens, lambda _: None, {}), Totals())
    plan = plans[
        question.caller.scope if question.caller else None, question.name, question.port, question.wire, False
    ]
    client = _Client(Record(connection="", caller_address=""))
    try:
        request = parse_request(
            b"%s %s HTTP/1.1\r\nHost: %s\r\n\r\n" % (*question.request, question.name.encode())
        )
    except Refusal as refusal:
        return failed("request", refusal)
    exchange = Exchange(plan.chain, client, request, request.host, plan.targets[0], 0.0)
    if reply := await in_fiber(poller, exchange.wait(exchange.judge(plan.chain.on_request))):
        return failed("request", Refusal(reply.result, *(reply.reason or Reason(reply.detail or ""))))
    if client.would_deny and enforced:
        return failed("request", Refusal(Result.DENIED, *client.would_deny))
    return Step("request", True, f"would deny: {client.would_deny}" if client.would_deny else "allowed")
