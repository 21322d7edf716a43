"""A scrape shares the process with traffic, however long the aliases take to judge."""

import trio
from trio.testing import MockClock

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.status.readiness import readiness
from egress_proxy.ramp import alias_states
from egress_proxy.report.metrics import Metric


def test_a_slow_count_gives_way_is_resumed_and_is_then_remembered(monkeypatch):
    facts, clock, order = Facts(["cluster.local"]), MockClock(), []
    for number in range(300):
        alias = Alias(AliasId("shop", f"a{number}"), problem="bad")
        facts.put(Kind.SERVICE, alias.id, alias)
    states = alias_states.AliasStates(facts)

    def slowly(*arguments):
        clock.jump(alias_states.SCRAPE_PATIENCE / 200)
        order.append("j")
        return readiness(*arguments)

    async def traffic():
        while True:
            order.append("t")
            await trio.lowlevel.checkpoint()

    async def scrapes():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(traffic)
            counts = [(await states.samples())[Metric.ALIASES, ("bad",)] for _ in range(2)]
            states.changed(Kind.POD, None)
            counts.append((await states.samples())[Metric.ALIASES, ("bad",)])
            nursery.cancel_scope.cancel()
        return counts

    monkeypatch.setattr(alias_states, "readiness", slowly)
    first, second, third = trio.run(scrapes, clock=clock)
    assert 0 < first < second == third == order.count("j") == 300
    assert "jjjj" not in "".join(order)
