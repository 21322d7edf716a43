"""Four runtimes trust the published roots for aliases, and for nothing else that the CA's key may sign.

Python runs in a pod. The others run here, and reach the pods through `kubectl port-forward`.
"""

import re
from base64 import b64decode
from types import SimpleNamespace

import pytest

from tests.cluster.support.kube import Failed, forwarded, get, run
from tests.cluster.support.pods import PROGRAMS, Pod, Relay
from tests.cluster.support.release import ca_files
from tests.support.authorities import forge
from tests.support.programs import need

PUBLIC = "www.example.com"


@pytest.fixture(scope="module")
def servers(pay):
    """Each is a name, a pod and its port. The two forgeries differ in nothing but their names."""
    files = ca_files()
    forger = Pod(
        "shop/forger",
        *("/programs/remote.py", "0.0.0.0", "8001=/files/alias", "8002=/files/public"),
        port=8002,
        files={"alias": forge(pay, files), "public": forge(PUBLIC, files)},
    )
    relay = Relay("shop/to-pay", pay)  # so that the ramp's caller is a pod in shop
    return SimpleNamespace(
        ramp=(pay, relay, relay.port), alias=(pay, forger, 8001), public=(PUBLIC, forger, 8002)
    )


@pytest.fixture(scope="module")
def trust(client, tmp_path_factory):
    """The trust ConfigMap, as a folder."""
    folder, published = tmp_path_factory.mktemp("trust"), get("configmap", "shop/egress-proxy-ca")
    for name, text in published["data"].items():
        (folder / name).write_text(text)
    (folder / "truststore.p12").write_bytes(b64decode(published["binaryData"]["truststore.p12"]))
    return folder


def curl(name, port, trust):
    options = ["--noproxy", "*", "--cacert", trust / "bundle.crt", "--connect-to", f"::127.0.0.1:{port}"]
    return run("curl", "-sS", *options, "-o", "/dev/null", "-w", "%{http_code}", f"https://{name}/")


def node(name, port, trust):
    script = f"""require("https").get({{host: "127.0.0.1", port: {port}, servername: "{name}",
        headers: {{host: "{name}"}}, agent: false}}, reply => console.log("" + reply.resume().statusCode))"""
    return run("env", f"NODE_EXTRA_CA_CERTS={trust / 'ca.crt'}", need("node"), "-e", script)


def java(name, port, trust):
    return run(
        "java", f"-Djavax.net.ssl.trustStore={trust / 'truststore.p12'}", PROGRAMS / "Get.java", name, port
    )


@pytest.fixture(params=[curl, "python", node, java])
def fetch(request, client, trust):
    """Gives the status as text, or raises Failed."""

    def here(name, pod, port):
        with forwarded(pod.path, port) as local_port:
            return request.param(name, local_port, trust).strip()

    def python(name, pod, port):
        # 3.13 is the first to verify strictly by default.
        assert int(re.match(r"Python 3\.(\d+)", client.run("python", "--version"))[1]) >= 13
        reply = client.get(name, address=pod.address, port=port, roots="/trust/bundle.crt")
        if reply["error"]:
            raise Failed(reply["error"])
        return str(reply["status"])

    return python if request.param == "python" else here


def test_the_ramps_leaf_is_accepted(fetch, servers):
    assert fetch(*servers.ramp) == "200"


def test_the_intermediates_key_cannot_vouch_for_a_public_name(fetch, servers):
    assert fetch(*servers.alias) == "200"
    with pytest.raises(Failed, match=r"permitted subtree violation|name constraints"):
        fetch(*servers.public)
