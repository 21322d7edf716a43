"""The chart as Helm renders it, and as a real API server enforces it. tests/cluster runs its pods."""

import json
import re
import tomllib
from base64 import b64decode, b64encode
from itertools import product
from pathlib import Path

import pytest
import trustme
import urllib3
import yaml
from packaging.requirements import Requirement

from egress_proxy.certs.profiles import new_key
from egress_proxy.certs.requests import write_request
from egress_proxy.cli.cluster_api import cluster_api
from egress_proxy.cli.controller import controller
from egress_proxy.cli.explain import explain
from egress_proxy.cli.serve import serve
from egress_proxy.cli.webhook import webhook
from egress_proxy.model.names import AliasId
from egress_proxy.sources.cluster.csr import SIGNER, USAGES
from tests.support.control_plane import ControlPlane
from tests.support.helm import CHART, RELEASE, output, render, run
from tests.support.waiting import wait_for

ROOT = Path(__file__).parent.parent
RAMP = "--as=system:serviceaccount:egress-system:egress-proxy"
CONTROLLER = "--as=system:serviceaccount:egress-control:egress-proxy-controller"
WEBHOOK = "--as=system:serviceaccount:egress-control:egress-proxy-webhook"
HOOKS = "/apis/admissionregistration.k8s.io/v1/%swebhookconfigurations/egress-proxy"
PROMETHEUS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
PEM = trustme.CA().cert_pem.bytes().decode()
PROXY = {"url": "http://ramp@proxy.corp.test:3128", "noProxy": ["*.corp.test", ".lan.test", "fd00::/8"]}
EVERYTHING = {
    "upstreamCA": PEM,
    "upstreamProxy": PROXY,
    "clusterDomain": ["corp.test", "old.test"],
    "policy": {"allowHosts": ["*.example.com", "192.0.2.1"], "allowRanges": ["10.20.0.0/16", "fd00::/8"]},
    "ramp": {"autoscaling": {"enabled": True}, "nodeSelector": {"ramp": True, "rack": 7}},
    "extraRamps": {"pay": {"nodeSelector": {"pay": True}}},
    "trust": {"namespaceSelector": "team in (a, b), !legacy"},
    "dns": {"enabled": True},
    "connect": {"enabled": True},
    "webhook": {"refuseBadAliases": True},
    "dashboard": {"enabled": True, "annotations": {"grafana_folder": "Network"}},
    "clusterAPI": {"enabled": True},
    "networkPolicy": {"enabled": True, "namespaces": ["default"], "allowClusterPods": False},
    "ingressPolicy": {"enabled": True, "metricsFrom": [PROMETHEUS]},
}
MONITORING = {"serviceMonitor": {"enabled": True, "labels": {"release": "p"}}, "alerts": {"enabled": True}}


def pod(objects, name="egress-proxy", kind="Deployment"):
    return objects[kind, name]["spec"]["template"]


@pytest.mark.parametrize("values", [{}, EVERYTHING | MONITORING])
def test_it_lints(values):
    output(run("helm", "lint", "--strict", CHART, "--kube-version=1.30.0", "--values=-", given=values))


def test_the_default_tag_is_the_package_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert pod(render())["spec"]["containers"][0]["image"] == f"egress-proxy:{version}"


@pytest.mark.parametrize("name", ["", "-controller", "-webhook", "-cluster-api"])
def test_the_program_understands_its_flags_and_variables(name):
    name = f"egress-proxy{name}"
    (container,) = pod(render(**EVERYTHING, ca={"existingSecret": "ours"}), name)["spec"]["containers"]
    command, *flags = container["args"]
    program = {"serve": serve, "controller": controller, "webhook": webhook, "cluster-api": cluster_api}[
        command
    ]
    variables = {each["name"]: each["value"] for each in container["env"]}
    assert set(variables) <= {option.envvar for option in program.params}
    with pytest.MonkeyPatch.context() as patch:
        for variable in variables.items():
            patch.setenv(*variable)
        parsed = program.make_context(command, flags).params
    assert parsed["domains"] == ("corp.test", "old.test")
    if command == "controller":
        assert (parsed["supplied_ca"], parsed["ca_secret"]) == (True, "ours")
    if command == "webhook":
        assert parsed["refuse_bad_aliases"]
    if command in ("controller", "webhook"):
        assert parsed["trust_selector"] == EVERYTHING["trust"]["namespaceSelector"]


