"""Every query of the dashboard, on a real Prometheus that scrapes a controller and a ramp under load."""

import json
import re
import threading

import pytest
import yaml
from h2.events import ResponseReceived

from tests.support.authorities import stored, trusting
from tests.support.clients import connect, connect_tls
from tests.support.csrs import ASKING
from tests.support.helm import CHART
from tests.support.http2 import H2Peer
from tests.support.messages import get, read_message, request
from tests.support.prometheus import Prometheus
from tests.support.remotes import AskedRemote, DeadPort
from tests.support.servers import free_port, start_nginx
from tests.support.services import core, reencrypt
from tests.support.waiting import PATIENCE, background, wait_for

DASHBOARD = json.loads((CHART / "dashboard.json").read_text())
TARGETS = {
    f"{panel['title']}: {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
GROUPS = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"]
EXPRESSIONS = {rule["alert"]: rule["expr"] for group in GROUPS for rule in group["rules"]}
EXPRESSIONS |= {name: target["expr"] for name, target in TARGETS.items()}

NGINX = """server {
  listen 127.0.0.1:%d ssl http2;
  location / { return 200 hello; }
  location /broken { return 503; }
  location /grpc { add_header grpc-status 14; return 200; }
}"""


@pytest.fixture(scope="module")
def cluster(api_server):
    cluster = api_server
    cluster.namespace("egress-control")
    cluster.create(core("Service", "egress-system/egress-proxy", spec={"ports": [{"port": 443}]}))
    return cluster


@pytest.fixture(scope="module")
def silent(lab):
    return lab.add(AskedRemote())


@pytest.fixture(scope="module")
def ramp(lab, cluster, silent):
    port = free_port()
    ports = {
        "pay": start_nginx(lab, port, NGINX % port),
        "hung": silent.port,
        "dead": lab.add(DeadPort()).port,
    }
    for name, port in ports.items():
        cluster.create(reencrypt(f"shop/{name}", {443: port, 80: port}))
    cluster.create(reencrypt("shop/busy", {443: ports["pay"]}, rate_limit="1/h"))
    watched = ("", "services", "list watch"), ("", "pods", "get list watch"), ("", "configmaps", "list watch")
    account = cluster.account("egress-system", "egress-proxy", *watched, ASKING)
    return lab.serve_cluster(account.kubeconfig, own_ca=False, wait=False, flags=["--workers=2"])


@pytest.fixture(scope="module")
def prometheus(lab, cluster, ramp, silent):
    """It has scraped each kind of traffic several times, and the load goes on."""
    controller = lab.control(cluster)
    wait_for(ramp.ready, "the ramp")
    context, in_h2 = (trusting(stored(cluster)["ca.crt"]) for _ in range(2))
    in_h2.set_alpn_protocols(["h2"])

    def call(name):
        return connect_tls(ramp, f"{name}.shop.svc", context=context)

    def one_of_each():
        for path, status in ("/", 200), ("/broken", 503):
            with call("pay") as client:
                client.send(request("pay.shop.svc", line=f"GET {path} HTTP/1.1"))
                assert read_message(client).status == status
        with call("busy") as client:
            get(client, "busy.shop.svc")
        with connect_tls(ramp, "pay.shop.svc", context=in_h2) as stream:
            (client := H2Peer(stream, client_side=True)).request("pay.shop.svc", path="/grpc")
            client.wait_for(ResponseReceived)
        with connect(ramp) as client:
            assert get(client, "dead.shop.svc").status == 502
        with call("hung") as client:
            client.send(request("hung.shop.svc"))
            with silent.accept() as remote:
                remote.receive()

    def load():
        while not stop.wait(0.05):
            one_of_each()

    with call("hung") as waiting:
        waiting.send(request("hung.shop.svc"))
        silent.accept()
        one_of_each()
        stop = threading.Event()
        loading = background(load)
        try:
            prometheus = Prometheus(lab, ramp, controller)
            scraped = "count(sum_over_time(up[1m]) >= 3) == 2"
            wait_for(lambda: prometheus.query(scraped), "three scrapes", 2 * PATIENCE)
            yield prometheus
        finally:
            stop.set()
            loading.result(PATIENCE)


def legends(prometheus, target, alias=".*"):
    """The names of the lines that Grafana would draw. There must be some."""
    expression = target["expr"].replace("$__rate_interval", "1m").replace("$alias", alias)
    series = prometheus.query(expression)
    assert series, f"no answer to {expression}"
    names = [re.sub(r"{{(\w+)}}", lambda m, s=s: s.get(m[1], "?"), target["legendFormat"]) for s in series]
    assert "?" not in "".join(names), f"the legend lacks a label in {series}"
    return set(names)


@pytest.mark.parametrize("name", TARGETS)
def test_every_query_has_an_answer(prometheus, name):
    assert legends(prometheus, TARGETS[name])


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("rate(egress_proxy_request_total[1m])", "no answer"),
        ('egress_proxy_requests_total{code="500"}', "no answer"),
        ("egress_proxy_requests_total * 0 / 0", "no answer"),
        ("histogram_quantile(0.5, sum by (alias) (egress_proxy_response_seconds_bucket))", "no answer"),
        ("sum by (code) (egress_proxy_requests_total)", "lacks a label"),
        ("sum(egress_proxy_requests_total", "parse error"),
    ],
)
def test_a_faulty_query_is_caught(prometheus, expression, complaint):
    with pytest.raises(AssertionError, match=complaint):
        legends(prometheus, {"expr": expression, "legendFormat": "{{alias}}"})


