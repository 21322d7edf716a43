"""Whether an address still has the Pod that it had when the ramp last heard from the API server.

A Pod ends its connections as it goes, and its address is not given out again at once. So an address that has
been in use all along has the same Pod. One that has been quiet for long may have another by now.
"""

from collections.abc import Iterable

from egress_proxy.model.callers import Caller

# Seconds for which a quiet address is believed. That outlasts a restart of the API server, or a large list.
LONGEST_GAP = 60.0


class Continuity:
    def __init__(self, since: float) -> None:
        self._since = since
        self.pause = LONGEST_GAP / 10  # between two calls of `still_open`
        self._seen: dict[str, float] = {}

    def on_arrival(self, caller: Caller, address: str, now: float) -> Caller:
        if not caller.pod:  # a range in the policy does not depend on the API server
            return caller
        if now - self._seen.get(address, self._since) > LONGEST_GAP:
            return caller._replace(scope=caller.scope._replace(unconfirmed=True))
        self._seen[address] = now
        return caller

    def still_open(self, addresses: Iterable[str], now: float) -> None:
        """Of the connections whose callers were confirmed."""
        self._seen.update(dict.fromkeys(addresses, now))