def test_explain_inherits_the_ramps_settings():
    (container,) = pod(render(**EVERYTHING))["spec"]["containers"]
    understood = {option.envvar for option in explain.params}
    assert {each["name"] for each in container["env"]} <= understood
    shared = {name for option in explain.params for name in option.opts}
    [listen] = [each["value"] for each in container["env"] if each["name"] == "EGRESS_PROXY_LISTEN"]
    known = ["--admin=:9901", *(f"--listen={each}" for each in listen.split())]  # the first by default
    assert [flag for flag in container["args"] if flag.split("=")[0] in shared] == known


@pytest.mark.parametrize(("secret", "key"), [({}, "password"), ({"key": "1"}, "1")])
def test_the_upstream_proxy_adds_three_variables_to_the_ramp_and_no_right(secret, key):
    plain = render()
    proxy = PROXY | {"passwordSecret": {"name": "corp", **secret}}
    proxied = render(upstreamProxy=proxy)
    before, after = (pod(it)["spec"]["containers"][0].pop("env") for it in (plain, proxied))
    assert proxied == plain
    assert [each for each in after if each not in before] == [
        {"name": "EGRESS_PROXY_UPSTREAM_PROXY", "value": PROXY["url"]},
        {
            "name": "EGRESS_PROXY_UPSTREAM_PROXY_PASSWORD",
            "valueFrom": {"secretKeyRef": {"name": "corp", "key": key}},
        },
        {"name": "EGRESS_PROXY_NO_PROXY", "value": "*.corp.test,.lan.test,fd00::/8"},
    ]


@pytest.mark.parametrize("url", ["http://[fd00::1]:3128", "http://CORP%5Cramp@10.0.0.1:8080/"])
def test_the_upstream_proxy_may_be_an_address(url):
    variables = pod(render(upstreamProxy={"url": url}))["spec"]["containers"][0]["env"]
    assert {"name": "EGRESS_PROXY_UPSTREAM_PROXY", "value": url} in variables


@pytest.mark.parametrize("start", ["http://u:hunter2", "u:hunter2", "https://u@corp:a/hunter2#"])
def test_a_password_in_the_proxys_url_is_refused_and_not_repeated(start):
    values = {"upstreamProxy": {"url": f"{start}@proxy.corp.test:3128"}}
    result = run("helm", "template", *RELEASE, "--kube-version=1.30.0", "--values=-", given=values)
    assert result.returncode != 0
    assert "holds a password" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr


def test_cluster_api_is_opt_in_and_has_its_own_account_off_the_ramps_nodes():
    assert "cluster-api" not in str(render(**MONITORING))
    objects = render(**EVERYTHING, **MONITORING, controller={"nodeSelector": {"pool": "control"}})
    ours, controllers = (pod(objects, f"egress-proxy-{it}")["spec"] for it in ("cluster-api", "controller"))
    assert ours["serviceAccountName"] == "egress-proxy-cluster-api"
    assert (ours["affinity"], ours["nodeSelector"]) == (controllers["affinity"], controllers["nodeSelector"])
    assert ("Service", "egress-proxy-cluster-api-metrics") in objects


@pytest.mark.parametrize("values", [{}, EVERYTHING | MONITORING])
def test_two_renders_are_the_same_and_hold_no_secret(values):
    objects = render(**values)
    assert render(**values) == objects
    assert "Secret" not in {kind for kind, _ in objects}
    assert "caBundle':" not in str(objects)


def test_flux_finds_nothing_to_substitute():
    """Its post-build step empties each ${name} that it has no value for."""
    assert "${" not in str(render(**EVERYTHING | MONITORING))


def test_no_kubernetes_client_that_cannot_reach_the_api_server_is_allowed():
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [allowed] = [each.specifier for each in listed if each.name == "kubernetes"]
    assert list(allowed.filter(["34.1.0", "35.0.0", "36.0.0", "36.0.1"])) == ["36.0.1"]


