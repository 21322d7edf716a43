"""What a Pod gets from the webhook is all that it needs, from its first instruction."""

import json
import os
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cluster.support.jobs import INJECT, Job, wait_for_webhook
from tests.cluster.support.kube import (
    Failed,
    apply,
    events,
    items,
    kubectl,
    manifest,
    run,
    wait_for,
    wait_for_reason,
)
from tests.cluster.support.pods import image, python
from tests.cluster.support.release import CONTROL, alias
from tests.support.programs import need

FETCH = """
import os, urllib.request
print(urllib.request.urlopen(os.environ["URL"], timeout=30).read().decode())
"""

# It connects before it loads anything else, to be ahead of the kubelet's report of its address.
CONNECT_AT_ONCE = """
import os, _socket
host, raw = os.environ["PAY_SERVICE_HOST"], _socket.socket()
raw.connect((host, int(os.environ["PAY_SERVICE_PORT"])))
import socket, ssl
context = ssl.create_default_context(cafile=os.environ["NODE_EXTRA_CA_CERTS"])
tls = context.wrap_socket(socket.socket(fileno=raw.detach()), server_hostname=host)
tls.sendall(f"GET / HTTP/1.1\\r\\nHost: {host}\\r\\n\\r\\n".encode())
print(tls.makefile().readline().split()[1])
"""


@pytest.fixture(scope="module", autouse=True)
def webhook(pay):
    wait_for_webhook()


def fetcher(path, link, **annotations):
    url = f"https://$({link.upper()}_SERVICE_HOST):$({link.upper()}_SERVICE_PORT)/"
    return Job(path, FETCH, labels=INJECT, env={"URL": url}, links=link, **annotations)


def assert_fetched(job, remote):
    assert [json.loads(line)["host"] for line in job.output()] == [f"{remote.host}:{remote.port}"]


def test_an_unmodified_image_reaches_its_link_by_the_variables_alone(remote):
    assert_fetched(fetcher("shop/unmodified", "pay"), remote)


def test_a_link_that_dns_does_not_steer_leads_to_the_ramp_all_the_same(remote):
    apply(alias("shop/unsteered", remote.host, {443: remote.port}, mode="reencrypt"))
    wait_for_reason("shop/unsteered", "DnsNotSteered")
    assert_fetched(fetcher("shop/by-hosts", "unsteered"), remote)


def test_a_link_to_a_passthrough_alias_gives_a_name_that_verifies(release, remote):
    """shop/bystander has the same real name, and comes first in the alphabet."""
    if remote.host == remote.address:
        pytest.skip("the remote has no name")
    apply(release.alias("shop/through", mode="passthrough"))
    script = f"""
import os, ssl, urllib.request
context = ssl.create_default_context(cadata={remote.roots!r})
print(urllib.request.urlopen(os.environ["URL"], context=context, timeout=30).read().decode())
"""
    env = {"URL": "https://$(THROUGH_SERVICE_HOST):$(THROUGH_SERVICE_PORT)/"}
    job = Job("shop/verifying", script, labels=INJECT, env=env, links="through", wait_for_links="true")
    try:  # only the ramp maps 443 to the remote's port
        assert [json.loads(line)["sni"] for line in job.output()] == [remote.host]
    finally:
        kubectl("delete", "-n", "shop", "service/through")


def test_kubectl_is_refused_an_edit_that_spoils_an_alias():
    with pytest.raises(Failed, match="would take a good alias down: unknown annotation 'egress-proxy/owner'"):
        kubectl("annotate", "-n", "shop", "service/pay", "egress-proxy/owner=a", "--dry-run=server")


def test_a_pod_that_calls_the_webhook_itself_learns_nothing_of_an_alias(client):
    def ask(port, link):
        pod = {"metadata": {"annotations": {"egress-proxy/links": link}}, "spec": {"containers": [{}]}}
        review = json.dumps({"request": {"uid": "1", "namespace": "shop", "object": pod}})
        return client.run(
            "curl", "-sSk", f"https://egress-proxy-webhook.{CONTROL}.svc:{port}/inject", "-d", review
        )

    [answer] = {ask(port, link) for port in (443, 8443) for link in ("pay", "absent")}
    assert json.loads(answer)["response"]["allowed"] is False


def test_a_job_waits_for_its_link(release, remote):
    job = fetcher("shop/patient", "tardy", wait_for_links="true")
    refusals = wait_for(
        lambda: [it for it in events(job.path) if it["reason"] == "FailedCreate"], "a refusal"
    )
    assert "the link shop/tardy is not ready" in refusals[0]["message"]
    assert items("pods", "shop", "--selector=job-name=patient") == []
    apply(release.alias("shop/tardy"))
    assert_fetched(job, remote)


