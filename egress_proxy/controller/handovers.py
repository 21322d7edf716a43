"""Takes each namespace through the steps of a move, and has the ramps told of each."""

import time
from collections.abc import Callable
from functools import partial

from egress_proxy.controller.queue import Deference, Queue
from egress_proxy.controller.reconciler import AliasReconciler
from egress_proxy.model.names import AliasId
from egress_proxy.model.ramps import OTHERS, Steering
from egress_proxy.model.status.handover import next_steering, placed_apart
from egress_proxy.sources.cluster.api import Api, in_thread
from egress_proxy.sources.cluster.ramps import admin_addresses

POLL = 2.0  # seconds, while a move is under way


class Handovers:
    def __init__(
        self, api: Api, aliases: AliasReconciler, steers: bool, propose: Callable[[Steering, Steering], None]
    ) -> None:
        """`propose` takes what is stored, and what should replace it."""
        self._api, self._aliases, self._facts = api, aliases, aliases.facts
        self._steers, self._propose = steers, propose
        self._deference = Deference[str]()
        self.queue = Queue("handover", self._step)

    def refresh(self) -> None:
        self.queue.add("ramps")

    async def _step(self, key: str) -> float | None:
        facts = self._facts
        if not self._steers:
            return self._propose(facts.steering, {})
        opinion = facts.policy.ramps
        if all(facts.steered_to(each) == facts.policy.of(each).ramp for each in placed_apart(facts)):
            self._deference.agreed(key, opinion)
            running, steered = {}, {}
        elif pause := self._deference.wait(key, opinion):
            return pause
        else:
            running = await in_thread(partial(admin_addresses, self._api, facts.ramps.namespace))
            steered = self._steered()

        def is_fit(namespace: str) -> bool:
            return all(map(self._aliases.has_its_secrets, steered[namespace]))

        steering = next_steering(facts, time.time(), running, steered.__contains__, is_fit)
        self._propose(facts.steering, steering)
        return POLL if any(each.others for each in steering.values()) else None

    def _steered(self) -> dict[str, list[AliasId]]:
        """The aliases that have opted in, by their namespace or OTHERS."""
        named, found = placed_apart(self._facts), dict[str, list[AliasId]]()
        for alias in self._aliases.opted_in():
            namespace = alias.id.namespace
            found.setdefault(namespace if namespace in named else OTHERS, []).append(alias.id)
        return found
