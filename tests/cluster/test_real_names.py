"""Programs whose host is written into them, in Pods that have only the label and a link.

No image here has those programs, so the Pods mount this machine's. That needs it to be the node.
"""

import os
import shutil
import sys
from base64 import b64decode
from pathlib import Path

import pytest

from tests.cluster.support.jobs import INJECT, wait_for_webhook
from tests.cluster.support.kube import Failed, apply, get, kubectl, manifest, named, run, wait_for_reason
from tests.cluster.support.pods import PROGRAMS, Client, make_namespace, python
from tests.cluster.support.release import CONTROL, SYSTEM, alias
from tests.support.authorities import forge
from tests.support.programs import need
from tests.support.servers import free_port, start_nginx

pytestmark = pytest.mark.skipif("RIG_REMOTE_IP" not in os.environ, reason="pods must run on this machine")

HOST, OPENAI, AWS = "api.remote.test", "api.openai.com", "dynamodb.eu-west-1.amazonaws.com"
VENDOR = """
map $http_authorization $key { "Bearer the-real-key" yes; "~Credential=REALKEY/" yes; default no; }
server {
  listen 127.0.0.1:%(port)d ssl; listen %(address)s:%(port)d ssl;
  default_type application/json;
  return 200 '{"data": [{"id": "$key"}], "TableNames": ["$key"]}';
}"""
OPENAI_CALL = "import openai; print(openai.OpenAI(api_key='dummy').models.list().data[0].id)"
BOTO3_CALL = (
    "import boto3; print(boto3.Session('a', 'b', None, 'eu-west-1').client('dynamodb').list_tables())"
)


def declare(release, port, name, host, keys, auth="headers"):
    """The stand-in has the host's certificate, at an address that the rig's DNS knows."""
    secret = manifest("Secret", f"vendors/{name}", stringData=keys)
    secret["metadata"]["annotations"] = {"egress-proxy/hosts": f"{host}, {HOST}", "egress-proxy/auth": auth}
    settings = {"mode": "reencrypt", "server_name": host, "intercept": "true", "credentials": name}
    apply(secret, alias(f"vendors/{name}", release.ramp_name, {443: port}, target=HOST, **settings))


@pytest.fixture(scope="module")
def port(lab, release, remote):
    leaf = remote.ca.issue_cert(HOST, OPENAI, AWS)
    leaf.private_key_and_cert_chain_pem.write_to_path(lab.folder / "remote.pem")
    port = free_port()
    start_nginx(lab, port, VENDOR % {"port": port, "address": remote.address})
    make_namespace("vendors", level="privileged")
    kubectl("create", "role", "keys", "-n", "vendors", "--verb=get", "--resource=secrets")
    kubectl(
        "create", "rolebinding", "keys", "-nvendors", "--role=keys", f"--serviceaccount={SYSTEM}:egress-proxy"
    )
    bearer = {"Authorization": "Bearer the-real-key"}
    declare(release, port, "api", HOST, bearer)
    declare(release, port, "openai", OPENAI, bearer)
    declare(
        release, port, "aws", AWS, {"AWS_ACCESS_KEY_ID": "REALKEY", "AWS_SECRET_ACCESS_KEY": "x" * 40}, "aws"
    )
    with release.changed(intercept={"hosts": [HOST, OPENAI, "*.amazonaws.com"]}):
        for name in "api", "openai", "aws":
            wait_for_reason(f"vendors/{name}", "Ready")
        wait_for_webhook()
        yield port
    wait_for_reason("vendors/api", "BadAlias")
    assert HOST not in get("configmap", "vendors/egress-proxy-ca")["data"]["ca.crt"]
    kubectl("delete", "namespace", "vendors", "--wait=false")


@pytest.fixture(scope="module")
def programs():
    return {name: Path(need(name)).resolve() for name in ("curl", "node", "java")}


@pytest.fixture(scope="module")
def in_pod(port, programs):
    prefixes = {str(path.parents[1]) for path in programs.values()} | {sys.prefix, sys.base_prefix}
    folders = [
        *prefixes - {"/usr"},
        str(PROGRAMS),
        "/usr/lib",
        "/usr/bin",
        *map(str, Path("/etc").glob("java*")),
    ]
    mounts = [{"name": f"m{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(folders)]
    container = python("-c", "import signal; signal.pause()") | {"volumeMounts": mounts}
    spec = {
        "containers": [container | {"securityContext": {"runAsUser": 0}}],
        "volumes": [{"name": it["name"], "hostPath": {"path": it["mountPath"]}} for it in mounts],
        "terminationGracePeriodSeconds": 1,
    }
    pod = manifest("Pod", "vendors/app", labels=INJECT, spec=spec)
    pod["metadata"]["annotations"] = {"egress-proxy/links": "api, openai, aws"}
    apply(pod)
    kubectl("wait", *named("pod", "vendors/app"), "--for=condition=Ready", "--timeout=120s")
    return lambda *command: kubectl("exec", *named("pod", "vendors/app"), "--", *command)


def test_each_runtime_and_sdk_calls_the_real_name_and_the_remote_gets_the_key(in_pod, programs):
    url = f"https://{HOST}/"
    commands = {
        "curl": [programs["curl"], "-sS", url],
        "requests": [sys.executable, "-c", f"import requests; print(requests.get('{url}').text)"],
        "node": [programs["node"], "-e", f"fetch('{url}').then(it => it.text()).then(console.log)"],
        "java": [programs["java"], PROGRAMS / "Call.java", url],
        "openai": [sys.executable, "-c", OPENAI_CALL],
        "boto3": [sys.executable, "-c", BOTO3_CALL],
    }
    assert {name: "yes" in in_pod(*command) for name, command in commands.items()} == dict.fromkeys(
        commands, True
    )


def test_another_namespace_sees_the_remotes_certificate_and_lacks_the_root(release, remote, port):
    make_namespace("neighbours")
    apply(alias("neighbours/api", release.ramp_name, {443: port}, target=HOST))
    neighbour = Client("neighbours/app", files={"roots.pem": remote.roots})
    assert '"no"' in neighbour.reach(HOST, address=release.ramp_name, roots="/files/roots.pem")["body"]
    assert neighbour.run("cat", "/trust/ca.crt").count("BEGIN") == 1
    kubectl("delete", "namespace", "neighbours", "--wait=false")


@pytest.mark.parametrize("name", [HOST, "other.remote.test"])
def test_java_takes_a_hosts_key_for_that_host_alone(lab, port, tmp_path, name):
    stored = b64decode(get("secret", f"{CONTROL}/egress-proxy-real-names")["data"][HOST])
    (forged := tmp_path / "forged").write_text(forge(name, {"tls.crt": stored, "tls.key": stored}))
    store = get("configmap", "vendors/egress-proxy-ca")["binaryData"]["truststore.p12"]
    (tmp_path / "store").write_bytes(b64decode(store))
    at, identity = free_port(), f"ssl_certificate {forged}; ssl_certificate_key {forged};"
    start_nginx(lab, at, f"server {{ listen 127.0.0.1:{at} ssl; {identity} return 200; }}")
    command = shutil.which("java"), f"-Djavax.net.ssl.trustStore={tmp_path / 'store'}", PROGRAMS / "Get.java"
    if name == HOST:
        assert run(*command, name, at).strip() == "200"
    else:
        with pytest.raises(Failed, match="name constraints"):
            run(*command, name, at)