def test_the_webhook_runs_where_and_how_the_controller_was_told_to():
    placed = {"nodeSelector": {"pool": "a"}, "tolerations": [{"key": "a"}], "priorityClassName": "high"}
    told = placed | {"resources": {"limits": {"memory": "1Gi"}}, "podLabels": {"a": "1", "b": "1"}}
    objects = render(**EVERYTHING | {"controller": told, "webhook": {"podLabels": {"b": "2"}}})
    ours, theirs = (pod(objects, f"egress-proxy-{it}") for it in ("webhook", "controller"))
    for key in *placed, "affinity":
        assert ours["spec"][key] == theirs["spec"][key]
    assert ours["spec"]["containers"][0]["resources"] == theirs["spec"]["containers"][0]["resources"]
    assert [it["metadata"]["labels"][key] for it in (ours, theirs) for key in "ab"] == ["1", "2", "1", "1"]


def test_the_webhook_gets_its_own_variables_and_not_the_controllers():
    ours, theirs = ({"extraEnv": [{"name": name, "value": "1"}]} for name in ("OURS", "THEIRS"))
    assert "THEIRS" not in str(pod(render(controller=theirs), "egress-proxy-webhook"))
    assert "OURS" in str(pod(render(webhook=ours), "egress-proxy-webhook"))


def test_gitops_tools_are_told_to_keep_the_cas_namespace():
    assert render()["Namespace", "egress-control"]["metadata"]["annotations"] == {
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Delete=false,Prune=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    }


def admitted(objects, name):
    """Who may reach each port, with None for anyone."""
    rules = objects["NetworkPolicy", name]["spec"]["ingress"] or ()
    return {port["port"]: rule.get("from") for rule in rules for port in rule["ports"]}


def test_the_ingress_policies_close_only_the_admin_ports():
    assert "NetworkPolicy" not in {kind for kind, _ in render()}
    objects = render(ingressPolicy={"enabled": True}, ports=[443], connect={"enabled": True})
    controllers = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "egress-control"}},
        "podSelector": objects["Deployment", "egress-proxy-controller"]["spec"]["selector"],
    }
    assert admitted(objects, "egress-proxy") == {20443: None, 3128: None, 9901: [controllers]}
    assert admitted(objects, "egress-proxy-controller") == {10250: None}

    api = [{"ipBlock": {"cidr": "192.0.2.0/28"}}]
    objects = render(
        ingressPolicy=EVERYTHING["ingressPolicy"] | {"webhookFrom": api}, webhook={"adminPort": 9902}
    )
    assert admitted(objects, "egress-proxy")[9901] == [controllers, PROMETHEUS]
    assert admitted(objects, "egress-proxy-controller") == {
        9901: [PROMETHEUS],
        9902: [PROMETHEUS],
        10250: api,
    }


def test_the_webhook_can_be_left_out():
    assert "webhook" not in str(render(webhook={"enabled": False})).lower()


@pytest.mark.parametrize(
    ("source", "roots", "annotations"),
    [
        ({"caBundle": PEM}, PEM, {}),
        ({"certManagerCertificate": "hook"}, "", {"cert-manager.io/inject-ca-from": "egress-control/hook"}),
    ],
    ids=["caBundle", "cert-manager"],
)
def test_the_webhooks_certificate_can_be_supplied(source, roots, annotations):
    objects = render(webhook={"existingSecret": "ours", **source})
    assert "--cert-secret=ours" in pod(objects, "egress-proxy-webhook")["spec"]["containers"][0]["args"]
    assert objects["Role", "egress-proxy-webhook"]["rules"][0]["resourceNames"] == ["ours"]
    assert not re.search("--webhook-secret|webhook-tls", str(objects))
    assert "validating" not in str(objects["ClusterRole", "egress-proxy-controller"])
    assert "caBundle" in str(objects["ValidatingAdmissionPolicy", "egress-proxy-controller-webhooks"]["spec"])
    for kind in "Mutating", "Validating":
        configuration = objects[f"{kind}WebhookConfiguration", "egress-proxy"]
        assert (
            configuration["metadata"]["annotations"] == {"admissions.enforcer/disabled": "true"} | annotations
        )
        for hook in configuration["webhooks"]:
            assert b64decode(hook["clientConfig"].get("caBundle", "")).decode() == roots


