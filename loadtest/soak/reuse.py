"""Judges the reuse of connections to the remote, from what the remote and the clients recorded."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from loadtest.soak.remote import CLOSING_NAME, Arrival
from loadtest.soak.traffic import Traffic
from loadtest.soak.verdict import Check, none_of


def judge_reuse(traffic: Traffic, arrivals: Sequence[Arrival]) -> Iterator[Check]:
    yield none_of("Responses to another request", traffic.misdeliveries)
    posts = Counter(each.seed for each in arrivals if each.method == "POST")
    yield none_of("POSTs that arrived twice", [seed for seed, count in posts.items() if count > 1])
    callers = defaultdict(set)
    for each in arrivals:
        callers[each.connection].add(each.namespace)
    mixed = [" and ".join(sorted(namespaces)) for namespaces in callers.values() if len(namespaces) > 1]
    yield none_of("Remote connections that served two namespaces", mixed)
    # A client of this name makes one request, so a second on a connection is another client's.
    reused = [each for each in arrivals if each.name == CLOSING_NAME and each.idle is not None]
    yield Check("Requests on another client's remote connection", str(len(reused)), bool(reused), voids=True)
    yield none_of("POSTs on such a connection", [each.seed for each in reused if each.method == "POST"])
    crossed = sum(each.crossed for each in reused)
    yield Check("Requests that an idle close crossed", str(crossed), bool(crossed), voids=True)
