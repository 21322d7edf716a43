"""A CA that the operator supplies, and its life in the Secret: damage, expiry, renewal, rotation."""

import pytest
import trustme
from cryptography import x509

from tests.support.authorities import (
    altered_ca,
    ca,
    ca_files,
    certificates,
    published,
    secret,
    served_leaf,
    stored,
)
from tests.support.services import RAMP, service
from tests.support.waiting import wait_for

NAME = "supplied"
FILES, ROOT_KEY = ca_files(root_days=3000, intermediate_days=30)


@pytest.fixture(scope="module")
def waiting(lab, cluster):
    """A controller that has been given no good CA yet."""
    return lab.control(cluster, "--supplied-ca", f"--ca-secret={NAME}", wait=False)


@pytest.fixture(scope="module")
def controller(cluster, waiting):
    supply(cluster, FILES)
    waiting.wait_for_event("ready")
    return waiting


@pytest.fixture(scope="module")
def ramp(controller, alias, start_ramp):
    for name in "rotated", "undamaged":
        alias(name)
    return start_ramp()


@pytest.fixture
def in_secret(cluster):
    return "--kubeconfig", cluster.kubeconfig, "--ca-secret", NAME


def supply(cluster, files):
    manifest = secret(NAME, files)
    return cluster.patch(manifest, manifest) if cluster.get(manifest) else cluster.create(manifest)


def complaint_about(cluster, controller, files):
    count = len(controller.events("CA not loaded"))
    supply(cluster, files)
    return controller.wait_for_event("CA not loaded", count + 1)["cause"]


def wait_for_reason(cluster, name, reason):
    def reasons():
        status = cluster.get(service(f"shop/{name}"))["status"]
        return [each["reason"] for each in status.get("conditions", ())]

    wait_for(lambda: reasons() == [reason], f"{reason} on {name}")


def pair(authority):
    return {"tls.crt": authority.cert_pem.bytes(), "tls.key": authority.private_key_pem.bytes()}


def test_it_waits_for_a_supplied_ca_and_makes_none(cluster, waiting):
    waiting.wait_for_event("waiting for the CA")
    assert (waiting.admin("/livez")[0], waiting.admin("/readyz")[0]) == (200, 503)
    assert cluster.get(secret(NAME)) is None


def test_a_bad_ca_is_refused_with_its_cause_and_not_replaced(cluster, waiting):
    plain, (other, _) = trustme.CA(), ca_files()
    for files, cause in [
        ({"ca.crt": plain.cert_pem.bytes(), **pair(plain)}, "is a root"),
        ({"ca.crt": plain.cert_pem.bytes(), **pair(plain.create_child_ca())}, "name constraints"),
        (FILES | {"tls.key": other["tls.key"]}, "not the key"),
        (FILES | {"ca.crt": other["ca.crt"]}, "not issued by a root"),
        (FILES | {"tls.crt": b"words"}, "not a PEM certificate"),
        (ca_files(intermediate_days=-0.001)[0], "expired"),
        (altered_ca("ca.crt", x509.BasicConstraints, x509.BasicConstraints(True, 0), True), "path length"),
    ]:
        assert cause in complaint_about(cluster, waiting, files)
        assert not waiting.ready()
        assert stored(cluster, NAME) == files


def test_the_supplied_ca_signs_and_is_published(cluster, ramp):
    served_leaf(ramp, "rotated", FILES["ca.crt"])
    wait_for(lambda: published(cluster, "shop") == FILES["ca.crt"], "the root")


def test_expiry_is_a_metric_and_a_warning_for_the_tier_that_is_near(controller):
    for tier, name in ("root", "ca.crt"), ("intermediate", "tls.crt"):
        end = certificates(FILES[name])[0].not_valid_after_utc
        assert controller.metric("ca_expiry_timestamp_seconds", tier=tier) == end.timestamp()
    assert {event["tier"] for event in controller.events("the CA expires soon")} == {"intermediate"}


def test_a_damaged_or_deleted_secret_leaves_the_last_ca_in_use(cluster, controller, ramp):
    wait_for_reason(cluster, "undamaged", "Ready")
    assert "tls.key" in complaint_about(cluster, controller, {"tls.key": b"words"})
    count = len(controller.events("CA not loaded"))
    cluster.delete(secret(NAME))
    assert "deleted" in controller.wait_for_event("CA not loaded", count + 1)["cause"]
    served_leaf(ramp, "undamaged", FILES["ca.crt"])
    wait_for_reason(cluster, "undamaged", "NoCA")
    supply(cluster, FILES)
    wait_for_reason(cluster, "undamaged", "Ready")


def test_renewal_replaces_only_the_intermediate(cluster, controller, in_secret, tmp_path):
    (tmp_path / "root.key").write_bytes(ROOT_KEY)
    ca("renew", *in_secret, "--root-key", tmp_path / "root.key")
    assert stored(cluster, NAME)["ca.crt"] == FILES["ca.crt"]
    end = certificates(FILES["ca.crt"])[0].not_valid_after_utc.timestamp()
    wait_for(
        lambda: controller.metric("ca_expiry_timestamp_seconds", tier="intermediate") == end, "the metric"
    )


def test_a_rotation_fails_no_client_that_restarted_after_add(cluster, ramp, in_secret):
    def roots(count):
        wait_for(lambda: published(cluster, "shop").count(b"BEGIN") == count, f"{count} roots")
        return published(cluster, "shop")

    old = FILES["ca.crt"]
    ca("rotate", "add", *in_secret)
    both = roots(2)
    first = served_leaf(ramp, "rotated", old)
    before = stored(cluster, NAME)
    assert "ca rotate switch" in ca("rotate", "drop", *in_secret, fails=True)
    assert stored(cluster, NAME) == before

    ca("rotate", "switch", *in_secret)
    wait_for(lambda: served_leaf(ramp, "rotated", both).issuer != first.issuer, "a leaf under the new root")
    wait_for(lambda: ramp.metric("stale_leaves") == 0, "every leaf to be replaced")

    ca("rotate", "drop", *in_secret)
    new = roots(1)
    assert new == both.replace(old, b"")
    served_leaf(ramp, "rotated", new)
    served_leaf(ramp, "undamaged", new)
    assert set(stored(cluster, NAME)) == {"ca.crt", "tls.crt", "tls.key"}


def test_no_new_ca_is_made_while_pods_trust_one_whose_secret_is_missing(lab, cluster, controller):
    roots = wait_for(lambda: published(cluster, "egress-system"), "the root")
    wait_for_reason(cluster, "undamaged", "Ready")
    controller.terminate()
    controller.exit_code()
    cluster.create(service("shop/needs-no-ca", None, RAMP, target="remote.test"))
    hurried = {"controller.main.CA_PATIENCE": 0.2}
    with lab.control(cluster, "--ca-secret=mislaid", wait=False, constants=hurried) as forgetful:
        assert "restore" in forgetful.wait_for_event("Pods trust a CA whose Secret is missing")["cure"]
        wait_for_reason(cluster, "undamaged", "NoCA")
        wait_for_reason(cluster, "needs-no-ca", "Ready")
        assert not forgetful.ready()
    assert (cluster.get(secret("mislaid")), published(cluster, "egress-system")) == (None, roots)
