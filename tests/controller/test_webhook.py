"""The admission webhook, called by the real API server."""

import http.client
import json
import socket
import ssl
import subprocess
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.request import proxy_bypass_environment

import grpc
import pytest
import trustme

from tests.support.authorities import trust_map
from tests.support.services import RAMP, core, reencrypt, service
from tests.support.tenants import of_a_job, pod
from tests.support.waiting import PATIENCE, wait_for

CA = trustme.CA()
HOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
MOUNT = "/var/run/egress-proxy"
DOMAIN = "svc.cluster.local"


@pytest.fixture(scope="module")
def address(lab, cluster):
    cluster.namespace("app", {"hooked": "true"})
    cluster.admit_pods("app")
    for manifest in (
        reencrypt("app/pay", None, RAMP, target="remote.test"),
        reencrypt("app/my-api", {80: 80, 443: 443}),
        service("app/vault", None, RAMP, target="vault.remote.test", also_hosts="a.test, *.b.test"),
        reencrypt("app/fixed", None, RAMP, target="fixed.remote.test", intercept="true"),
        reencrypt(
            "billing/fixed", None, RAMP, target="fixed.remote.test", intercept="true", allow_namespaces="app"
        ),
        service("app/typo", None, RAMP, target="remote.test", mode="reencrpyt"),
        service("app/plain", {80: 8080}, RAMP, target="plain.remote.test"),
        service("app/numeric", {443: 443}, RAMP, target="192.0.2.1"),
        service("app/claimed", {443: 3306}, RAMP, target="sql.remote.test", claim_ports="true"),
        service("app/rival", {443: 3307}, RAMP, target="sql.remote.test"),
        service("app/imported", None, RAMP, target=f"files.billing.{DOMAIN}"),
        service("billing/files", None, RAMP, target="files.remote.test", allow_namespaces="app"),
        reencrypt("billing/db", {80: 80}, RAMP, target="remote.test", allow_namespaces="app"),
        reencrypt("billing/private", {80: 80}, RAMP, target="remote.test"),
    ):
        cluster.create(manifest)
    lab.control(cluster, "--external-webhook", "--intercept-hosts=fixed.remote.test")
    return lab.admit(cluster, CA).wait_for_event("webhook listening")["address"]


