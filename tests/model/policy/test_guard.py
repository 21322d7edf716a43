from ipaddress import IPv4Address, IPv6Address, ip_address

import pytest

from egress_proxy.model.policy.guard import objection, parse_address, parse_range

CLOSED = {
    "loopback": "127.0.0.1 127.255.255.255 ::1",
    "private": "10.0.0.0 172.16.0.0 172.31.255.255 192.168.255.255 fc00:: fdff::1",
    "link-local": "169.254.1.1 fe80::1 febf::1",
    "carrier NAT": "100.64.0.0 100.127.255.255",
    "multicast": "224.0.0.1 239.255.255.255 ff02::1",
    "unspecified": "0.0.0.0 0.1.2.3 ::",
}
PUBLIC = int(IPv4Address("203.0.113.7"))
EMBEDDINGS = {
    "mapped": lambda v4: 0xFFFF << 32 | v4,
    "compatible": lambda v4: v4,
    "translated": lambda v4: 0xFFFF << 48 | v4,
    "NAT64": lambda v4: 0x64FF9B << 96 | v4,
    "local NAT64": lambda v4: 0x64FF9B0001 << 80 | v4,
    "6to4": lambda v4: 0x2002 << 112 | v4 << 80,
    "Teredo server": lambda v4: 0x2001 << 112 | v4 << 64 | PUBLIC ^ 0xFFFFFFFF,
    "Teredo client": lambda v4: 0x2001 << 112 | PUBLIC << 64 | v4 ^ 0xFFFFFFFF,
}


@pytest.mark.parametrize(("kind", "text"), [(k, text) for k in CLOSED for text in CLOSED[k].split()])
def test_closed_until_a_range_opens_it(kind, text):
    reason = objection(ip_address(text), [parse_range("192.168.0.0/24"), parse_range("fd00::/64")])
    reason = reason and str(reason)
    assert kind in reason and "--allow-range" in reason
    assert objection(ip_address(text), [parse_range(text)]) is None


@pytest.mark.parametrize(
    "text", ["11.0.0.0", "172.15.255.255", "172.32.0.0", "100.63.255.255", "100.128.0.0", "2001:db8::a00:1"]
)
def test_neighbours_are_open(text):
    assert objection(ip_address(text), []) is None


@pytest.mark.parametrize("form", EMBEDDINGS)
def test_an_embedded_address_is_judged_as_itself(form):
    embed = EMBEDDINGS[form]
    assert objection(IPv6Address(embed(PUBLIC)), []) is None
    for kind, texts in CLOSED.items():
        inner = IPv4Address(texts.split()[0])
        assert kind in objection(IPv6Address(embed(int(inner))), []).cause
        if int(inner):
            assert objection(IPv6Address(embed(int(inner))), [parse_range(str(inner))]) is None


def test_a_mapped_address_is_read_as_the_kernel_reads_it():
    assert parse_address("::ffff:10.0.0.1") == IPv4Address("10.0.0.1")
