import pytest

from tests.support.authorities import trust_map
from tests.support.control_plane import ControlPlane
from tests.support.csrs import ASKING
from tests.support.lab import Lab
from tests.support.remotes import HttpRemote
from tests.support.services import RAMP, core, reencrypt


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("cluster")) as lab:
        cluster = lab.add(ControlPlane(lab.folder)).start()
        for name in "egress-control", "shop":
            cluster.namespace(name)
        ports = [{"name": f"port-{port}", "port": port} for port in (80, 443)]
        cluster.create(core("Service", "egress-system/egress-proxy", spec={"ports": ports}))
        yield cluster


@pytest.fixture(scope="package")
def ramp_account(cluster):
    """It has no more rights than the ramp is documented to need."""
    config_maps = ("", "configmaps", "list watch", "egress-proxy-ca", "egress-proxy-remote-ca")
    watched = ("", "services", "list watch"), ("", "pods", "get list watch")
    reviews = (
        ("authorization.k8s.io", "subjectaccessreviews", "create"),
        ("authentication.k8s.io", "tokenreviews", "create"),
    )
    return cluster.account("egress-system", "egress-proxy", *watched, config_maps, ASKING, *reviews)


@pytest.fixture(scope="module", autouse=True)
def afresh(cluster):
    """No controller makes a CA while an earlier file's is still published."""
    if cluster.get(trust_map("egress-system")):
        cluster.delete(trust_map("egress-system"))


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote())


@pytest.fixture(scope="module")
def alias(cluster, remote):
    """Creates a working `reencrypt` alias in shop."""

    def create(name, **annotations):
        ports = {443: remote.port}
        return cluster.create(reencrypt(f"shop/{name}", ports, RAMP, target="remote.test", **annotations))

    return create


@pytest.fixture(scope="module")
def start_ramp(lab, ramp_account):
    """Starts a ramp that gets its leaves from the controller."""
    return lambda **options: lab.serve_cluster(ramp_account.kubeconfig, own_ca=False, **options)
