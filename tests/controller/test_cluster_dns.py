"""The snippet and the status, where a real CoreDNS serves the API server's Services."""

import re
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import trio

from egress_proxy.connection.upstream.resolve import Resolver
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import Endpoint
from egress_proxy.model.routing.route import Wire
from egress_proxy.ramp.explain.steps import Question
from egress_proxy.ramp.explain.way_in import dns_step
from egress_proxy.sources.cluster.services import digest_service
from tests.support.coredns import CoreDns
from tests.support.services import RAMP, core, reencrypt, service
from tests.support.tenants import pod
from tests.support.waiting import wait_for

DOMAIN = "svc.cluster.local"
REMOTE, AT_RAMP = ["127.0.0.77"], ["127.96.0.10"]
OUTSIDE = {"remote.test": REMOTE[0], "real.remote.test": REMOTE[0]}
REAL_NAME = f"rewrite stop {{\nname regex ^real[.]remote[.]test[.]$ {RAMP}.\nanswer auto\n}}\n"
SNIPPET = core("ConfigMap", "kube-system/coredns-custom")
RAMP_SERVICE = core("Service", "egress-system/egress-proxy")


@pytest.fixture(scope="module")
def cluster(api_server):
    cluster = api_server
    cluster.namespace("egress-control")
    cluster.create(RAMP_SERVICE | {"spec": {"clusterIP": AT_RAMP[0], "ports": [{"port": 443}]}})
    for manifest in (
        reencrypt("shop/pay", allow_namespaces="bank"),
        service("shop/real", target="real.remote.test"),
        service("shop/plain"),
        service("bank/import", None, f"pay.shop.{DOMAIN}"),
        service("bank/twice", None, f"import.bank.{DOMAIN}"),
        service("bank/plain", None, f"plain.shop.{DOMAIN}"),
    ):
        cluster.create(manifest)
    return cluster


@pytest.fixture(scope="module")
def snippet(lab, cluster):
    with lab.control(cluster, "--dns-configmap=kube-system/coredns-custom"):
        return wait_for(lambda: cluster.get(SNIPPET), "the snippet")["data"]["egress-proxy.override"]


@pytest.fixture
def coredns(cluster, tmp_path_factory):
    """With `autopath`, it takes this machine for a Pod in that namespace."""

    def start(rules, autopath=None):
        plugins = f"kubernetes cluster.local {{\nkubeconfig {cluster.kubeconfig} test\npods verified\n}}\n"
        if autopath:
            stack.callback(cluster.delete, cluster.run(pod(f"{autopath}/caller"), "127.0.0.1"))
            plugins += "autopath @kubernetes"
        server = stack.enter_context(CoreDns(tmp_path_factory.mktemp("dns"), rules, OUTSIDE, plugins))
        probe = f"egress-proxy.egress-system.{autopath}.{DOMAIN}" if autopath else RAMP
        wait_for(lambda: server.resolve(probe), "CoreDNS to list the cluster")
        return server

    with ExitStack() as stack:
        yield start


def from_pod(server, name, namespace="bank"):
    """Walks a Pod's search list."""
    search = [f"{name}.{each}" for each in (f"{namespace}.{DOMAIN}", DOMAIN, "cluster.local")]
    return next(filter(None, map(server.resolve, [*search, name])), [])


@contextmanager
def statuses(lab, cluster, server):
    """Waits for an alias's message to match, under a controller that asks `server`."""

    def says(name, pattern):
        def message():
            found = cluster.get(core("Service", name))["status"].get("conditions", ())
            return any(re.search(pattern, each["message"]) for each in found)

        wait_for(message, f"{name} to say {pattern}")

    with lab.control(cluster, f"--resolver=127.0.0.1:{server.port}"):
        yield says


