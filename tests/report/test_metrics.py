from prometheus_client.parser import text_string_to_metric_families

from egress_proxy.report.metrics import BATCH, SUM, Metric, exposition


def test_a_metric_of_many_series_is_one_family():
    aliases, samples = [f"shop/a{number}" for number in range(2 * BATCH + 1)], {}
    for bound, value in ("0.1", 1), ("+Inf", 2), (SUM, 0.5):
        samples |= {(Metric.RESPONSE, (alias, bound)): value for alias in aliases}
    samples |= {(Metric.BYTES, (alias, "up")): 7 for alias in aliases}
    families = text_string_to_metric_families(exposition(samples).decode())
    values = [
        (each.name, [it.value for it in each.samples]) for each in families if "process" not in each.name
    ]
    assert values == [
        ("egress_proxy_response_seconds", [1, 2, 2, 0.5] * len(aliases)),
        ("egress_proxy_bytes", [7] * len(aliases)),
    ]
