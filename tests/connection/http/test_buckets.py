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


def served(bench, rate, gaps, seconds=600):
    """How many of each caller's requests pass, and how many it sends. Each sends one after each gap."""
    passed, sent, share = [0] * len(gaps), [0] * len(gaps), parse_rate(rate).share(1)
    moments = [
        (n * gap + caller / 999, caller) for caller, gap in enumerate(gaps) for n in range(int(seconds / gap))
    ]
    for bench.now, caller in sorted(moments):
        sent[caller] += 1
        passed[caller] += not bench.buckets.take(0, share, caller + 1)
    assert sum(passed) <= share.per_second * seconds + max(share.burst, 2)
    return passed, sent


@pytest.mark.parametrize(("rate", "gap"), [("5/s", 0.5), ("5/s", 31), ("1/s", 3), ("60/m", 2.5)])
def test_a_quiet_namespace_is_served_and_a_noisy_one_gets_the_rest(bench, rate, gap):
    passed, sent = served(bench, rate, [0.05, gap])
    assert passed[1] >= sent[1] - 1
    assert sum(passed) >= 0.85 * 600 * parse_rate(rate).share(1).per_second


def test_noisy_namespaces_get_equal_shares_however_hard_each_tries(bench):
    passed, _ = served(bench, "6/s", [0.01, 0.1, 0.3], seconds=100)
    assert passed == pytest.approx([200] * 3, rel=0.05)


def test_a_namespace_that_is_alone_gets_the_whole_burst_again(bench):
    share = parse_rate("100/s").share(1)
    bench.buckets.take(0, share, 2)
    bench.now += 601
    assert sum(not bench.buckets.take(0, share, 1) for _ in range(200)) == 100


def test_more_namespaces_than_a_page_holds_stay_within_the_limit(bench):
    served(bench, "10/s", [1] * 300, seconds=3)
    assert bench.drain("3/h", bucket=1) == 3
