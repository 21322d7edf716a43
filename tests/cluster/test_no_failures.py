"""A client that makes a new connection every 20 ms does not notice routine work."""

from tests.cluster.support.kube import kubectl, named, wait_for
from tests.cluster.support.pods import metric
from tests.cluster.support.release import RAMP, from_each_ramp, in_controller, pods, processes, settle


def assert_unnoticed(replies):
    assert [reply for reply in replies if reply["status"] != 200] == []
    assert replies[-1]["leaf"] != replies[0]["leaf"]


def test_a_rolling_restart(client, pay):
    before = processes(RAMP)
    with client.steadily(pay) as replies:
        kubectl("rollout", "restart", *named("deployment", RAMP))
        settle(RAMP)
    assert before.isdisjoint(processes(RAMP))
    assert_unnoticed(replies)


def test_a_ca_rotation(client, pay):
    def roots():
        return set(client.run("cat", "/trust/ca.crt").split("-----BEGIN")[1:])

    old = roots()
    assert from_each_ramp(client, pay) == {200}
    with client.steadily(pay) as replies:
        in_controller("ca", "rotate", "add")
        wait_for(lambda: roots() > old, "both roots in the pod")
        in_controller("ca", "rotate", "switch")
        wait_for(lambda: all(metric(ramp, "stale_leaves") == [0] for ramp in pods(RAMP)), "new leaves")
        in_controller("ca", "rotate", "drop")
        wait_for(lambda: roots().isdisjoint(old), "the old root to leave the pod")
        assert from_each_ramp(client, pay) == {200}
    assert_unnoticed(replies)
