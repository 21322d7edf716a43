"""A CA folder that is renewed and rotated under a running proxy."""

import ssl
import subprocess

import pytest

from tests.support.authorities import ca, ca_files, certificates, served_leaf
from tests.support.clients import curl
from tests.support.programs import need
from tests.support.remotes import HttpRemote
from tests.support.services import reencrypt
from tests.support.waiting import wait_for

FILES, ROOT_KEY = ca_files(root_days=100, intermediate_days=50)


@pytest.fixture(scope="module")
def folder(lab):
    (folder := lab.folder / "ca").mkdir()
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def proxy(lab, folder):
    flags = ["--ca-dir", folder, "--cluster-domain=added.test"]
    return lab.serve(reencrypt("shop/pay", {443: lab.add(HttpRemote()).port}), flags=flags)


def end_of(pem):
    return certificates(pem)[0].not_valid_after_utc.timestamp()


def expiry(proxy, tier):
    return proxy.metric("ca_expiry_timestamp_seconds", tier=tier)


def test_expiry_of_either_tier_is_a_metric_and_a_warning(proxy):
    for tier, name in ("root", "ca.crt"), ("intermediate", "tls.crt"):
        assert "ca rotate" in proxy.wait_for_event("the CA expires soon", tier=tier)["cure"]
        assert expiry(proxy, tier) == end_of(FILES[name])


def test_a_cluster_domain_that_the_ca_does_not_permit_is_named(proxy):
    assert proxy.wait_for_event("the CA cannot sign for this cluster domain")["domain"] == "added.test"


def test_a_rotation_and_then_a_renewal_with_the_saved_key(proxy, folder, tmp_path):
    old, key = FILES["ca.crt"], tmp_path / "new-root.key"
    first = served_leaf(proxy, "pay", old)
    ca("rotate", "add", folder, "--root-key", key)
    assert key.stat().st_mode & 0o777 == (folder / "next.key").stat().st_mode & 0o777 == 0o600
    both = (folder / "ca.crt").read_bytes()
    served_leaf(proxy, "pay", old)

    warnings = len(proxy.events("the CA expires soon"))
    ca("rotate", "switch", folder)
    wait_for(lambda: served_leaf(proxy, "pay", both).issuer != first.issuer, "a leaf under the new root")
    assert proxy.metric("stale_leaves") == 0

    ca("rotate", "drop", folder)
    new = (folder / "ca.crt").read_bytes()
    assert new == both.replace(old, b"")
    assert expiry(proxy, "root") == end_of(new)
    assert len(proxy.events("the CA expires soon")) == warnings

    intermediate = (folder / "tls.crt").read_bytes()
    ca("renew", folder, "--root-key", key)
    assert (folder / "tls.crt").read_bytes() != intermediate
    assert (folder / "ca.crt").read_bytes() == new
    assert {path.name for path in folder.iterdir()} == set(FILES)
    served_leaf(proxy, "pay", new)


def test_add_does_not_overwrite_a_key_or_go_on_without_saving_it(folder, tmp_path):
    (key := tmp_path / "root.key").write_bytes(ROOT_KEY)
    before = {path: path.read_bytes() for path in (key, *folder.iterdir())}
    assert str(key) in ca("rotate", "add", folder, "--root-key", key, fails=True)
    assert {path: path.read_bytes() for path in (key, *folder.iterdir())} == before


def test_a_root_from_stock_openssl_serves_with_a_warning_until_it_is_rotated(lab, tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -days 2000 -keyout"
    for arguments in (
        f"{request} root.key -out ca.crt -subj /CN=root",
        f"{request} tls.key -out tls.crt -subj /CN=intermediate -CA ca.crt -CAkey root.key "
        "-addext keyUsage=critical,keyCertSign "
        "-addext nameConstraints=critical,permitted;DNS:svc.cluster.local",
    ):
        subprocess.run([need("openssl"), *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    alias, roots = reencrypt("shop/pay", {443: lab.add(HttpRemote()).port}), tmp_path / "ca.crt"
    with lab.serve(alias, flags=["--ca-dir", tmp_path]) as proxy:
        assert curl(proxy, "https://pay.shop.svc.cluster.local", "--fail", cafile=roots).returncode == 0
        with pytest.raises(ssl.SSLCertVerificationError):
            served_leaf(proxy, "pay", roots.read_bytes())
        warning = proxy.wait_for_event("strict clients will reject this CA")
        assert warning["cause"] == "ca.crt (CN=root) has no key usage with keyCertSign"
        assert "Python 3.13" in warning["clients"] and "ca rotate" in warning["cure"]

        for step in "add", "switch":
            ca("rotate", step, tmp_path)
        wait_for(lambda: expiry(proxy, "root") != end_of(roots.read_bytes()), "the new root to sign")
        wait_for(lambda: proxy.metric("stale_leaves") == 0)
        served_leaf(proxy, "pay", roots.read_bytes())
        assert len(proxy.events("strict clients will reject this CA")) == 1