@pytest.fixture(scope="module")
def admit(cluster, address):
    """Offers a Pod in a dry run. Returns the Pod, or the refusal, and the warnings."""

    def admit(manifest):
        with closing(cluster.open("POST", "/api/v1/namespaces/app/pods?dryRun=All", manifest)) as connection:
            reply = connection.getresponse()
            return json.load(reply), reply.getheader("Warning", "")

    hook = {
        "name": "inject.egress-proxy.internal",
        "clientConfig": {
            "url": f"https://{address}/inject",
            "caBundle": b64encode(CA.cert_pem.bytes()).decode(),
        },
        "rules": [
            {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        ],
        "namespaceSelector": {"matchLabels": {"hooked": "true"}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    cluster.expect("POST", HOOKS, {"metadata": {"name": "inject"}, "webhooks": [hook]})
    wait_for(lambda: "CLUSTER_DOMAIN" in str(admit(pod("app/web"))), "the API server to call the webhook")
    yield admit
    cluster.expect("DELETE", f"{HOOKS}/inject")


def env(container):
    return [(each["name"], each.get("value")) for each in container["env"]]


def link_variables(admitted):
    return {name: value for name, value in env(admitted["spec"]["containers"][0]) if "_SERVICE_" in name}


def test_every_container_gets_trust_from_files_that_are_published(cluster, admit):
    admitted, warnings = admit(pod("app/web", initContainers=[{"name": "init", "image": "init"}]))
    spec, published = admitted["spec"], wait_for(lambda: cluster.get(trust_map("app")), "the trust ConfigMap")
    [volume] = [each for each in spec["volumes"] if each["name"] == "egress-proxy-trust"]
    assert (volume["configMap"]["name"], warnings) == ("egress-proxy-ca", "")
    assert {"ca.crt", "bundle.crt", "truststore.p12"} <= {*published["data"], *published["binaryData"]}
    for container in spec["initContainers"] + spec["containers"]:
        assert {"name": volume["name"], "mountPath": MOUNT, "readOnly": True} in container["volumeMounts"]
        variables = dict(env(container))
        assert f"trustStore={MOUNT}/truststore.p12" in variables.pop("JDK_JAVA_OPTIONS")
        replacing = "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
        assert variables == dict.fromkeys(replacing.split(), f"{MOUNT}/bundle.crt") | {
            "NODE_EXTRA_CA_CERTS": f"{MOUNT}/ca.crt",
            "GIT_SSL_CAPATH": MOUNT,
            "CLUSTER_DOMAIN": "cluster.local",
        }


def test_links_come_first_and_the_pods_own_variables_stand(admit):
    own = [("MYSQL_HOST", "$(DB_SERVICE_HOST)"), ("SSL_CERT_FILE", "/mine"), ("MY_API_SERVICE_PORT", "1")]
    container = {
        "name": "app",
        "image": "app",
        "env": [{"name": name, "value": value} for name, value in own],
    }
    admitted, _ = admit(pod("app/web", {"links": "pay, Billing/DB,my-api"}, containers=[container]))
    variables = env(admitted["spec"]["containers"][0])
    assert variables[:5] == [
        ("PAY_SERVICE_HOST", f"pay.app.{DOMAIN}"),
        ("PAY_SERVICE_PORT", "443"),
        ("DB_SERVICE_HOST", f"db.billing.{DOMAIN}"),
        ("DB_SERVICE_PORT", "80"),
        ("MY_API_SERVICE_HOST", f"my-api.app.{DOMAIN}"),
    ]
    assert (variables[-3:], len(dict(variables))) == (own, len(variables))


def test_a_second_injection_changes_nothing(admit):
    manifest = pod("app/web", {"links": "pay, my-api, vault"})
    once = admit(manifest)[0]["spec"]
    assert admit(manifest | {"spec": once})[0]["spec"] == once


@pytest.mark.parametrize(
    ("link", "names"),
    [
        ("pay", []),
        ("*", []),
        ("my-api", [f"my-api.app.{DOMAIN}", "my-api.app.svc", "my-api.app", "my-api"]),
        ("vault", ["vault.remote.test", "a.test"]),
        ("fixed", ["fixed.remote.test"]),
        ("billing/fixed", []),  # only an import can ask for that
    ],
)
def test_host_aliases_cover_the_exact_names_that_would_miss_the_ramp(cluster, admit, link, names):
    ramp = cluster.get(core("Service", "egress-system/egress-proxy"))["spec"]["clusterIP"]
    own = {"ip": "127.0.0.7", "hostnames": ["mine.test"]}
    admitted, _ = admit(pod("app/web", {"links": link}, hostAliases=[own]))
    found = {name: each["ip"] for each in admitted["spec"]["hostAliases"] for name in each["hostnames"]}
    assert found == dict.fromkeys(names, ramp) | {"mine.test": "127.0.0.7"}
    assert bool(link_variables(admitted)) == (link != "*")


@pytest.mark.parametrize(
    ("link", "host"),
    [
        ("vault", "vault.remote.test"),
        ("claimed", "sql.remote.test"),
        ("imported", "files.remote.test"),
        ("billing/files", "files.remote.test"),
        ("plain", f"plain.app.{DOMAIN}"),
        ("numeric", f"numeric.app.{DOMAIN}"),
        ("rival", "sql.remote.test"),  # a link beats `claimed`, which has that real name too
        ("rival, claimed", "sql.remote.test"),
    ],
)
def test_a_passthrough_link_gives_the_real_name_where_that_leads_to_it(admit, link, host):
    admitted, warnings = admit(pod("app/web", {"links": link}))
    assert ("another alias takes sql.remote.test" in warnings) == ("," in link)
    assert next(iter(link_variables(admitted).values())) == host
    pinned = [name for each in admitted["spec"].get("hostAliases", ()) for name in each["hostnames"]]
    assert (host in pinned) != host.endswith(DOMAIN)


def test_a_real_name_that_the_pod_leads_elsewhere_is_not_given(admit):
    own = {"ip": "127.0.0.7", "hostnames": ["vault.remote.test"]}
    admitted, _ = admit(pod("app/web", {"links": "vault"}, hostAliases=[own]))
    assert link_variables(admitted)["VAULT_SERVICE_HOST"] == f"vault.app.{DOMAIN}"


def proxied(admit, *own, owned=False):
    containers = [{"name": "app", "image": "app", "env": [{"name": name, "value": it} for name, it in own]}]
    manifest = pod("app/web", {"proxy-env": "true"}, containers=containers)
    admitted, warnings = admit(of_a_job(manifest) if owned else manifest)
    assert admit(manifest | {"spec": admitted["spec"]})[0]["spec"] == admitted["spec"]
    return {
        name: it for name, it in env(admitted["spec"]["containers"][0]) if "PROXY" in name.upper()
    }, warnings


def test_proxy_env_never_points_at_a_port_that_is_not_there(admit):
    variables, warnings = proxied(admit)
    assert (variables, "connect.enabled" in warnings) == ({}, True)
    assert "proxy-env: unknown value" in admit(pod("app/web", {"proxy-env": "yes"}))[0]["message"]


@pytest.fixture
def connect(cluster, admit):
    ports = cluster.get(ramp := core("Service", "egress-system/egress-proxy"))["spec"]["ports"]
    cluster.patch(ramp, {"spec": {"ports": [*ports, {"name": "connect", "port": 3128}]}})
    wait_for(lambda: "HTTPS_PROXY" in str(admit(pod("app/web", {"proxy-env": "true"}))[0]), "the port")
    yield
    cluster.patch(ramp, {"spec": {"ports": ports}})


def test_proxy_env_sends_all_but_the_cluster_to_the_ramp(cluster, admit, connect):
    variables, warnings = proxied(admit)
    assert (variables["HTTPS_PROXY"], variables["https_proxy"], warnings) == (
        *[f"http://{RAMP}:3128"] * 2,
        "",
    )
    assert variables["NO_PROXY"] == (direct := variables["no_proxy"])
    api_server = wait_for(lambda: cluster.get(core("Service", "default/kubernetes")), "its Service")
    inside = [api_server["spec"]["clusterIP"], "kubernetes.default", "localhost", "127.0.0.1", "a.app.svc"]
    inside += f"a.app.{DOMAIN}", f"a.app.{DOMAIN}."
    hosts = [*inside, "remote.test", "remote.app", "svc.remote.test", "192.0.2.1"]
    assert [host for host in hosts if proxy_bypass_environment(host, {"no": direct})] == inside
    assert "PROXY" not in str(admit(pod("app/web"))[0]["spec"]["containers"])


def test_the_pods_own_proxy_settings_hold_in_both_cases(admit, connect):
    variables, warnings = proxied(
        admit, ("https_proxy", "http://mine:1"), ("NO_PROXY", "$(CLUSTER_NO_PROXY),a")
    )
    assert ".svc" in variables.pop("CLUSTER_NO_PROXY")
    assert variables.pop("no_grpc_proxy").startswith("$(no_proxy),")
    assert list(variables.values()) == ["http://mine:1"] * 2 + ["$(CLUSTER_NO_PROXY),a"] * 2
    assert warnings == ""
    assert "add $(CLUSTER_NO_PROXY)" in proxied(admit, ("NO_PROXY", "a"))[1]
    variables, warnings = proxied(admit, ("NO_PROXY", "a"), owned=True)
    assert (variables["NO_PROXY"], variables["no_proxy"], warnings) == (*["$(CLUSTER_NO_PROXY),a"] * 2, "")


def test_proxy_env_only_leaves_the_images_roots_in_force(admit, connect):
    admitted, warnings = admit(pod("app/web", {"proxy-env": "only"}))
    names = {name.upper() for name, _ in env(admitted["spec"]["containers"][0])} - {"NO_GRPC_PROXY"}
    assert (names, warnings) == ({"CLUSTER_DOMAIN", "CLUSTER_NO_PROXY", "HTTPS_PROXY", "NO_PROXY"}, "")


GRPC_CALLS = """
import grpc, sys
for target in sys.argv[1:]:
    try:
        grpc.insecure_channel(target).unary_unary("/a/b")(b"", timeout=10)
    except grpc.RpcError as error:
        print(error.code().name)
"""


def test_plaintext_grpc_to_a_short_name_stays_direct(lab, cluster, admit, connect):
    """`app` and `search` are top-level domains too. The server has no method, and the proxy is closed."""
    port = (server := grpc.server(ThreadPoolExecutor(1))).add_insecure_port("127.0.0.1:0")
    server.start()
    for name in "app/otel-collector", "app/search", "billing/traces":
        cluster.create(core("Service", name, spec={"ports": [{"port": port}]}))
    wait_for(lambda: ".billing" in proxied(admit)[0]["no_proxy"], "the webhook to see them")
    variables, _ = proxied(admit, ("OTEL_ENDPOINT", "http://made-later:4317"))
    inside = "otel-collector", "otel-collector.app", "search", "traces.billing", "made-later"
    outside = "remote.test", "remote.search", "remote.app"
    lab.dns.records |= {name: ["127.0.0.1"] for name in (*inside, *outside)}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        given = {name: it.replace("$(no_proxy)", variables["no_proxy"]) for name, it in variables.items()}
        given["https_proxy"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        targets = [f"dns://{lab.dns.address}/{name}:{port}" for name in (*inside, "remote.test")]
        printed = subprocess.check_output([sys.executable, "-c", GRPC_CALLS, *targets], env=given, text=True)
    server.stop(None)
    assert printed.split() == ["UNIMPLEMENTED"] * len(inside) + ["UNAVAILABLE"]
    assert not any(proxy_bypass_environment(f"{name}:443", {"no": given["no_proxy"]}) for name in outside)


@pytest.mark.parametrize("link", ["billing/absent", "billing/private"])
def test_a_link_that_is_missing_or_closed_is_the_same_warning(admit, link):
    admitted, warnings = admit(pod("app/web", {"links": link}))
    name = link.removeprefix("billing/")
    assert link_variables(admitted) == {f"{name.upper()}_SERVICE_HOST": f"{name}.billing.{DOMAIN}"}
    assert f"the link {link} is not ready: no alias of that name is open to app" in warnings


@pytest.mark.parametrize(("annotations", "hint"), [({"link": "pay"}, "links"), ({"links": "a/b/c"}, "a/b/c")])
def test_a_mistake_is_a_warning(admit, annotations, hint):
    admitted, warnings = admit(pod("app/web", annotations))
    assert (link_variables(admitted), hint in warnings) == ({}, True)


@pytest.mark.parametrize("link", ["app/typo", "billing/private"])
def test_wait_for_links_refuses_the_pod_and_names_the_link(admit, link):
    refusal, _ = admit(pod("app/web", {"links": f"pay, {link}", "wait-for-links": "true"}))
    assert (refusal["code"], link in refusal["message"], "app/pay" in refusal["message"]) == (
        403,
        True,
        False,
    )


@pytest.mark.parametrize("form", [1, 2])
def test_wait_for_links_admits_the_pod_once_the_link_is_ready(cluster, admit, form):
    """DNS does not steer the second form here, but the Pod's hostAliases will."""
    waiting = pod("app/web", {"links": f"late-{form}", "wait-for-links": "true"})
    assert f"app/late-{form}" in admit(waiting)[0]["message"]
    cluster.create(
        reencrypt(f"app/late-{form}", None, RAMP if form == 1 else "remote.test", target="remote.test")
    )
    wait_for(lambda: admit(waiting)[0]["kind"] == "Pod", "the Pod to be admitted")


def post(address, body):
    CA.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    with closing(http.client.HTTPSConnection(address, context=context, timeout=PATIENCE)) as connection:
        connection.request("POST", "/inject", body)
        return connection.getresponse().status


def test_what_is_no_review_of_a_pod_is_a_400(address):
    no_pod = json.dumps({"request": {"uid": "1", "namespace": "app", "object": None}})
    assert [post(address, body) for body in ("", "junk", "[]", "{}", no_pod)] == [400] * 5