def test_an_unannotated_import_is_steered_if_what_it_imports_is(cluster, coredns, snippet):
    server = coredns(snippet)
    for name in "pay.shop", "import", "twice", "pay.shop.svc", f"pay.shop.{DOMAIN}":
        assert from_pod(server, name) == AT_RAMP, name
    assert from_pod(server, "plain") == REMOTE
    assert "conditions" not in cluster.get(core("Service", "bank/import"))["status"]


def test_under_autopath_each_long_name_is_steered(coredns, snippet):
    server = coredns(snippet, autopath="bank")
    for name in "import", "pay.shop.svc", f"pay.shop.{DOMAIN}", "import.bank.svc":
        assert from_pod(server, name) == AT_RAMP, name
    assert [from_pod(server, name) for name in ("pay.shop", "plain.shop.svc")] == [REMOTE] * 2


def test_no_alias_takes_the_name_of_a_pod_behind_a_headless_service(tmp_path, snippet):
    with CoreDns(tmp_path, snippet, {RAMP: AT_RAMP[0], f"pay.shop.bank.{DOMAIN}": "127.0.0.8"}) as server:
        assert server.addresses(f"pay.shop.bank.{DOMAIN}") == ["127.0.0.8"]


def test_under_autopath_the_status_names_what_goes_round(lab, cluster, coredns, snippet):
    with statuses(lab, cluster, coredns(snippet, autopath="egress-control")) as says:
        says("shop/pay", "autopath leads pay.shop round the ramp, so call pay.shop.svc")


@pytest.mark.parametrize("way", ["autopath", "node cache"])
def test_a_rule_for_a_real_name_counts_only_where_pods_see_it(lab, cluster, coredns, tmp_path, snippet, way):
    server = coredns(REAL_NAME)
    assert from_pod(server, "real.remote.test") == AT_RAMP
    with statuses(lab, cluster, server) as says:
        says("shop/real", "only by DNS")
    with ExitStack() as stack:
        if way == "autopath":
            server = coredns(REAL_NAME, autopath="egress-control")
        else:  # as NodeLocal DNSCache, it asks CoreDNS only for the cluster's domain
            forward = f"forward cluster.local 127.0.0.1:{server.port}"
            server = stack.enter_context(CoreDns(tmp_path, "", OUTSIDE, forward))
        assert from_pod(server, "real.remote.test", "egress-control") == REMOTE
        with statuses(lab, cluster, server) as says:
            says("shop/real", "^DNS does not lead")


def test_a_node_cache_keeps_only_the_aliases_own_names_steered(lab, cluster, coredns, snippet, tmp_path):
    forward = f"forward cluster.local 127.0.0.1:{coredns(snippet + REAL_NAME).port}"
    with CoreDns(tmp_path, "", OUTSIDE, forward) as cache, statuses(lab, cluster, cache) as says:
        assert [from_pod(cache, name) for name in ("real.shop", "real.remote.test")] == [AT_RAMP, REMOTE]
        says("shop/real", "its own name leads to the ramp, but DNS does not lead real.remote.test there")


async def test_explain_asks_as_a_pod_does_under_autopath(cluster, coredns, snippet):
    server, facts = coredns(snippet + REAL_NAME, autopath="egress-system"), Facts(["cluster.local"])
    for manifest in RAMP_SERVICE, service("shop/pay"), service("shop/real"):
        facts.put(Kind.SERVICE, *digest_service(cluster.get(manifest)))
    unused = dict.fromkeys(["address", "caller", "pod", "resolver", "trust", "sources", "own_ports", "proxy"])
    ask = partial(Question, port=443, wire=Wire.TLS, asked_in=None, **unused)
    async with trio.open_nursery() as nursery:
        resolver = Resolver(nursery, Endpoint("127.0.0.1", server.port))
        names = "pay.shop.svc", "pay.shop", "real.remote.test"
        long, short, real = [await dns_step(facts, ask(name), "shop", resolver) for name in names]
    assert (long.passed, short.passed, real.passed) == (True, False, False)
    assert (short.cure, "autopath" in real.text) == ("call it as pay.shop.svc", True)
