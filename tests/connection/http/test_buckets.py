"""The token buckets, on a clock that the test moves."""

import subprocess
import sys

import pytest

from egress_proxy.certs.contexts import memory_file
from egress_proxy.connection.http.filters.buckets import Buckets
from egress_proxy.model.aliases.rate import parse_rate


class Bench:
    def __init__(self, file):
        self.now, self.descriptor = 5.0, file.fileno()
        self.buckets = Buckets(self.descriptor, lambda: self.now)

    def wait(self, rate, ramps=1, bucket=0):
        return self.buckets.take(bucket, parse_rate(rate).share(ramps))

    def drain(self, *args, **options):
        return sum(not self.wait(*args, **options) for _ in range(2000))


@pytest.fixture
def bench():
    with memory_file() as file:
        yield Bench(file)


def test_a_burst_then_the_rate_and_no_more_after_a_rest(bench):
    assert bench.drain("600/m") == 600
    assert bench.wait("600/m") == pytest.approx(0.1)
    bench.now += 2
    assert bench.drain("600/m") == 20
    bench.now += 9999
    assert bench.drain("600/m") == 600


def test_a_share_below_one_request(bench):
    assert bench.drain("1/s", ramps=4) == 1
    assert bench.wait("1/s", ramps=4) == 4
    bench.now += 4
    assert bench.drain("1/s", ramps=4) == 1


def test_a_lower_limit_leaves_no_debt(bench):
    bench.drain("1000/h")
    assert bench.wait("2/s") == 0.5


def test_buckets_are_apart(bench):
    assert [bench.drain("3/h", bucket=number) for number in (100_000, 0, 1, 0)] == [3, 3, 3, 0]


def test_processes_that_race_get_exactly_the_burst_between_them(bench):
    script = f"""
from egress_proxy.connection.http.filters.buckets import Buckets, Share
buckets = Buckets({bench.descriptor}, lambda: 1)
print(flush=True), input()
print(sum(not buckets.take(0, Share(1, 30_000)) for _ in range(20_000)))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    racers = [
        subprocess.Popen([sys.executable, "-c", script], pass_fds=[bench.descriptor], **pipes) for _ in "abc"
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
    assert sum(int(racer.communicate()[0]) for racer in racers) == 30_000
