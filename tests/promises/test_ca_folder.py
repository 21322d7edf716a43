"""CA folders that each release made: as `ca init` left one, and after two steps of a rotation."""

import pytest

from tests.promises.released import RELEASES, copy_of_ca, files_in
from tests.support.authorities import ca, certificates, served_leaf, trusting
from tests.support.clients import connect_tls
from tests.support.messages import get
from tests.support.services import reencrypt

pytestmark = pytest.mark.parametrize("release", RELEASES)


def serve(lab, remote, folder):
    flags = [f"--ca-dir={folder}", "--cluster-domain=corp.test"]
    return lab.serve(reencrypt("shop/pay", {443: remote.port}), own_ca=False, flags=flags)


@pytest.mark.parametrize("stage", ["initialised", "added", "switched"])
def test_it_signs_for_both_its_domains_and_is_left_as_it_was(lab, remote, tmp_path, release, stage):
    folder = copy_of_ca(release, stage, tmp_path / "ca")
    before = files_in(folder)
    with serve(lab, remote, folder) as proxy:
        leaf = served_leaf(proxy, "pay", before["ca.crt"])
        with connect_tls(proxy, "pay.shop.svc.corp.test", context=trusting(before["ca.crt"])) as client:
            assert get(client, "pay.shop.svc.corp.test").status == 200
    leaf.verify_directly_issued_by(certificates(before["tls.crt"])[0])
    assert before.items() <= files_in(folder).items()


def test_its_offline_key_renews_it(tmp_path, release):
    folder = copy_of_ca(release, "initialised", tmp_path / "ca")
    before = files_in(folder)
    ca("renew", folder, "--root-key", folder / "offline/root.key")
    after = files_in(folder)
    assert after["ca.crt"] == before["ca.crt"]
    assert after["tls.crt"] != before["tls.crt"]
    certificates(after["tls.crt"])[0].verify_directly_issued_by(certificates(before["ca.crt"])[0])


def test_a_rotation_that_the_release_began_can_be_finished(tmp_path, release):
    folder = copy_of_ca(release, "added", tmp_path / "ca")
    before = files_in(folder)
    ca("rotate", "switch", folder)
    ca("rotate", "drop", folder)
    after = files_in(folder)
    assert (after["tls.crt"], after["tls.key"]) == (before["next.crt"], before["next.key"])
    assert certificates(after["ca.crt"]) == certificates(before["ca.crt"])[1:]
