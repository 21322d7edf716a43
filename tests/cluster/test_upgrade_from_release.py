"""`helm upgrade` from the released chart and image to ours, under traffic.

Run this file by itself, with EGRESS_RELEASED_IMAGE set to an image that was built from the released commit.
"""

import os
from pathlib import Path

import pytest

from tests.cluster.support.jobs import admitting_steadily, wait_for_webhook
from tests.cluster.support.kube import apply, get, run, wait_for_reason
from tests.cluster.support.pods import Client, image
from tests.cluster.support.release import (
    CONTROLLER,
    RAMP,
    SYSTEM,
    WEBHOOK,
    Release,
    ca_files,
    from_each_ramp,
    pods,
)

RELEASED = "6aeaf8d"
# Seconds. A client that is short of CPU may pause for a second after its handshake, and a draining 0.2.0
# then closes its connection.
EVERY = 0.1
REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def released_image():
    name = os.environ.get("EGRESS_RELEASED_IMAGE")
    if not name or name == image():
        pytest.fail(f"set EGRESS_RELEASED_IMAGE to an image of {RELEASED}, not named like EGRESS_TEST_IMAGE")
    return name


@pytest.fixture(scope="session")
def released_chart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    run("git", "-C", REPOSITORY, "archive", f"--output={folder}/chart.tar", RELEASED, "manifests/chart")
    run("tar", "-xf", folder / "chart.tar", "-C", folder)
    return folder / "manifests/chart"


@pytest.fixture(scope="session")
def release(released_image, released_chart, remote):
    """Takes the place of the shared release. The released controller makes the CA."""
    assert not get("namespace", SYSTEM), "run this file by itself"
    values = {"policy": {"allowRanges": [f"{remote.address}/32"]}, "upstreamCA": remote.roots}
    values["policy"]["namespaces"] = {"shop": {"maxConnections": 500, "logRequests": True}}
    values["controller"] = {"resources": {"requests": {"cpu": "100m"}}}  # or the traffic starves new pods
    release = Release(Client("shop/early", trust=False).cluster_domain(), remote, values)
    try:
        release.install(values, chart=released_chart, image_name=released_image)
        yield release
    finally:
        release.uninstall()


def images():
    return {pod["spec"]["containers"][0]["image"] for pod in pods(RAMP) + pods(CONTROLLER) + pods(WEBHOOK)}


def failures(replies):
    return [reply for reply in replies if reply["status"] != 200]


def test_no_request_or_pod_fails_and_the_root_stays(release, released_image, remote, client, pay):
    files, roots = ca_files(), client.run("cat", "/trust/ca.crt")
    policy = get("configmap", f"{SYSTEM}/egress-proxy-policy")["data"]
    # Its roots are copies, like those of a program that read them once at its start.
    caller = Client("shop/caller", trust=False, files={"ours.pem": roots, "remote.pem": remote.roots})
    to_reencrypt = {"name": pay, "roots": "/files/ours.pem"}
    to_pass = {"name": remote.host, "address": release.name("shop/passed"), "roots": "/files/remote.pem"}
    claim = str(remote.host == remote.address).lower()  # a client sends no SNI to an address
    apply(release.alias("shop/passed", mode="passthrough", claim_ports=claim))
    caller.reach(**to_reencrypt)
    caller.reach(**to_pass)
    assert images() == {released_image}

    wait_for_webhook()
    with (
        caller.steadily(**to_reencrypt, every=EVERY) as reencrypted,
        caller.steadily(**to_pass, every=EVERY) as passed,
        admitting_steadily(links="pay") as admitted,
    ):
        release.upgrade_reusing_values()
        release.upgrade_reusing_values()  # must keep the paths that the new controller has written

    assert images() == {image()}
    assert (failures(reencrypted), failures(passed)) == ([], [])
    assert set(admitted) == {"injected"}
    assert reencrypted[-1]["leaf"] != reencrypted[0]["leaf"]
    assert (ca_files(), get("configmap", f"{SYSTEM}/egress-proxy-policy")["data"]) == (files, policy)
    assert get("configmap", "shop/egress-proxy-ca")["data"]["ca.crt"] == roots

    # Only the new controller is left to report on this alias, and to sign for it.
    apply(release.alias("shop/later"))
    wait_for_reason("shop/later", "Ready")
    caller.reach(release.name("shop/later"), roots="/files/ours.pem")
    assert from_each_ramp(client, pay) == {200}
