"""A ramp with no CA of its own, through the signer's outages and restarts."""

import ssl
from datetime import datetime

import pytest
import trustme

from tests.support.authorities import served_leaf, stored, trusting
from tests.support.clients import connect
from tests.support.csrs import requests_for
from tests.support.messages import get
from tests.support.remotes import HttpRemote
from tests.support.services import reencrypt, remote_cas
from tests.support.waiting import PATIENCE, background, wait_for


@pytest.fixture(scope="module")
def ramp(cluster, alias, start_ramp):
    for name in "crowded", "idle", "known", "renewed", "refused":
        alias(name)
    return start_ramp(flags=["--connect-timeout=30s"])


def result(ramp, name, roots):
    """What the access log says of a client that sends one request, if its handshake succeeds."""
    with connect(ramp, 443) as client:
        try:
            get(client.start_tls(trusting(roots), server_hostname=f"{name}.shop.svc"), f"{name}.shop.svc")
        except ssl.SSLError:
            pass
    return ramp.logged(client)


def test_simultaneous_connections_share_one_request_that_waits_for_the_signer(lab, cluster, ramp):
    with lab.control(cluster):
        files = stored(cluster)
        known = served_leaf(ramp, "known", files["ca.crt"])

    crowd = [background(served_leaf, ramp, "crowded", files["ca.crt"]) for _ in range(10)]
    wait_for(lambda: requests_for(cluster, "crowded"), "the request")
    assert served_leaf(ramp, "known", files["ca.crt"]) == known
    assert ramp.ready()
    assert not any(client.done() for client in crowd)

    # A restart keeps the CA. It signs even if an option is faulty, here a selector that the API rejects.
    with lab.control(cluster, "--trust-selector=in in in", wait=False):
        assert len({client.result(PATIENCE) for client in crowd}) == 1
    assert stored(cluster) == files
    assert [len(requests_for(cluster, name)) for name in ("crowded", "known", "idle")] == [1, 1, 0]


def test_a_denial_reaches_the_access_log_and_is_not_asked_for_again_at_once(lab, cluster, ramp):
    with lab.control(cluster, "--ramp-account=somebody-else"):
        roots = stored(cluster)["ca.crt"]
        for line in [result(ramp, "refused", roots) for _ in range(10)]:
            assert line["result"] == "no_certificate"
            assert "somebody-else" in line["detail"]
    assert len(requests_for(cluster, "refused")) < 10


@pytest.fixture(scope="module")
def roots(lab, cluster):
    """Of a controller that stays for the rest of the file, and signs short-lived leaves."""
    lab.control(cluster, "--leaf-lifetime=8s")
    return stored(cluster)["ca.crt"]


def test_an_idle_leaf_is_renewed_early_with_a_new_key(cluster, ramp, roots):
    first = served_leaf(ramp, "renewed", roots)
    wait_for(lambda: len(requests_for(cluster, "renewed")) > 1, "a second request")
    made = sorted(each["metadata"]["creationTimestamp"] for each in requests_for(cluster, "renewed"))
    assert datetime.fromisoformat(made[1]) < first.not_valid_after_utc
    wait_for(lambda: served_leaf(ramp, "renewed", roots).public_key() != first.public_key(), "the new leaf")


def test_a_remote_ca_is_followed_in_the_cluster(lab, cluster, ramp, roots):
    def becomes(expected):
        wait_for(lambda: result(ramp, "private", roots)["result"] == expected, expected)

    private = trustme.CA()
    cluster.create(reencrypt("shop/private", {443: lab.add(HttpRemote(ca=private)).port}, remote_ca="bank"))
    cluster.create(remote_cas("elsewhere", bank=private))
    becomes("bad_alias")
    config_map = cluster.create(remote_cas("shop", bank=private))
    becomes("ok")
    cluster.patch(config_map, remote_cas("shop", bank=trustme.CA()))
    becomes("remote_untrusted")
    cluster.delete(config_map)
    becomes("bad_alias")
