"""`--aliases` takes files as people have them, and follows their edits."""

import json
import random

import pytest
import yaml

from tests.support.clients import connect, connect_tls
from tests.support.messages import get, head, request
from tests.support.proxy import write_manifests
from tests.support.remotes import HttpRemote, Remote
from tests.support.services import reencrypt, secret, service
from tests.support.waiting import wait_for

BY_HAND = """\
apiVersion: v1
kind: Service
metadata:
  name: {name}  # and no namespace
  annotations:
    egress-proxy/claim-ports: true
    example.com/owner: payments
spec:
  type: ExternalName
  externalName: remote.test.
  ports:
    - port: {port}
      targetPort: {target}
"""
FROM_HELM = """\
---
# Source: chart/templates/disabled.yaml
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
---
apiVersion: serving.knative.dev/v1
kind: Service
metadata: {name: other-group}
---
apiVersion: v1
kind: Service
metadata: {name: web, annotations: null}
spec: {ports: [{port: 80, targetPort: http}]}
---
"""


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote(names=None))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, remote):
    def alias(name):
        return service(f"shop/{name}", {80: remote.port})

    def by_hand(name):
        return BY_HAND.format(name=name, port=80, target=remote.port)

    exported = alias("listed") | {"status": {"loadBalancer": {}}}
    exported["metadata"] |= {"resourceVersion": "7", "creationTimestamp": "2024-01-01T00:00:00Z"}
    files = {
        "several.yaml": yaml.safe_dump_all([alias("first"), alias("second")]),
        "kubectl.yaml": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [exported]}),
        "tabs.json": json.dumps(alias("json"), indent="\t"),
        "helm.yaml": FROM_HELM + yaml.safe_dump(alias("helm")) + "---\n",
        "by-hand.yml": by_hand("by-hand"),
        "windows.yaml": "\ufeff" + by_hand("windows").replace("\n", "\r\n"),
        "empty.yaml": "",
        "README.md": "Not: [a manifest",
    }
    folder = tmp_path_factory.mktemp("aliases")
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return folder


@pytest.fixture(scope="module")
def proxy(lab, folder):
    return lab.serve(source=["--aliases", folder])


def status(proxy, host):
    with connect(proxy) as client:
        return get(client, host).status


@pytest.mark.parametrize(
    "host",
    [
        "first.shop",
        "second.shop",
        "listed.shop",
        "json.shop",
        "helm.shop",
        "by-hand.default",
        "windows.default",
    ],
)
def test_an_alias_is_found_in_each_kind_of_file(proxy, host):
    assert status(proxy, host) == 200


def test_files_that_come_and_go_are_followed(proxy, folder, remote):
    path = write_manifests(folder / "new.yaml", service("shop/new", {80: remote.port}))
    wait_for(lambda: status(proxy, "new.shop") == 200, "the alias to come")
    path.unlink()
    wait_for(lambda: status(proxy, "new.shop") == 404, "the alias to go")


def test_a_broken_edit_keeps_the_last_good_table_and_says_why(proxy, folder, remote):
    path = write_manifests(folder / "edited.yaml", service("shop/before", {80: remote.port}))
    wait_for(lambda: status(proxy, "before.shop") == 200)

    path.with_suffix(".tmp").write_text("kind: Service\nmetadata: [unclosed\n")
    path.with_suffix(".tmp").replace(path)
    assert "edited.yaml" in proxy.wait_for_event("aliases not reloaded")["cause"]
    assert status(proxy, "before.shop") == 200
    assert proxy.ready()

    write_manifests(path, service("shop/after", {80: remote.port}), service("shop/typo", mode="reencrpyt"))
    wait_for(lambda: status(proxy, "after.shop") == 200, "the mended file")
    assert status(proxy, "before.shop") == 404
    assert "reencrypt" in proxy.wait_for_event("bad alias", alias="shop/typo")["cause"]


def test_a_mounted_config_map_is_followed_through_its_symlink_swap(lab, tmp_path, remote):
    def publish(version):  # as the kubelet does
        (tmp_path / f"..{version}").mkdir()
        write_manifests(tmp_path / f"..{version}/aliases.yaml", service(f"shop/{version}", {80: remote.port}))
        (tmp_path / "..data_tmp").symlink_to(f"..{version}")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("one")
    (tmp_path / "aliases.yaml").symlink_to("..data/aliases.yaml")
    with lab.serve(source=["--aliases", tmp_path]) as proxy:
        assert status(proxy, "one.shop") == 200
        publish("two")
        wait_for(lambda: status(proxy, "two.shop") == 200, "the new version")
        assert status(proxy, "one.shop") == 404


