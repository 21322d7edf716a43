"""However clients come, a remote sees at most a tenth more connections than with no spares, plus two."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egress_proxy.connection.upstream.spares import LIFETIME, SAFE_AGE, Demand

gaps = st.sampled_from([0.0, 0.001, 0.05, 1.0, LIFETIME - 0.01, LIFETIME + 0.01, 60.0])
bursts = st.lists(st.tuples(gaps, st.integers(1, 60), st.integers(0, 3)), max_size=30)


class Worker:
    """Does with a Demand what the pool does, for a remote whose handshake takes `handshake` seconds."""

    def __init__(self, workers, handshake):
        self.demand, self.handshake = Demand(workers), handshake
        self.spares = deque()  # when each is ready
        self.dialled = self.waited = 0

    def serve(self, now):
        while self.spares and self.spares[0] + LIFETIME <= now:
            self.spares.popleft()
        took_spare = bool(self.spares)
        waited = not took_spare or self.spares.popleft() > now
        ahead = self.demand.note(now, took_spare, waited)
        self.spares += [now + self.handshake] * ahead
        self.dialled += ahead + (not took_spare)
        self.waited += waited


@settings(max_examples=300)
@given(bursts, st.integers(1, 4), st.sampled_from([0.0, 0.08, 2.0]))
def test_the_bound_holds_at_every_moment(bursts, count, handshake):
    workers, now, clients = [Worker(count, handshake) for _ in range(count)], 0.0, 0
    for gap, size, which in bursts:
        for _ in range(size):
            now, clients = now + gap, clients + 1
            workers[which % count].serve(now)
            assert sum(each.dialled for each in workers) <= 1.1 * clients + 2 + 1e-6


@pytest.mark.parametrize("gap", [0.02, 1.0])
def test_steady_clients_soon_stop_waiting(gap):
    worker = Worker(1, handshake=0.08)
    for number in range(100):
        worker.serve(number * gap)
    early = worker.waited
    for number in range(100, 200):
        worker.serve(number * gap)
    assert worker.waited == early < 50


def test_clients_that_come_seldom_cause_none():
    worker = Worker(1, handshake=0.08)
    for number in range(100):
        worker.serve(number * (LIFETIME + 1))
    assert worker.dialled == 100


def test_the_safe_age_stays_under_what_the_remote_has_been_seen_to_allow():
    demand = Demand(1)
    demand.note_unused(0.25, still_open=True)
    assert demand.safe_age == SAFE_AGE < 1
    demand.note_unused(3, still_open=True)
    assert 2.5 < demand.safe_age < 3
    demand.note_unused(0.5, still_open=False)
    assert demand.safe_age == 0.25
