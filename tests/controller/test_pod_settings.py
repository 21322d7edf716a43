"""What a Pod's own settings, other webhooks and `kubectl debug` do to the injection."""

import json
from base64 import b64encode
from contextlib import closing

import pytest
import trustme

from tests.support.control_plane import ControlPlane
from tests.support.helm import output, run
from tests.support.services import RAMP, core, reencrypt, service
from tests.support.tenants import of_a_job, pod
from tests.support.waiting import wait_for

PODS = "/api/v1/namespaces/app/pods"
JAVA, LAUNCHER = "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS"
OURS = "-Djavax.net.ssl.trustStore=/var/run/egress-proxy/truststore.p12 -Djavax.net.ssl.trustStoreType=PKCS12"


@pytest.fixture(scope="module")
def cluster(lab):
    """Its own, since a Service's name may start with a digit only behind a feature gate."""
    cluster = lab.add(ControlPlane(lab.folder, ["--feature-gates=RelaxedServiceNameValidation=true"])).start()
    cluster.namespace("egress-control")
    ports = [{"name": "https", "port": 443}, {"name": "connect", "port": 3128}]
    cluster.create(core("Service", "egress-system/egress-proxy", spec={"ports": ports}))
    for name in "pay", "1pass":
        cluster.create(reencrypt(f"app/{name}", None, RAMP, target="remote.test"))
    cluster.create(service("app/vault", None, RAMP, target="vault.remote.test"))
    cluster.admit_pods("app")
    cluster.create(pod("app/older"))
    lab.control(cluster)
    address = lab.admit(cluster, ca := trustme.CA()).wait_for_event("webhook listening")["address"]
    rules = [
        {"operations": [operation], "apiGroups": [""], "apiVersions": ["v1"], "resources": [resource]}
        for operation, resource in (("CREATE", "pods"), ("UPDATE", "pods/ephemeralcontainers"))
    ]
    bundle = b64encode(ca.cert_pem.bytes()).decode()
    hook = {
        "name": "inject.egress-proxy.internal",
        "clientConfig": {"url": f"https://{address}/inject", "caBundle": bundle},
        "rules": rules,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    hooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
    cluster.expect("POST", hooks, {"metadata": {"name": "inject"}, "webhooks": [hook]})

    def injects():
        spec, warnings = admit(cluster)
        return "env" in spec["containers"][0] and not warnings

    wait_for(injects, "the webhook, and the trust ConfigMap")
    return cluster


def admit(cluster, annotations=None, **spec):
    """The Pod's spec after a dry run, and the warnings."""
    manifest = of_a_job(pod("app/web", annotations, **spec))
    with closing(cluster.open("POST", f"{PODS}?dryRun=All", manifest)) as opened:
        answer = json.load(reply := opened.getresponse())
        assert reply.status == 201, answer
        return answer["spec"], reply.getheader("Warning", "")


def container(name="app", *env):
    return {"name": name, "image": "app", "env": list(env)}


def variables(container):
    return {each["name"]: each.get("value") for each in container.get("env", ())}


def java(cluster, *env, annotations=None):
    """Java's entries and the warnings. A second call, as after another webhook, must change nothing."""
    spec, warnings = admit(cluster, annotations, containers=[container("app", *env)])
    assert admit(cluster, annotations, **spec)[0] == spec
    return [each for each in spec["containers"][0]["env"] if "JAVA" in each["name"]], warnings


def options(value):
    return {"name": JAVA, "value": value}


@pytest.mark.parametrize(
    "own", ["-javaagent:/a.jar", "$(OPTIONS)", "-Djavax.net.ssl.trustStorePassword=a", ""]
)
def test_our_trust_store_goes_before_the_pods_own_java_options(cluster, own):
    assert java(cluster, options(own)) == ([options(f"{OURS} {own}".strip())], "")


def test_java_options_that_cannot_be_seen_are_not_replaced(cluster):
    """Such as the image's. tests/cluster runs Java with those of `envFrom`."""
    assert java(cluster) == ([{"name": LAUNCHER, "value": OURS}], "")


@pytest.mark.parametrize("side", ["false", "true"])
@pytest.mark.parametrize("inherits", [[], [{"configMapRef": {"name": "a"}}, {"secretRef": {"name": "b"}}]])
def test_a_bare_pod_can_be_applied_again(cluster, side, inherits):
    source = {"configMapKeyRef": {"name": "a", "key": "b"}}
    own = options("-Xmx1g"), {"name": "NO_PROXY", "value": "a"}, {"name": "https_proxy", "valueFrom": source}
    containers = [container("app", *own, {"name": "LAST", "value": "a"}) | {"envFrom": inherits}]
    name = f"app/applied-{side}-{len(inherits)}"
    manifest = pod(name, {"proxy-env": "true", "links": "pay"}, containers=containers)
    flags = f"--kubeconfig={cluster.kubeconfig}", f"--cache-dir={cluster.folder}/cache"
    for _ in range(2):
        output(run("kubectl", *flags, "apply", f"--server-side={side}", "-f-", given=manifest))
    assert OURS in str(cluster.get(manifest)["spec"]["containers"][0]["env"])


def test_a_later_webhook_may_add_to_our_java_options_or_hide_them(cluster):
    assert java(cluster, added := options(f"{OURS} -Xmx1g")) == ([added], "")
    assert java(cluster, options(OURS), options("-Xmx1g"))[0] == [options(OURS), added]


@pytest.mark.parametrize("optional", [False, True])
def test_java_options_from_a_config_map_are_referred_to(cluster, optional):
    source = {"configMapKeyRef": {"name": "java", "key": "options", "optional": optional}}
    assert java(cluster, {"name": JAVA, "valueFrom": source})[0] == [
        *[{"name": f"OWN_{JAVA}"}] * optional,
        {"name": f"OWN_{JAVA}", "valueFrom": source},
        options(f"{OURS} $(OWN_{JAVA})"),
    ]


@pytest.mark.parametrize("before", ["", f"{OURS} "])
def test_a_trust_store_of_the_pods_own_stands_with_a_warning(cluster, before):
    entries, warnings = java(cluster, own := options(f"{before}-Djavax.net.ssl.trustStore=/mine.jks"))
    assert (entries, "names its own trust store" in warnings) == ([own], True)
    assert java(cluster, own, annotations={"skip-variables": JAVA}) == ([own], "")


def test_a_pod_can_skip_variables(cluster):
    every = variables(admit(cluster)[0]["containers"][0])
    spec, warnings = admit(cluster, {"skip-variables": f"curl_ca_bundle, {JAVA}"})
    skipped = every.keys() - variables(spec["containers"][0]).keys()
    assert (skipped, warnings) == ({"CURL_CA_BUNDLE", LAUNCHER}, "")
    assert java(cluster, own := options("-Xmx1g"), annotations={"skip-variables": JAVA})[0] == [own]
    assert "did you mean CURL_CA_BUNDLE?" in admit(cluster, {"skip-variables": "CURL_CA_BUNDEL"})[1]


def test_a_pod_can_skip_containers(cluster):
    given = {"initContainers": [container("setup")], "containers": [container(), container("agent")]}
    spec, warnings = admit(cluster, {"skip-containers": "setup, agent"}, **given)
    touched = [it["name"] for it in spec["initContainers"] + spec["containers"] if "egress-proxy" in str(it)]
    assert (touched, warnings) == (["app"], "")


def test_a_name_that_starts_with_a_digit_gives_variables_that_a_shell_can_read(cluster):
    spec, warnings = admit(cluster, {"links": "1pass", "wait-for-links": "true"})
    given = variables(spec["containers"][0])
    assert (given["_1PASS_SERVICE_HOST"], given["_1PASS_SERVICE_PORT"], warnings) == (
        "1pass.app.svc.cluster.local",
        "443",
        "",
    )


def debug(cluster, name, new):
    """Adds an ephemeral container, and returns it as stored."""
    stored = cluster.get(pod(f"app/{name}"))
    stored["spec"].setdefault("ephemeralContainers", []).append(container(new))
    stored = cluster.expect("PUT", f"{PODS}/{name}/ephemeralcontainers", stored)
    return stored["spec"]["ephemeralContainers"][-1]


def test_an_ephemeral_container_gets_what_the_others_have(cluster):
    created = cluster.create(pod("app/live", {"links": "pay, vault", "skip-variables": "CURL_CA_BUNDLE"}))
    added, [app] = debug(cluster, "live", "debugger"), created["spec"]["containers"]
    assert added["env"] == app["env"]
    assert added["volumeMounts"] == [it for it in app["volumeMounts"] if it["name"] == "egress-proxy-trust"]


def test_only_the_new_ephemeral_container_changes_and_no_annotation_refuses_it(cluster):
    created = cluster.create(pod("app/edited", {"skip-containers": "first"}))
    assert "env" not in debug(cluster, "edited", "first")
    edits = {"skip-containers": None, "links": "vault, absent", "wait-for-links": "true", "proxy-env": "?"}
    cluster.patch(created, {"metadata": {"annotations": {f"egress-proxy/{k}": v for k, v in edits.items()}}})
    # No hostAliases lead the real name to the ramp, and none can be added now.
    assert variables(debug(cluster, "edited", "second"))["VAULT_SERVICE_HOST"].startswith("vault.app.svc")


def test_a_pod_without_our_volume_can_still_be_debugged(cluster):
    assert "egress-proxy" not in str(debug(cluster, "older", "debugger"))
