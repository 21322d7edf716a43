"""A watch, across a restore of etcd from a copy of its data."""

import pytest
import trio

from egress_proxy.sources.cluster import watch
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.configmaps import data_of, watch_config_maps
from egress_proxy.sources.cluster.pods import watch_pods
from egress_proxy.sources.cluster.services import SERVICES, digest_service
from egress_proxy.sources.mirror import Mirror
from tests.support.control_plane import ControlPlane
from tests.support.services import core, service

POD = core("Pod", "shop/app", spec={"containers": [{"name": "app", "image": "app"}]})
SETTINGS = core("ConfigMap", "shop/settings", data={"age": "old"})
BACKED_UP = {"kept"}, ("127.1.0.1",), "old"
LOST = {"lost"}, ("127.1.0.2",), "new"


@pytest.fixture(scope="module")
def cluster(lab):
    cluster = lab.add(ControlPlane(lab.folder)).start()
    cluster.create(service("shop/kept"))
    cluster.create(SETTINGS)
    cluster.run(POD, "127.1.0.1")
    return cluster


@pytest.fixture(scope="module")
def account(cluster):
    rights = ("", "services", "list watch"), ("", "pods", "list watch")
    return cluster.account("shop", "watcher", *rights, ("", "configmaps", "list watch", "settings"))


class Link(Api):
    """Holds back each new watch while it is not `open`, so the watcher sees nothing of an outage."""

    open, held = True, 0

    def stream(self, *arguments):
        self.held += 1
        while not self.open:
            trio.from_thread.run(trio.sleep, 0.05)
        self.held -= 1
        yield from super().stream(*arguments)


class Watcher:
    def __init__(self, account):
        self.link = Link(account.kubeconfig)
        self._mirrors = services, pods, maps = [Mirror(lambda *_: None) for _ in range(3)]
        self.watches = [
            watch.Watch(self.link, SERVICES, digest_service, services),
            watch_pods(self.link, pods),
            watch_config_maps(self.link, "settings", data_of, maps),
        ]

    def state(self):
        services, pods, maps = (mirror.known for mirror in self._mirrors)
        names = {name for namespace, name in services if namespace == "shop"}
        return pods and maps and (names, pods["shop", "app"].addresses, maps["shop"]["age"])


async def until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.05)


def write(cluster, count):
    for number in range(count):
        cluster.namespace("shop", {"written": str(number)})


@pytest.fixture
async def watcher(nursery, cluster, account, monkeypatch, stream):
    """It has followed changes that came after the backup."""
    monkeypatch.setattr(watch, "STREAM", stream)
    monkeypatch.setattr(watch, "SILENCE", stream + 5)
    cluster.back_up()
    watcher = Watcher(account)
    for each in watcher.watches:
        nursery.start_soon(each.run)
    await until(lambda: watcher.state() == BACKED_UP)
    await trio.to_thread.run_sync(write, cluster, 100)
    cluster.delete(service("shop/kept"))
    cluster.create(service("shop/lost"))
    cluster.run(POD, "127.1.0.2")
    cluster.patch(SETTINGS, {"data": {"age": "new"}})
    await until(lambda: watcher.state() == LOST)
    return watcher


@pytest.mark.parametrize("stream", [2])
async def test_a_revision_that_went_back_is_noticed_though_no_request_failed(cluster, watcher):
    before, watcher.link.open = cluster.revision(), False
    await until(lambda: watcher.link.held == 3)
    await trio.to_thread.run_sync(cluster.restore)
    assert cluster.revision() < before
    watcher.link.open = True
    await until(lambda: watcher.state() == BACKED_UP)


@pytest.mark.parametrize("stream", [600])
async def test_a_restore_is_noticed_though_the_revision_has_overtaken_ours(cluster, watcher):
    before = cluster.revision()
    cluster.restore()  # Trio stands still meanwhile, so the watcher comes back only after the writes
    write(cluster, 150)
    assert cluster.revision() > before
    await until(lambda: watcher.state() == BACKED_UP)


@pytest.mark.parametrize("stream", [2])
async def test_it_is_noticed_though_no_request_failed_and_the_revision_has_overtaken_ours(cluster, watcher):
    before, watcher.link.open = cluster.revision(), False
    await until(lambda: watcher.link.held == 3)
    await trio.to_thread.run_sync(cluster.restore)
    await trio.to_thread.run_sync(write, cluster, 150)
    assert cluster.revision() > before
    watcher.link.open = True
    await until(lambda: watcher.state() == BACKED_UP)
