"""The webhook in a process of its own, under the certificate that the controller keeps for it."""

import http.client
import json
import re
import socket
import ssl
import time
from base64 import b64decode, b64encode
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest
import trio
import trustme

from egress_proxy.controller import webhook_certificate
from egress_proxy.sources.cluster.api import Api
from tests.support.helm import render
from tests.support.services import RAMP, core, reencrypt, service, tls_secret
from tests.support.tenants import pod
from tests.support.waiting import PATIENCE, wait_for

HOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
HOST = "egress-proxy-webhook.egress-control.svc"
SECRET = core("Secret", "egress-control/own-tls")
EARLIER = trustme.CA()


@pytest.fixture
def configuration(cluster):
    """As an upgrade leaves it: with an earlier root. No rule sends it anything."""
    client = {"url": "https://127.0.0.1/", "caBundle": b64encode(EARLIER.cert_pem.bytes()).decode()}
    hook = {"clientConfig": client, "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    hooks = [{"name": f"{name}.egress-proxy.internal", **hook} for name in "ab"]
    cluster.expect("POST", HOOKS, {"metadata": {"name": "egress-proxy"}, "webhooks": hooks})
    yield
    cluster.expect("DELETE", f"{HOOKS}/egress-proxy")
    cluster.delete(SECRET)


def bundles(cluster):
    hooks = cluster.expect("GET", f"{HOOKS}/egress-proxy")["webhooks"]
    return [b64decode(hook["clientConfig"].get("caBundle", "")) for hook in hooks]


def root(cluster):
    return (secret := cluster.get(SECRET)) and b64decode(secret["data"].get("ca.crt", ""))


def dial(webhook, roots):
    """As the API server would, by the Service's name."""
    host, _, port = webhook.wait_for_event("webhook listening")["address"].rpartition(":")
    connection = http.client.HTTPConnection(HOST)
    context = ssl.create_default_context(cadata=roots.decode())
    connection.sock = context.wrap_socket(
        socket.create_connection((host, port), PATIENCE), server_hostname=HOST
    )
    return closing(connection)


def post(connection, path, namespace, annotations, **spec):
    request = {"uid": "1", "namespace": namespace, "object": pod(f"{namespace}/web", annotations, **spec)}
    connection.request("POST", path, json.dumps({"request": request}))
    return connection.getresponse().read()


def offer(connection, links):
    return json.loads(post(connection, "/inject", "shop", {"links": links}))["response"]


def test_only_the_path_that_the_api_server_has_tells_of_other_objects(lab, cluster):
    def private_path():
        return cluster.expect("GET", f"{HOOKS}/egress-proxy")["webhooks"][0]["clientConfig"]["service"][
            "path"
        ]

    def patch_at(path):
        answer = json.loads(post(connection, path, "told", {"links": "there"}))
        return b64decode(answer["response"]["patch"])

    cluster.namespace("told", {"trust": "yes"})
    alias = cluster.create(service("told/there", {443: 443}, RAMP, target="hidden.remote.test"))
    cluster.expect("POST", HOOKS, render()["MutatingWebhookConfiguration", "egress-proxy"])
    flags = "--cert-secret=own-tls", "--private-paths", "--trust-selector=trust=yes"
    with (
        lab.control(cluster, "--webhook-secret=own-tls", "--private-paths"),
        lab.admit(cluster, None, *flags) as webhook,
        dial(webhook, root(cluster)) as connection,
    ):
        path, ours = private_path(), {"volumes": [{"name": "egress-proxy-trust"}]}
        assert b"hidden.remote.test" in patch_at(path)
        asked = {}, {"links": "there"}, {"links": "told/there"}, {"links": "*"}, {"proxy-env": "true"}
        for route, annotations, spec in product(["/inject", "/validate", "/private/a"], asked, [{}, ours]):
            answer = post(connection, route, "told", annotations, **spec)
            assert answer == post(connection, route, "absent", annotations, **spec)
            assert not re.search(f"hidden|{path}", answer.decode())
        assert not offer(connection, "told/there")["allowed"]
        connection.request("GET", "/")
        assert connection.getresponse().read() == b"try /inject, /validate\n"

        cluster.delete(SECRET)
        wait_for(lambda: root(cluster) and private_path() != path, "a new certificate and path")
        assert b"hidden.remote.test" in patch_at(private_path())
    cluster.expect("DELETE", f"{HOOKS}/egress-proxy")
    for each in SECRET, alias:
        cluster.delete(each)


@pytest.mark.usefixtures("configuration")
def test_it_serves_with_no_right_but_to_read_and_follows_a_new_certificate(lab, cluster):
    watched = [("", name, "list watch") for name in ("services", "namespaces")]
    named = (
        ("", "configmaps", "list watch", "egress-proxy-remote-ca"),
        ("", "secrets", "list watch", "own-tls"),
    )
    account = cluster.account("egress-control", "webhook", *watched, *named)
    cluster.create(reencrypt("shop/offered", None, RAMP, target="remote.test"))
    cluster.create(reencrypt("shop/ungranted", None, RAMP, target="remote.test", credentials="token"))
    flags = "--webhook-secret=own-tls", "--external-webhook"
    with (
        lab.control(cluster, *flags),
        lab.control(cluster, *flags),
        lab.admit(cluster, None, "--cert-secret=own-tls", kubeconfig=account.kubeconfig) as webhook,
    ):
        assert all(EARLIER.cert_pem.bytes() in each and root(cluster) in each for each in bundles(cluster))
        with dial(webhook, first := root(cluster)) as connection:
            opened = time.monotonic()
            assert b"OFFERED_SERVICE_HOST" in b64decode(offer(connection, "offered")["patch"])
            with dial(webhook, first) as other:
                wait_for(lambda: "not granted" in str(offer(other, "ungranted")["warnings"]), timeout=30)

            cluster.delete(SECRET)
            webhook.wait_for_event("webhook certificate loaded", 2)
            assert root(cluster) != first
            with dial(webhook, bundles(cluster)[0]) as other:
                assert offer(other, "offered")["allowed"]

            time.sleep(max(opened + 7 - time.monotonic(), 0))  # hypercorn's own limit is 5 s
            assert offer(connection, "offered")["allowed"]
    for name in "offered", "ungranted":
        cluster.delete(reencrypt(f"shop/{name}"))


@pytest.mark.usefixtures("configuration")
async def test_it_is_renewed_before_it_expires_and_earlier_roots_then_go(cluster, nursery, monkeypatch):
    async def until(condition):
        with trio.fail_after(20):
            while not condition():
                await trio.sleep(0.1)

    expiring = EARLIER.issue_cert(HOST, not_after=datetime.now(UTC) + timedelta(days=30))
    secret = tls_secret("egress-control/own-tls", expiring)
    secret["stringData"]["ca.crt"] = EARLIER.cert_pem.bytes().decode()
    cluster.create(secret)
    monkeypatch.setattr(webhook_certificate, "OVERLAP", timedelta())
    keeper = webhook_certificate.WebhookCertificate(Api(cluster.kubeconfig), "egress-control", "own-tls")
    for each in [*keeper.sources, keeper]:
        nursery.start_soon(each.run)
    await until(lambda: root(cluster) != EARLIER.cert_pem.bytes() and bundles(cluster) == [root(cluster)] * 2)

    stripped = cluster.expect("GET", f"{HOOKS}/egress-proxy")  # as a GitOps sync that replaces it does
    del stripped["webhooks"][1]["clientConfig"]["caBundle"]
    cluster.expect("PUT", f"{HOOKS}/egress-proxy", stripped)
    await until(lambda: bundles(cluster) == [root(cluster)] * 2)


@pytest.mark.usefixtures("configuration")
async def test_a_replica_that_is_behind_on_the_secret_does_not_withdraw_the_new_root(cluster, monkeypatch):
    async def look(watches):
        for each in watches:
            await each.relist()

    monkeypatch.setattr(webhook_certificate, "OVERLAP", timedelta())
    monkeypatch.setattr(webhook_certificate, "SPREAD", 0)
    ahead, behind = (
        webhook_certificate.WebhookCertificate(Api(cluster.kubeconfig), "egress-control", "own-tls")
        for _ in range(2)
    )
    await look(ahead.sources)
    await ahead._reconcile("")
    await look(behind.sources)
    cluster.delete(SECRET)
    await look(ahead.sources)
    await ahead._reconcile("")
    await look(behind.sources[:-1])  # its watch of the Secret is throttled or dead
    await behind._reconcile("")
    assert all(root(cluster) in each for each in bundles(cluster))
