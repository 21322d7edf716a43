"""The commands that a refusal prints, run by a real kubectl."""

import json
import re
import subprocess

import pytest
import trustme

from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId
from egress_proxy.sources import feeds
from egress_proxy.sources.cluster.api import Api
from tests.support.programs import need
from tests.support.proxy import environment
from tests.support.services import reencrypt, tls_secret
from tests.support.waiting import wait_for

CA = trustme.CA()


class Tenant:
    def __init__(self, cluster):
        self.cluster, folder = cluster, cluster.folder
        rights = (("", resource, "list watch") for resource in ("services", "configmaps"))
        self._api = Api(self.cluster.account("egress-system", "egress-proxy", *rights).kubeconfig)
        certificate = CA.issue_cert("shop.test")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "FILE")
        certificate.cert_chain_pems[0].write_to_path(folder / "crt")
        need("kubectl")

    def problem(self, namespace):
        facts = feeds.snapshot(Facts(["cluster.local"]), None, self._api, None)
        return facts.problem(facts.table.get(AliasId(namespace, "pay"))) or "ready"

    def shell(self, command, stdin=None):
        folder = self.cluster.folder
        env = environment({"KUBECONFIG": str(self.cluster.kubeconfig), "HOME": str(folder)})
        ran = subprocess.run(["sh", "-c", command], cwd=folder, env=env, input=stdin, capture_output=True)
        assert ran.returncode == 0, ran.stderr

    def mend(self, namespace, words):
        wait_for(lambda: words in self.problem(namespace), words)
        command = self.problem(namespace).partition("run: ")[2]
        self.shell(re.sub(r"(?<=--cert=)FILE|(?<=crt=)FILE", "crt", command))

    def is_ready(self, namespace):
        return wait_for(lambda: self.problem(namespace) == "ready", "the alias")


@pytest.fixture(scope="module")
def tenant(api_server):
    return Tenant(api_server)


def test_from_nothing_and_after_the_binding_was_deleted(tenant):
    tenant.cluster.create(reencrypt("shop/pay", client_cert="cert"))
    for words in "is not granted", "does not exist", "does not list":
        tenant.mend("shop", words)
    assert tenant.is_ready("shop")
    tenant.shell("kubectl -n shop delete rolebinding egress-proxy-cert")
    tenant.mend("shop", "is not granted")
    assert tenant.is_ready("shop")


@pytest.mark.parametrize(("namespace", "kind"), [("tls", "kubernetes.io/tls"), ("opaque", "Opaque")])
def test_a_new_key_keeps_the_hosts_of_an_applied_secret(tenant, namespace, kind):
    tenant.cluster.create(reencrypt(f"{namespace}/pay", client_cert="cert"))
    mismatched = tls_secret(f"{namespace}/cert", CA.issue_cert("a.test"), CA.issue_cert("b.test"))
    tenant.shell("kubectl apply -f -", json.dumps(mismatched | {"type": kind}).encode())
    for words in "is not granted", "does not match":
        tenant.mend(namespace, words)
    assert tenant.problem(namespace) == "ready"