def started(path, container, link="pay", **spec):
    """An injected Pod that idles, once it is ready."""
    idle = python("-c", "import signal; signal.pause()") | container
    spec |= {"containers": [idle], "terminationGracePeriodSeconds": 0}
    pod = manifest("Pod", path, labels=INJECT, spec=spec)
    pod["metadata"]["annotations"] = {"egress-proxy/links": link}
    apply(pod)
    namespace, name = path.split("/")
    kubectl("wait", "-n", namespace, f"pod/{name}", "--for=condition=Ready", "--timeout=90s")
    return lambda script: kubectl("exec", "-n", namespace, name, "-c", "main", "--", "sh", "-c", script)


def test_kubectl_debug_gets_what_the_other_containers_have(remote):
    started("shop/debugged", {})
    script = FETCH.replace('os.environ["URL"]', '"https://" + os.environ["PAY_SERVICE_HOST"]')
    for name in "first", "second":
        flags = f"--image={image()}", "--image-pull-policy=IfNotPresent", "--profile=restricted"
        kubectl("debug", "-n", "shop", "debugged", "-c", name, *flags, "--", "python", "-c", script)

        def output(name=name):
            with suppress(Failed):
                return kubectl("logs", "-n", "shop", "debugged", "-c", name)

        assert json.loads(wait_for(output, "its output"))["host"] == f"{remote.host}:{remote.port}"


def test_an_init_container_lets_a_post_start_hook_call(pay):
    call = f"curl -sS -o /dev/null -w '%{{http_code}}' https://{pay}/ >/dev/shm/got 2>&1; true"
    hooked = {"lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", call]}}}}
    assert "unrecognized name" in started("shop/hooked", hooked)("cat /dev/shm/got")
    first = python("--version") | {"name": "first"}
    assert started("shop/cured", hooked, initContainers=[first])("cat /dev/shm/got") == "200"


@pytest.mark.skipif("RIG_REMOTE_IP" not in os.environ, reason="git and Java are mounted from this machine")
def test_git_and_a_java_with_options_of_its_own_trust_the_ramp(release, remote):
    apply(
        release.alias("outside/for-tools"),
        manifest("ConfigMap", "outside/java", data={"JAVA_TOOL_OPTIONS": "-Dmine=kept"}),
        manifest(
            "ConfigMap",
            "outside/launcher",
            data={"JDK_JAVA_OPTIONS": "-Dmine=too", "REQUESTS_CA_BUNDLE": "a"},
        ),
    )
    wait_for_reason("outside/for-tools", "Ready")
    java, git = (Path(need(name)).resolve() for name in ("java", "git"))
    folders = {"/node/usr": "/usr", **{str(each): str(each) for each in Path("/etc").glob("java-*")}}
    volumes = [{"name": f"v{n}", "hostPath": {"path": path}} for n, path in enumerate(folders.values())]
    mounts = [{"name": f"v{n}", "mountPath": at, "readOnly": True} for n, at in enumerate(folders)]
    libraries = f"LD_LIBRARY_PATH=/node/usr/lib/{sysconfig.get_config_var('MULTIARCH') or 'x86_64-linux-gnu'}"
    source = """class Get { public static void main(String[] url) throws Exception {
        var reply = (java.net.HttpURLConnection) new java.net.URL(url[0]).openConnection();
        System.out.print(reply.getResponseCode() + " " + System.getProperty("mine")); } }"""
    url = "https://$FOR_TOOLS_SERVICE_HOST/"
    own = {"configMapKeyRef": {"name": "java", "key": "JAVA_TOOL_OPTIONS"}}
    for name, settings, seen in (
        ("own", {"env": [{"name": "JAVA_TOOL_OPTIONS", "valueFrom": own}]}, "200 kept"),
        ("inherited", {"envFrom": [{"configMapRef": {"name": "java"}}]}, "200 kept"),
        ("launcher", {"envFrom": [{"configMapRef": {"name": "launcher"}}]}, "200 too"),
    ):
        shell = started(f"outside/{name}", settings | {"volumeMounts": mounts}, "for-tools", volumes=volumes)
        get = f"echo '{source}' >/dev/shm/Get.java; {libraries} /node{java} /dev/shm/Get.java {url}"
        assert shell(get) == seen
    assert shell("echo $REQUESTS_CA_BUNDLE") == "a\n"
    # The remote holds no repository, so git can only get as far as reading its answer.
    git = f"{libraries} GIT_EXEC_PATH=/node{run('git', '--exec-path').strip()} GIT_CURL_VERBOSE=1 /node{git}"
    shell(f"echo '{remote.roots}' >/dev/shm/own.pem")
    private = f"-c http.sslCAInfo=/dev/shm/own.pem ls-remote https://{remote.host}:{remote.port}/"
    for arguments in f"ls-remote {url}", private:
        assert "< HTTP/1.0 200" in shell(f"{git} {arguments} 2>&1; true").replace("<= Recv header:", "<")
    assert "certificate verif" in shell(f"unset GIT_SSL_CAPATH; {git} ls-remote {url} 2>&1; true")


def test_twenty_pods_whose_first_act_is_to_connect():
    assert Job("shop/eager", CONNECT_AT_ONCE, 20, labels=INJECT, links="pay").output() == ["200"] * 20