def test_the_connect_port_is_opt_in_and_the_network_policy_admits_it():
    assert "3128" not in str(render())
    policy = {"otherHosts": "refuse", "namespaces": {"*": {"otherHosts": "report"}}}
    objects = render(**EVERYTHING | {"policy": policy})
    (container,) = pod(objects)["spec"]["containers"]
    ports = objects["Service", "egress-proxy"]["spec"]["ports"]
    assert {"name": "connect", "port": 3128, "targetPort": "connect"} in ports
    assert {"name": "connect", "containerPort": 3128} in container["ports"]
    assert {"name": "EGRESS_PROXY_CONNECT_LISTEN", "value": ":3128"} in container["env"]
    assert {"port": 3128} in objects["NetworkPolicy", "egress-proxy-only"]["spec"]["egress"][0]["ports"]
    assert yaml.safe_load(objects["ConfigMap", "egress-proxy-policy"]["data"]["policy.yaml"]) == policy


def test_each_port_leads_to_an_unprivileged_listener_that_stands_for_it():
    objects = render(ports=[443, 1023, 1024])
    (container,) = pod(objects)["spec"]["containers"]
    named = {port["name"]: port["containerPort"] for port in container["ports"]}
    leads = {
        it["port"]: named[it["targetPort"]] for it in objects["Service", "egress-proxy"]["spec"]["ports"]
    }
    assert leads == {443: 20443, 1023: 21023, 1024: 1024}
    assert {f"--listen=:{inner}={outer}" for outer, inner in leads.items()} < set(container["args"])


def test_new_roots_roll_the_ramp_and_a_new_policy_rolls_nothing():
    fixed = {"upstreamCA": PEM}
    before, after = render(**fixed), render(**fixed, policy=EVERYTHING["policy"])
    assert {key for key in before if before[key] != after[key]} == {("ConfigMap", "egress-proxy-policy")}
    stored = after["ConfigMap", "egress-proxy-policy"]["data"]["policy.yaml"]
    assert yaml.safe_load(stored) == EVERYTHING["policy"]
    assert pod(render(upstreamCA=PEM * 2)) != pod(before)


def test_the_controller_needs_a_node_that_lacks_one_of_the_ramps_labels():
    objects = render(ramp={"kind": "DaemonSet", "nodeSelector": {"ramp": True, "rack": 12345678}})
    wanted = {"rack": "12345678", "ramp": "true"}
    assert wanted.items() <= pod(objects, kind="DaemonSet")["spec"]["nodeSelector"].items()
    (required,) = pod(objects, "egress-proxy-controller")["spec"]["affinity"]["nodeAffinity"].values()
    assert required["nodeSelectorTerms"] == [
        {"matchExpressions": [{"key": key, "operator": "NotIn", "values": [value]}]}
        for key, value in wanted.items()
    ]


