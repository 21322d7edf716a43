"""Aliases from a real kube-apiserver, through its good days and its bad ones."""

import json
import threading
import time
from contextlib import contextmanager

import pytest

from tests.support.api_relay import ApiRelay
from tests.support.clients import connect, curl
from tests.support.messages import get
from tests.support.proxy import run
from tests.support.remotes import HttpRemote
from tests.support.services import MARKER, RAMP, reencrypt, secret
from tests.support.tenants import opened, pod, visit, within
from tests.support.waiting import PATIENCE, background, wait_for

RECOVERY = 60  # retries back off


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote())


@pytest.fixture(scope="module")
def cluster(api_server, remote):
    cluster = api_server
    cluster.create(reencrypt("shop/pay", {443: remote.port, 80: remote.port}, RAMP, target="remote.test"))
    return cluster


@pytest.fixture(scope="module")
def create(cluster, remote):
    return lambda name: cluster.create(reencrypt(f"shop/{name}", {80: remote.port}))


@pytest.fixture(scope="module")
def proxy(lab, cluster):
    return lab.serve_cluster(cluster.kubeconfig)


@pytest.fixture(scope="module")
def behind_relay(lab, cluster, tmp_path_factory):
    def start(**options):
        relay = lab.add(ApiRelay(cluster, tmp_path_factory.mktemp("relay")))
        proxy = lab.serve_cluster(relay.kubeconfig, **options)
        wait_for(lambda: relay.watches, "the watch")
        return proxy, relay

    return start


def status(proxy, name):
    with connect(proxy) as client:
        return get(client, f"{name}.shop").status


def wait_for_status(proxy, name, expected, timeout=PATIENCE):
    wait_for(lambda: status(proxy, name) == expected, f"{expected} from {name}", timeout)


@contextmanager
def without_a_blink(proxy):
    """Asks for an alias that nothing touches, over and over."""
    done = threading.Event()

    def ask():
        seen = {status(proxy, "pay")}
        while not done.wait(0.02):
            seen.add(status(proxy, "pay"))
        return seen

    asking = background(ask)
    try:
        yield
    finally:
        done.set()
    assert asking.result(PATIENCE) == {200}


def test_curl_reaches_the_remote_through_a_real_service(proxy, remote):
    result = curl(proxy, "https://pay.shop.svc.cluster.local/", cafile=proxy.folder / "ca/ca.crt")
    assert (result.stdout, result.stderr) == ("hello", "")
    seen = remote.requests.pop()
    assert (seen.sni, seen["host"]) == ("remote.test", f"remote.test:{remote.port}")


def test_a_service_is_followed_from_creation_to_deletion(cluster, create, proxy):
    with without_a_blink(proxy):
        alias = create("brief")
        wait_for_status(proxy, "brief", 200)
        cluster.patch(alias, {"metadata": {"annotations": {"egress-proxy/mode": "reencrpyt"}}})
        wait_for_status(proxy, "brief", 502)
        assert "reencrypt" in proxy.wait_for_event("bad alias", alias="shop/brief")["cause"]
        cluster.delete(alias)
        wait_for_status(proxy, "brief", 404)


def test_a_service_that_changes_type_loses_its_route(cluster, create, proxy):
    with without_a_blink(proxy):
        alias = create("fickle")
        wait_for_status(proxy, "fickle", 200)
        cluster.patch(alias, {"spec": {"type": "ClusterIP"}})  # externalName stays behind
        wait_for_status(proxy, "fickle", 404)
        cluster.patch(alias, {"spec": {"type": "ExternalName"}})
        wait_for_status(proxy, "fickle", 200)


def test_the_aliases_command_lists_the_cluster(cluster):
    result = run("aliases", "--kubeconfig", cluster.kubeconfig, "-o", "json")
    rows = {row["alias"]: row for row in json.loads(result.stdout)}
    assert (rows["shop/pay"]["mode"], rows["shop/pay"]["ready"]) == ("reencrypt", True)
    assert "default/kubernetes" not in rows


def test_a_410_brings_a_new_list(cluster, create, behind_relay):
    doomed = create("doomed")
    proxy, relay = behind_relay()
    with without_a_blink(proxy):
        (watch := relay.watches[-1]).silent = True
        cluster.delete(doomed)
        create("missed")
        watch.expire()
        wait_for_status(proxy, "missed", 200)
        wait_for_status(proxy, "doomed", 404)
    assert len(relay.lists) == 2


def test_a_rotated_token_is_picked_up(create, behind_relay):
    proxy, relay = behind_relay()
    with without_a_blink(proxy):
        (watch := relay.watches[-1]).silent = True
        relay.rotate_token()
        watch.end()
        create("rotated")
        wait_for_status(proxy, "rotated", 200)


def test_the_last_table_serves_while_the_api_server_is_away(lab, cluster, create, proxy):
    with without_a_blink(proxy):
        cluster.stop()
        try:
            newcomer = lab.serve_cluster(cluster.kubeconfig, wait=False)
            assert (newcomer.admin("/livez")[0], newcomer.admin("/readyz")[0]) == (200, 503)
            assert proxy.ready()
        finally:
            cluster.start()
        create("afterwards")
        wait_for_status(proxy, "afterwards", 200, RECOVERY)
    wait_for(newcomer.ready, "the first list", RECOVERY)
    assert status(newcomer, "pay") == 200


def test_a_silent_watch_is_replaced(create, behind_relay):
    proxy, relay = behind_relay(constants={"sources.cluster.watch.SILENCE": 2})
    relay.watches[-1].silent = True
    with proxy, without_a_blink(proxy):
        create("unheard")
        wait_for_status(proxy, "unheard", 200, RECOVERY)


def test_a_quiet_address_gets_no_key_while_it_may_be_another_pods(cluster, remote, behind_relay):
    def result(address, name="keyed"):
        return visit(proxy, address, name)["result"]

    cluster.create(secret("shop/key", X_Key=MARKER))
    cluster.create(reencrypt("shop/keyed", {80: remote.port}, credentials="key"))
    quiet, connected = within(None), within(None)
    cluster.run(gone := pod("shop/gone"), quiet)
    cluster.run(pod("shop/connected"), connected)
    proxy, relay = behind_relay(constants={"connection.routing.continuity.LONGEST_GAP": 2})
    with proxy, opened(proxy, connected, "keyed") as kept:
        relay.cut_off()
        proxy.wait_for_event("cannot watch; keeping what is known", source="pods")
        cluster.delete(gone)
        cluster.run(pod("bank/successor"), quiet)
        time.sleep(2.1)  # any call from that address would count as its being in use
        assert (result(quiet), result(quiet, "pay")) == ("unconfirmed_caller", "ok")
        assert (get(kept, "keyed").status, result(connected)) == (200, "ok")
        relay.is_cut_off = False
        wait_for(lambda: result(quiet, "keyed.shop") == "denied", "the new Pod to be known", RECOVERY)
        assert result(connected) == "ok"


def test_a_blocked_watch_does_not_delay_the_exit(behind_relay):
    proxy, relay = behind_relay()
    relay.watches[-1].silent = True
    proxy.terminate()
    assert proxy.process.wait(5) == 0  # far sooner than the watch would give up
