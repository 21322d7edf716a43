import gc

from prometheus_client.parser import text_string_to_metric_families

from egress_proxy.report.http_server import admin_routes
from egress_proxy.report.metrics import BATCH, SUM, Metric, exposition
from egress_proxy.report.requests import FORGET, RequestStats


async def test_a_metric_of_many_series_is_one_family():
    aliases, samples = [f"shop/a{number}" for number in range(2 * BATCH + 1)], {}
    for bound, value in ("0.1", 1), ("+Inf", 2), (SUM, 0.5):
        samples |= {(Metric.RESPONSE, (alias, bound)): value for alias in aliases}
    samples |= {(Metric.BYTES, (alias, "up")): 7 for alias in aliases}

    async def batches():
        for some in aliases[:1], aliases[1:]:
            yield {key: value for key, value in samples.items() if key[1][0] in some}

    families = text_string_to_metric_families(b"".join(await exposition(batches())).decode())
    values = [
        (each.name, [it.value for it in each.samples]) for each in families if "process" not in each.name
    ]
    assert values == [
        ("egress_proxy_response_seconds", [1, 2, 2, 0.5] * len(aliases)),
        ("egress_proxy_bytes", [7] * len(aliases)),
    ]


async def test_no_garbage_is_collected_until_a_scrape_is_over():
    async def batches():
        yield {(Metric.OPEN, ()): gc.isenabled()}

    reply = await admin_routes(bool, batches)["/metrics"](b"")
    assert b"\negress_proxy_open_connections 0.0\n" in b"".join(reply.body) and gc.isenabled()


def test_an_idle_series_goes_after_a_day_and_the_aliass_own_count_stays():
    stats = RequestStats()
    stats.answered("gone", 200, 0.1), stats.answered("shop", 299, 0.1), stats.samples("a/b", 0)
    stats.answered("shop", 298, 0.1), stats.answered("shop", 299, 0.1)
    samples = stats.samples("a/b", FORGET + 1)
    responses = {key[1]: count for key, count in samples.items() if key[0] is Metric.RESPONSES}
    assert responses == {("a/b", "shop", "other", "remote"): 3}
    assert samples[Metric.HTTP_REQUESTS, ("a/b", "2xx")] == 4