@pytest.mark.parametrize(
    ("name", "alias", "expected"),
    [
        ("Requests, top aliases: A", "shop/pay", {"shop/pay"}),
        ("Requests, by status: A", "shop/pay", {"2xx", "3xx", "4xx", "5xx", "none"}),
        (
            "Share of requests that fail, top aliases: A",
            ".*",
            {f"shop/{it}" for it in ("pay", "hung", "dead", "busy")},
        ),
        ("The remote's: A", ".*", {"shop/pay 503"}),
        ("The remote's: B", ".*", {"shop/pay grpc_unavailable"}),
        ("The ramp's: A", ".*", {"shop/dead 502"}),
        ("The caller's: A", ".*", {"shop to shop/busy: 429 from the ramp"}),
        ("Share of what reaches the remote: A", "shop/pay", {"shop of shop/pay"}),
        ("Latency, 95th percentile, top aliases: A", "shop/pay", {"shop/pay"}),
        ("Longest present wait for a response, top aliases: A", "shop/hung", {"shop/hung"}),
        ("Traffic, top calling namespaces: A", ".*", {"shop up", "shop down"}),
    ],
)
def test_a_panel_names_who_it_should(prometheus, name, alias, expected):
    assert legends(prometheus, TARGETS[name], alias) == expected


def test_the_menu_offers_the_aliases(prometheus):
    (menu,) = (each for each in DASHBOARD["templating"]["list"] if each["name"] == "alias")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", menu["query"]).groups()
    assert {each.get(label) for each in prometheus.query(metric)} >= {"shop/pay", "shop/hung", "shop/dead"}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_every_selector_names_a_metric_and_labels_that_are_scraped(prometheus, name):
    """promtool's series are made up, and a mistake on one side of `or` or `unless` still gives an answer."""
    selectors = re.findall(r"(egress_proxy_\w+)({.*?})?", EXPRESSIONS[name])
    assert selectors
    for metric, matchers in selectors:
        scraped = {label for series in prometheus.query(metric) for label in series}
        assert {"__name__", *re.findall(r'(\w+)[=!][=~]?"', matchers)} <= scraped, metric


@pytest.mark.parametrize(
    ("alert", "aliases"),
    [("EgressProxyRemoteErrors", {"shop/pay"}), ("EgressProxyRateLimited", {"shop/busy"})],
)
def test_an_alert_picks_out_the_remote_at_fault(prometheus, alert, aliases):
    assert {each["alias"] for each in prometheus.query(EXPRESSIONS[alert])} - {"shop/dead"} == aliases


def test_the_alert_for_a_hang_picks_out_the_remote_that_hangs(prometheus):
    impatient = EXPRESSIONS["EgressProxyRemoteHanging"].replace("> 60", "> 1", 1)
    assert prometheus.query(impatient) == [{"alias": "shop/hung"}]
