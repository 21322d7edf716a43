"""A pod that holds no secret calls nginx, which demands a token and a client certificate."""

import base64
import json
import os
import re
import time

import pytest
import trustme
import yaml

from tests.cluster.support.kube import Failed, apply, get, kubectl, manifest, named, run, wait_for
from tests.cluster.support.pods import metrics
from tests.cluster.support.release import CONTROLLER, RAMP, SYSTEM, from_each_ramp, pods, tls_port
from tests.support.proxy import run as egress_proxy
from tests.support.servers import free_port, start_nginx

pytestmark = pytest.mark.skipif("RIG_REMOTE_IP" not in os.environ, reason="pods must reach nginx here")

MARKER = "marker-5f0c1e7a"  # in every token
CUSTOMERS = trustme.CA()
AS_RAMP = f"--as=system:serviceaccount:{SYSTEM}:egress-proxy"
VENDOR = """
map $http_authorization $token { "Bearer %(marker)s-old" old; "Bearer %(marker)s-new" new; }
map $ssl_client_s_dn $customer { ~CN=(\\w+) $1; }
server {
  listen 127.0.0.1:%(port)d ssl; listen %(address)s:%(port)d ssl;
  ssl_client_certificate customers.pem; ssl_verify_client on;
  access_log vendor.log;
  if ($token = "") { return 401; }
  return 200 "$token $customer";
}
"""


@pytest.fixture(scope="module")
def vendor(lab, remote):
    """nginx's port. It answers with which token and which certificate it saw."""
    remote.ca.issue_cert(remote.host).private_key_and_cert_chain_pem.write_to_path(lab.folder / "remote.pem")
    CUSTOMERS.cert_pem.write_to_path(lab.folder / "customers.pem")
    port = free_port()
    return start_nginx(lab, port, VENDOR % {"marker": MARKER, "port": port, "address": remote.address})


@pytest.fixture
def name(release, client, remote, vendor):
    """An alias whose Secrets exist, and are not yet granted."""
    write_secrets(remote.host, "old")
    apply(release.alias("shop/vendor", {443: vendor}, credentials="vendor-token", client_cert="vendor-cert"))
    yield release.name("shop/vendor")
    kubectl("delete", "-n", "shop", "service/vendor", "secret/vendor-token", "secret/vendor-cert")
    kubectl("delete", "-n", "shop", "roles,rolebindings", "--all")


def write_secrets(host, version):
    leaf = CUSTOMERS.issue_cert("shop.test", common_name=version)
    pair = {"tls.crt": leaf.cert_chain_pems[0].bytes(), "tls.key": leaf.private_key_pem.bytes()}
    secrets = [
        manifest("Secret", "shop/vendor-token", stringData={"Authorization": f"Bearer {MARKER}-{version}"}),
        manifest("Secret", "shop/vendor-cert", stringData={key: pem.decode() for key, pem in pair.items()}),
    ]
    for secret in secrets:
        secret["metadata"]["annotations"] = {"egress-proxy/hosts": host}
    apply(*secrets)


def explain():
    command = ["egress-proxy", "explain", "vendor.shop.svc", "--from=shop/client"]
    try:
        return kubectl("exec", *named("deployment", RAMP), "--", *command)
    except Failed as failure:
        return str(failure).partition("\n")[2]


def grant_as_explain_says():
    """Runs the commands that it prints until it is content, and returns all that it printed."""
    said = [explain()]
    while "result: ok" not in said[-1]:
        assert "result: bad_alias" in said[-1]
        assert said[-1] not in said[:-1], "its commands mended nothing"
        run("sh", "-c", re.search(r"^To mend: run: (kubectl .*)", said[-1], re.MULTILINE)[1])
        said.append(explain())
    assert len(said) > 1
    return said


def seconds_until(condition, what):
    start = time.monotonic()
    wait_for(condition, what)
    print(f"{(seconds := time.monotonic() - start):.1f} s until {what}")
    return seconds


def all_that_is_reported():
    for pod in pods(RAMP) + pods(CONTROLLER):
        yield kubectl("logs", pod["metadata"]["name"], "-n", pod["metadata"]["namespace"])
        yield metrics(pod)
    yield kubectl("get", "events", "--all-namespaces", "-ojson")
    yield json.dumps(get("service", "shop/vendor"))


def test_a_secret_is_granted_changed_under_traffic_and_taken_back(lab, client, remote, name):
    ramps = [{"name": name, "address": it["status"]["podIP"], "port": tls_port(it)} for it in pods(RAMP)]

    def bodies():
        """None stands for a refusal."""
        return {reply.get("body") for reply in client.each(ramps)}

    def reached_nginx():
        return (lab.folder / "vendor.log").read_text().count('"GET ')

    assert 200 not in from_each_ramp(client, name)
    assert reached_nginx() == 0
    said = grant_as_explain_says()
    seconds_until(lambda: bodies() == {"old old"}, "the grant applied")

    for forbidden in ["secret/client", "-n", "shop"], ["secrets", "-n", "shop"], ["secrets", "-A"]:
        with pytest.raises(Failed, match=r"is forbidden: User .* cannot"):
            kubectl(AS_RAMP, "get", *forbidden)

    with client.steadily(name) as replies:
        write_secrets(remote.host, "new")
        assert seconds_until(lambda: bodies() == {"new new"}, "the change applied") < 60
    assert [reply for reply in replies if reply["status"] != 200] == []
    assert replies[0]["body"] == "old old"

    kubectl("delete", "-n", "shop", "rolebindings", "--all")
    assert seconds_until(lambda: bodies() == {None}, "the withdrawal applied") < 60
    before = reached_nginx()
    assert bodies() == {None}
    assert reached_nginx() == before
    assert set(re.findall(r'HTTP/1.1" (\d+)', (lab.folder / "vendor.log").read_text())) == {"200"}

    reported = "\n".join([*said, explain(), *all_that_is_reported()])
    assert "is not granted to the ramp" in kubectl("logs", *named("deployment", RAMP))
    assert MARKER not in reported
    assert "PRIVATE KEY" not in reported


def test_what_new_prints_needs_only_its_key_filled_in(lab, release, client, remote):
    remote.ca.issue_cert(remote.host).private_key_and_cert_chain_pem.write_to_path(lab.folder / "remote.pem")
    port = free_port()
    check = f'if ($arg_key != "{MARKER}") {{ return 401; }} return 200 mapped;'
    start_nginx(
        lab, port, f"server {{ listen 127.0.0.1:{port} ssl; listen {remote.address}:{port} ssl; {check} }}"
    )
    flags = "--namespace=shop", "--auth=query", f"--cluster-domain={release.domain}"
    printed = egress_proxy("new", "maps", f"{remote.host}:{port}", *flags).stdout
    service, secret, *grant = yaml.safe_load_all(printed)

    apply(service, secret | {"stringData": {"key": MARKER}}, *grant)
    name = release.name("shop/maps")
    wait_for(lambda: set(from_each_ramp(client, name)) == {200}, "the first request")
    wait_for(lambda: client.reach(name).get("body") == "mapped", "one by the alias's name")

    kubectl("apply", "-f", "-", stdin=printed)  # as it was printed, with no key
    assert get("secret", "shop/maps")["data"] == {"key": base64.b64encode(MARKER.encode()).decode()}
    kubectl("delete", "-f", "-", stdin=printed)
