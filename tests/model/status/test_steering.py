"""The snippet, as a real CoreDNS reads it."""

import re

from egress_proxy.model.names import AliasId
from egress_proxy.model.status.steering import snippet
from tests.support.coredns import CoreDns

DOMAINS = ["cluster.local", "corp-1.test"]
RAMP = AliasId("egress-system", "egress-proxy")
AT_RAMP, AT_DB = ["127.96.0.10"], ["127.96.0.20"]


def coredns(folder, text):
    hosts = {f"egress-proxy.egress-system.svc.{domain}": AT_RAMP[0] for domain in DOMAINS}
    return CoreDns(folder, text, hosts | {"db.shop.svc.cluster.local": AT_DB[0]})


def full(alias, domain="cluster.local"):
    return f"{alias.name}.{alias.namespace}.svc.{domain}"


def test_with_no_aliases_it_loads_and_changes_nothing(tmp_path):
    with coredns(tmp_path, snippet({RAMP: []}, DOMAINS)) as server:
        assert server.addresses("db.shop.svc.cluster.local") == AT_DB


def test_it_steers_exactly_the_aliases_under_each_domain(tmp_path):
    aliases = [AliasId("shop", "pay"), AliasId("shop", "pay-2"), AliasId("bank", "db")]
    with coredns(tmp_path, snippet({RAMP: aliases}, DOMAINS)) as server:
        for name in (
            *(full(alias, domain) for alias in aliases for domain in DOMAINS),
            full(aliases[0]).upper(),
        ):
            assert server.addresses(name) == AT_RAMP, name
        assert server.addresses("db.shop.svc.cluster.local") == AT_DB
        for name in "repay.shop", "x.pay.shop", "pay.shops", "pay-shop", "pay.bank":
            assert server.addresses(f"{name}.svc.cluster.local") == [], name
        for name in "pay.shop.svc.cluster.local.svc.cluster.local", "pay.shop.svc.cluster-local":
            assert server.addresses(name) == [], name


def test_odd_names_are_steered_and_impossible_ones_break_nothing(tmp_path):
    odd = [
        AliasId("a" * 63, "b" * 63),
        AliasId("0", "x--y"),
        AliasId("import", "stop"),
        AliasId("svc", "svc"),
    ]
    impossible = ["", ".*", "db|x", "a b", "a\n}", "pay\n", "{$HOME}", '"', "#", "(", "\\", "é"]
    broken = [alias for text in impossible for alias in (AliasId("shop", text), AliasId(text, "db"))]
    with coredns(tmp_path, snippet({RAMP: odd + broken}, DOMAINS)) as server:
        assert [server.addresses(full(alias)) for alias in odd] == [AT_RAMP] * len(odd)
        assert server.addresses("db.shop.svc.cluster.local") == AT_DB


def test_three_thousand_aliases_are_all_steered(tmp_path):
    aliases = [AliasId(f"team-{number % 70}", f"remote-service-{number}") for number in range(3000)]
    text = snippet({RAMP: aliases}, DOMAINS)
    assert text == snippet({RAMP: aliases[::-1]}, DOMAINS)  # or two replicas would take turns
    with coredns(tmp_path, text) as server:
        assert [alias for alias in aliases if server.addresses(full(alias)) != AT_RAMP] == []
        assert server.addresses("db.shop.svc.cluster.local") == AT_DB


def test_too_many_aliases_still_fit_a_config_map_and_load(tmp_path):
    aliases = [AliasId(f"n{number:062}", "x" * 63) for number in range(5000)]
    text = snippet({RAMP: aliases}, DOMAINS)
    assert len(text) < 2**20
    assert max(map(len, re.findall(r"regex (\S+)", text))) <= 10_000  # what newer releases accept
    with coredns(tmp_path, text) as server:
        assert server.addresses(full(aliases[0])) == AT_RAMP