def test_a_download_is_untouched_while_another_alias_is_edited_and_gets_a_leaf(lab, proxy, folder):
    body = random.Random(0).randbytes(60_000)
    source, site = lab.add(Remote()), lab.add(HttpRemote())
    download = reencrypt("shop/download", {443: source.port})
    path = write_manifests(folder / "busy.yaml", download, service("shop/other", {443: site.port}))
    wait_for(lambda: status(proxy, "download.shop") == 403, "the alias, which has no port 80")

    with connect_tls(proxy, "download.shop.svc") as client:
        client.send(request("download.shop.svc"))
        (server := source.accept()).read_head()
        server.send(head("HTTP/1.1 200 OK", f"Content-Length: {len(body)}") + body[:30_000])
        client.read_head()

        write_manifests(path, download, reencrypt("shop/other", {443: site.port, 80: site.port}))
        wait_for(lambda: status(proxy, "other.shop") == 200, "the edit")
        with connect_tls(proxy, "other.shop.svc") as other:
            assert get(other, "other.shop.svc").body == b"hello"

        server.send(body[30_000:])
        assert client.read(len(body)) == body


def test_an_emptied_file_keeps_the_table_and_a_comment_clears_it(lab, remote):
    with lab.serve(service("shop/kept", {80: remote.port})) as proxy:
        (proxy.folder / "aliases.yaml").write_text("")
        assert "is empty" in proxy.wait_for_event("aliases not reloaded")["cause"]
        assert status(proxy, "kept.shop") == 200
        (proxy.folder / "aliases.yaml").write_text("# none\n")
        wait_for(lambda: status(proxy, "kept.shop") == 404, "the alias to go")


def test_a_broken_file_holds_up_no_edit_to_another(proxy, folder, remote):
    ports = {80: remote.port}
    keyed = reencrypt("shop/keyed", {80: 1}, credentials="key")
    other = write_manifests(
        folder / "other.yaml", keyed, service("shop/deleted", ports), secret("shop/key", X_Key="k")
    )
    broken = write_manifests(folder / "broken.yaml", service("shop/kept", ports))
    wait_for(lambda: status(proxy, "deleted.shop") == status(proxy, "kept.shop") == 200)
    broken.write_text("metadata: [unclosed\n")
    wait_for(lambda: not proxy.metric("source_up", source="aliases"), "the broken file")

    write_manifests(other, keyed)
    wait_for(lambda: status(proxy, "deleted.shop") == 404, "the alias to go")
    assert "shop/key" in proxy.wait_for_event("bad alias", alias="shop/keyed")["cause"]
    assert (status(proxy, "kept.shop"), proxy.metric("source_up", source="aliases")) == (200, 0)
    broken.unlink()
    wait_for(lambda: proxy.metric("source_up", source="aliases"), "the broken file to go")


def test_an_import_is_reported_when_its_origin_goes(lab, remote):
    importer = service("team/pay", None, "pay.shop.svc.cluster.local")
    with lab.serve(service("shop/pay", {80: remote.port}), importer, service("shop/typo", mode="x")) as proxy:
        proxy.wait_for_event("bad alias", alias="shop/typo")  # so the first table has been checked
        assert not proxy.events("bad alias", alias="team/pay")
        write_manifests(proxy.folder / "aliases.yaml", importer)
        assert "shop/pay" in proxy.wait_for_event("bad alias", alias="team/pay")["cause"]


def test_a_misplaced_key_is_a_warning_and_its_alias_is_served_as_written(proxy, folder, remote):
    alias = service("shop/labelled", {80: remote.port})
    alias["metadata"]["labels"] = {"egress-proxy/fallbacks": "other.test"}
    write_manifests(folder / "labelled.yaml", alias)
    event = proxy.wait_for_event("a setting has no effect", alias="shop/labelled")
    assert (event["level"], "labelled.yaml: shop/labelled: metadata.labels" in event["cause"]) == (
        "warning",
        True,
    )
    wait_for(lambda: status(proxy, "labelled.shop") == 200, "the alias")

    write_manifests(folder / "later.yaml", service("shop/later", {80: remote.port}))
    wait_for(lambda: status(proxy, "later.shop") == 200, "another edit")
    assert len(proxy.events("a setting has no effect")) == 1