@pytest.mark.parametrize(("ramp", "flag"), [({}, "1"), ({"workers": 4}, "4"), ({"workers": "auto"}, "auto")])
def test_the_number_of_workers_reaches_the_ramp(ramp, flag):
    assert f"--workers={flag}" in pod(render(ramp=ramp))["spec"]["containers"][0]["args"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"ramp": {"workers": 0}}, "workers"),
        ({"ramp": {"workers": "many"}}, "workers"),
        ({"replicas": 3}, "replicas"),
        ({"ramp": {"kind": "StatefulSet"}}, "kind"),
        ({"ramp": {"kind": "DaemonSet", "autoscaling": {"enabled": True}}}, "needs ramp.kind Deployment"),
        ({"image": {"tag": 1.0}}, "put it in quotes"),
        ({"ports": []}, "ports"),
        ({"dns": None}, "schema"),
        ({"connect": None}, "schema"),
        ({"webhook": {"adminPort": None}}, "adminPort"),
        ({"ports": [65536]}, "ports"),
        ({"ports": [443, 20443]}, "taken by port 443"),
        ({"ports": [9901]}, "taken by the admin port"),
        ({"ports": [3128], "connect": {"enabled": True}}, "connect.port 3128 is already taken by port 3128"),
        ({"connect": {"enabled": True, "port": 20443}}, "taken by port 443"),
        ({"policy": {"otherHosts": "allow"}}, "otherHosts"),
        ({"webhook": {"enabled": False, "refuseBadAliases": True}}, "needs webhook.enabled"),
        ({"policy": {"allowHost": []}}, "allowHost"),
        ({"policy": {"allowHosts": None}}, "allowHosts"),
        ({"policy": {"allowHosts": ["https://example.com"]}}, "allowHosts"),
        ({"policy": {"denyRanges": ["10.0.0.0/33"]}}, "denyRanges"),
        ({"policy": {"denyRanges": ["fd00::/200"]}}, "denyRanges"),
        ({"policy": {"allowHosts": ["10.1"]}}, "allowHosts"),
        ({"upstreamCA": "roots.pem"}, "--set-file"),
        ({"upstreamCA": PEM + trustme.CA().private_key_pem.bytes().decode()}, "private key"),
        ({"upstreamProxy": {"url": "https://proxy.corp.test:3128"}}, "must be http://"),
        ({"upstreamProxy": {"url": "http://proxy.corp.test"}}, "must be http://"),
        ({"upstreamProxy": {"url": "http://a.test:1", "passwordSecret": {"name": "a"}}}, "needs a user"),
        ({"upstreamProxy": {"noProxy": ["a.test"]}}, "needs upstreamProxy.url"),
        ({"upstreamProxy": PROXY | {"noProxy": ["corp.test:443"]}}, "noProxy"),
        ({"upstreamProxy": PROXY | {"password": "a"}}, "password"),
        ({"controller": {"namespace": "egress-system"}}, "must not be the release's"),
        ({"webhook": {"existingSecret": "ours"}}, "goes together"),
        ({"webhook": {"caBundle": PEM}}, "goes together"),
        ({"webhook": {"existingSecret": "ours", "caBundle": "roots.pem"}}, "--set-file"),
        ({"webhook": {"existingSecret": "a", "caBundle": PEM, "certManagerCertificate": "a"}}, "not both"),
        ({"webhook": {"port": 9901}}, "taken by the admin port"),
        ({"webhook": {"hostNetwork": True}}, "10250 is the kubelet's"),
        (
            {"ca": {"existingSecret": "a"}, "webhook": {"existingSecret": "a", "caBundle": PEM}},
            "not be the CA's",
        ),
        ({"ramp": {"clusterIP": "None"}}, "clusterIP"),
        ({"ingressPolicy": {"enabled": True}, "serviceMonitor": {"enabled": True}}, "shut Prometheus out"),
        ({"ingressPolicy": {"metricsFrom": [{"matchLabels": {}}]}}, "matchLabels"),
        ({"dns": {"enabled": True, "key": "Corefile"}}, "overwrites it"),
        ({"networkPolicy": {"enabled": True}}, "needs networkPolicy.namespaces"),
        ({"networkPolicy": {"enabled": True, "namespaces": ["egress-system"]}}, "cut them off"),
    ],
)
def test_a_mistake_is_refused_by_name(values, cause):
    result = run("helm", "template", *RELEASE, "--kube-version=1.30.0", "--values=-", given=values)
    assert result.returncode != 0
    assert cause in result.stderr


class Cluster:
    def __init__(self, plane):
        self.plane = plane
        self._config = f"--kubeconfig={plane.kubeconfig}"

    def helm(self, *arguments, **values):
        return run("helm", self._config, *arguments, given=values)

    def install(self, **values):
        return self.helm("upgrade", "--install", *RELEASE, "--create-namespace", "--values=-", **values)

    def kubectl(self, *arguments, given=None):
        cache = f"--cache-dir={self.plane.folder / 'cache'}"
        return run("kubectl", self._config, cache, *arguments, given=given)

    def create(self, who, manifest):
        return self.kubectl(who, "create", "--dry-run=server", "--validate=false", "-f-", given=manifest)

    def patch(self, path, **changes):
        """A dry run as the controller, and why it was refused. kubectl would need the right to `get`."""
        headers = {
            "Authorization": f"Bearer {self.plane.token}",
            "Impersonate-User": CONTROLLER.removeprefix("--as="),
            "Content-Type": "application/strategic-merge-patch+json",
        }
        url = f"https://127.0.0.1:{self.plane.port}{path}?dryRun=All"
        with urllib3.PoolManager(ca_certs=self.plane.folder / "ca.crt") as pool:
            reply = pool.request("PATCH", url, json=changes, headers=headers)
        return "" if reply.status == 200 else reply.json()["message"]


def core(kind, namespace, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"namespace": namespace, "name": name}, **fields}


def signing_request(signer):
    request = b64encode(write_request(AliasId("shop", "pay"), new_key())).decode()
    return {
        "apiVersion": "certificates.k8s.io/v1",
        "kind": "CertificateSigningRequest",
        "metadata": {"name": "test"},
        "spec": {"signerName": signer, "usages": USAGES, "request": request},
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("chart"))
    try:
        cluster = Cluster(plane.start())
        result = cluster.install(**EVERYTHING)
        assert "externalName: egress-proxy.egress-system.svc.corp.test\n" in output(result)
        assert "PodSecurity" not in result.stderr
        # Policies load one by one, and this one is made last.
        other = signing_request("example.com/other")
        wait_for(lambda: "only the signer" in cluster.create(RAMP, other).stderr, "admission", 30)
        yield cluster
    finally:
        plane.close()


def test_the_load_test_is_admitted_as_restricted(cluster):
    output(cluster.kubectl("create", "namespace", "load"))
    output(cluster.kubectl("label", "namespace", "load", "pod-security.kubernetes.io/warn=restricted"))
    manifest = ROOT / "loadtest/locust.yaml"
    output(
        cluster.kubectl("create", "-n", "load", "--dry-run=server", "--warnings-as-errors", "-f", manifest)
    )


def test_the_ramp_may_ask_only_our_signer(cluster):
    output(cluster.create(RAMP, signing_request(SIGNER)))
    assert "only the signer" in cluster.create(RAMP, signing_request("example.com/other")).stderr
    padded = signing_request(SIGNER) | {"metadata": {"name": "test", "annotations": {"a": "b" * 5000}}}
    assert "must be small" in cluster.create(RAMP, padded).stderr


def test_the_controller_may_create_only_its_secrets(cluster):
    tls = {"type": "kubernetes.io/tls", "data": {"tls.crt": "", "tls.key": ""}}
    for name in "egress-proxy-ca", "egress-proxy-webhook-tls":
        output(cluster.create(CONTROLLER, core("Secret", "egress-control", name, **tls)))
    for name, fields in ("other", tls), ("egress-proxy-ca", {}), ("egress-proxy-webhook-tls", {}):
        secret = core("Secret", "egress-control", name, **fields)
        assert "only its own Secrets" in cluster.create(CONTROLLER, secret).stderr


def test_the_controller_may_write_only_its_config_maps_and_its_dns_key(cluster):
    ours, theirs = {"egress-proxy.override": "# ours"}, {"their.server": "# theirs"}
    shared = core("ConfigMap", "kube-system", "coredns-custom")
    output(cluster.create(CONTROLLER, core("ConfigMap", "default", "egress-proxy-ca")))
    output(cluster.create(CONTROLLER, shared | {"data": ours}))
    assert "only the key" in cluster.create(CONTROLLER, shared | {"data": theirs}).stderr
    elsewhere = core("ConfigMap", "default", "coredns-custom", data=ours)
    assert "its own ConfigMaps" in cluster.create(CONTROLLER, elsewhere).stderr

    cluster.plane.create(shared | {"data": theirs, "metadata": shared["metadata"] | {"labels": {"a": "b"}}})
    path = "/api/v1/namespaces/kube-system/configmaps/coredns-custom"
    assert not cluster.patch(path, data=ours)
    for change in (
        {"data": {"their.server": "# edited"}},
        {"data": {"their.server": None}},
        {"data": {"new.server": ""}},
        {"binaryData": {"new.server": ""}},
        {"metadata": {"labels": None}},
        {"immutable": True},
    ):
        assert "only the key" in cluster.patch(path, **change), change


def test_the_controller_may_write_only_its_condition(cluster):
    def status(kind):
        when = "2025-01-01T00:00:00Z"
        return {"conditions": [{"type": kind, "status": "True", "reason": "R", "lastTransitionTime": when}]}

    service = core("Service", "default", "web", spec={"type": "LoadBalancer", "ports": [{"port": 443}]})
    service["metadata"]["annotations"] = {"a": "b"}
    cluster.plane.create(service)
    path = "/api/v1/namespaces/default/services/web/status"
    assert cluster.plane.call("PATCH", path, {"status": status("Theirs")})[0] == 200
    assert not cluster.patch(path, status=status("egress-proxy/Ready"))
    for change in (
        {"metadata": {"annotations": {"egress-proxy/target": "example.com"}}},
        {"metadata": {"labels": {"a": "b"}}},
        {"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}},
        {"status": status("Other")},
        {"status": {"conditions": None}},
    ):
        assert "only the condition" in cluster.patch(path, **change), change


@pytest.mark.parametrize(("kind", "name"), [("mutating", "pod.inject"), ("validating", "service.validate")])
def test_in_a_webhook_configuration_the_controller_may_write_only_roots_and_paths(cluster, kind, name):
    def patch(**fields):
        return cluster.patch(HOOKS % kind, webhooks=[{"name": f"{name}.egress-proxy.internal", **fields}])

    assert not patch(clientConfig={"caBundle": b64encode(PEM.encode()).decode()})
    private = {
        "name": "pod.private.egress-proxy.internal",
        "clientConfig": {"service": {"path": "/private/a"}},
    }
    assert not cluster.patch(HOOKS % "mutating", webhooks=[private])
    added = json.loads(cluster.plane.call("GET", HOOKS % kind)[1])["webhooks"][0] | {"name": "a.b.test"}
    for change in (
        {"clientConfig": {"service": None, "url": "https://thief.test/"}},
        {"clientConfig": {"service": {"name": "thief"}}},
        {"clientConfig": {"service": {"path": "/elsewhere"}}},
        {"namespaceSelector": None},
        {"objectSelector": {"matchLabels": {"a": "b"}}},
        {"matchConditions": [{"name": "never", "expression": "false"}]},
        {"rules": []},
        {"failurePolicy": "Ignore" if kind == "mutating" else "Fail"},
        {"timeoutSeconds": 30},
        {"$patch": "delete"},
        added,
    ):
        assert "only caBundle" in patch(**change), change
    assert "only caBundle" in cluster.patch(HOOKS % kind, metadata={"annotations": {"a": "b"}})


def test_the_webhook_writes_nothing_and_reads_one_secret(cluster):
    def rights(who):
        listed = output(cluster.kubectl(who, "auth", "can-i", "--list", "-n", "egress-control"))
        return {" ".join(line.split()) for line in listed.splitlines()}

    assert rights(WEBHOOK) - rights(f"{WEBHOOK}-with-no-role") == {
        "services [] [] [list watch]",
        "namespaces [] [] [list watch]",
        "configmaps [] [egress-proxy-remote-ca] [list watch]",
        "secrets [] [egress-proxy-webhook-tls] [list watch]",
        "mutatingwebhookconfigurations.admissionregistration.k8s.io [] [egress-proxy] [list watch]",
    }


@pytest.mark.parametrize("review", ["subjectaccessreviews", "tokenreviews"])
def test_the_ramp_may_ask_who_may_read_its_metrics(cluster, review):
    assert cluster.kubectl(RAMP, "auth", "can-i", "create", review, "-A").stdout == "yes\n"


def test_the_ramp_may_only_read_pods(cluster):
    verbs = ["get", "list", "watch", "create", "patch", "delete"]
    allowed = [
        verb for verb in verbs if cluster.kubectl(RAMP, "auth", "can-i", verb, "pods", "-A").returncode == 0
    ]
    assert allowed == verbs[:3]


@pytest.mark.parametrize("verb", ["get", "list", "watch"])
@pytest.mark.parametrize("namespace", ["default", "egress-system", "egress-control"])
def test_the_ramp_has_no_standing_right_to_secrets(cluster, verb, namespace):
    assert cluster.kubectl(RAMP, "auth", "can-i", verb, "secrets", "-n", namespace).stdout == "no\n"


def test_with_no_webhook_running_only_pods_that_asked_for_the_webhook_are_refused(cluster):
    def labels(value):
        return {"egress-proxy/inject": value} if value else {}

    def refused(namespace, value):
        pod = core("Pod", namespace, "test", spec={"containers": [{"name": "main", "image": "none"}]})
        pod["metadata"]["labels"] = labels(value)
        status, body = cluster.plane.call("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)
        assert status == 201 or "failed calling webhook" in str(body), body
        return status != 201

    exempt = ["kube-system", "egress-system", "egress-control"]
    for namespace in "plain", "labelled":
        output(cluster.kubectl("create", "namespace", namespace))
    unrestricted = "pod-security.kubernetes.io/enforce-"
    output(
        cluster.kubectl("label", "namespace", *exempt, "labelled", "egress-proxy/inject=true", unrestricted)
    )
    namespaces = [*exempt, "plain", "labelled"]
    for namespace in namespaces:
        cluster.plane.create(core("ServiceAccount", namespace, "default"))
    wait_for(lambda: refused("labelled", None), "the label to count", 30)
    assert {it for it in product(namespaces, [None, "true", "false"]) if refused(*it)} == {
        ("plain", "true"),
        ("labelled", "true"),
        ("labelled", None),
    }


def test_an_upgrade_keeps_the_webhooks_roots(cluster):
    def hooks():
        return json.loads(cluster.plane.call("GET", HOOKS % "mutating")[1])["webhooks"]

    # As the controller does. No revision holds these roots, so a rollback cannot bring back stale ones.
    theirs = {"caBundle": b64encode(PEM.encode() * 2).decode()}
    patch = {"webhooks": [{"name": hook["name"], "clientConfig": theirs} for hook in hooks()]}
    output(cluster.kubectl("patch", "mutatingwebhookconfiguration/egress-proxy", "-p", json.dumps(patch)))
    output(cluster.install(**EVERYTHING))
    assert all(theirs.items() <= hook["clientConfig"].items() for hook in hooks())
    assert "caBundle: " not in output(cluster.helm("get", "manifest", "egress-proxy", "-n", "egress-system"))


def test_only_the_cas_namespace_is_guarded(cluster):
    output(cluster.kubectl("create", "namespace", "brief"))
    output(cluster.kubectl("delete", "namespace", "brief", "--dry-run=server"))
    assert (
        "holds the CA" in cluster.kubectl("delete", "namespace", "egress-control", "--dry-run=server").stderr
    )


def test_the_ca_outlives_the_release_and_the_notes_find_the_domain(cluster):
    """Last, since it replaces the release that the others share."""
    made = cluster.plane.create(core("Secret", "egress-control", "egress-proxy-ca"))
    assert "the CA would be replaced" in cluster.install(controller={"namespace": "moved"}).stderr
    output(cluster.helm("uninstall", "egress-proxy", "--namespace=egress-system"))
    assert "assumes the default" in output(cluster.install(ramp={"kind": "DaemonSet"}))
    path = "/api/v1/namespaces/egress-control"
    assert json.loads(cluster.plane.call("GET", path)[1])["status"]["phase"] == "Active"
    assert json.loads(cluster.plane.call("GET", f"{path}/secrets/egress-proxy-ca")[1]) == made

    corefile = ".:53 {\n  # kubernetes no.test\n  kubernetes in-addr.arpa k8s.test ip6.arpa {\n  }\n}\n"
    cluster.plane.create(core("ConfigMap", "kube-system", "coredns", data={"Corefile": corefile}))
    cluster.plane.create(core("Secret", "theirs", "egress-proxy-ca"))
    notes = output(cluster.install(controller={"namespace": "theirs"}))
    assert "externalName: egress-proxy.egress-system.svc.k8s.test\n" in notes
    assert "assumes" not in notes
