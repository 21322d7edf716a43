"""The address guard: whoever can create a Service chooses where the ramp connects (CVE-2021-25740)."""

from collections.abc import Collection
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from egress_proxy.model.names import quote
from egress_proxy.model.results import Reason

Address = IPv4Address | IPv6Address
Range = IPv4Network | IPv6Network

# Spelled out because `ipaddress` draws other lines: multicast is global to it, and 100.64/10 not private.
_CLOSED = {
    ip_network(cidr): kind
    for kind, cidrs in {
        "a loopback": ("127.0.0.0/8", "::1/128"),
        "a private": ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fec0::/10"),
        "a link-local": ("169.254.0.0/16", "fe80::/10"),
        "a carrier NAT": ("100.64.0.0/10",),
        "a multicast": ("224.0.0.0/4", "255.255.255.255/32", "ff00::/8"),
        "an unspecified": ("0.0.0.0/8", "::/128"),
    }.items()
    for cidr in cidrs
}
# IPv4-compatible, IPv4-translated, and the two NAT64 prefixes.
_IPV4_IN_LAST_BITS = [IPv6Network(n) for n in ("::/96", "::ffff:0:0:0/96", "64:ff9b::/96", "64:ff9b:1::/48")]


def parse_range(text: str) -> Range:
    try:
        return ip_network(text.strip(), strict=False)
    except ValueError:
        raise ValueError(f"{quote(text)} is not an address range such as 10.20.0.0/16") from None


def parse_address(text: str) -> Address:
    """The address that the kernel would use: ::ffff:10.0.0.1 is 10.0.0.1."""
    address = ip_address(text)
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def forms(address: Address) -> list[Address]:
    """The address, and each IPv4 address that a gateway would take out of it."""
    if isinstance(address, IPv4Address) or int(address) <= 1:  # :: and ::1 embed nothing
        return [address]
    if any(address in prefix for prefix in _IPV4_IN_LAST_BITS):
        return [address, IPv4Address(address.packed[-4:])]
    return [address, *filter(None, [address.ipv4_mapped, address.sixtofour, *(address.teredo or ())])]


def objection(address: Address, allowed: Collection[Range], denied: Collection[Range] = ()) -> Reason | None:
    """Why the ramp may not dial `address`, or None if it may."""
    for form in forms(address):
        if closed := next((closed for closed in denied if form in closed), None):
            return Reason(f"{address} is in {closed}, one of the policy's denyRanges", "take it out of those")
    for form in forms(address):
        kind = next((kind for closed, kind in _CLOSED.items() if form in closed), None)
        if kind and not any(form in network or address in network for network in allowed):
            verb = "is" if form == address else "embeds"
            return Reason(
                f"{address} {verb} {kind} address", "open it with --allow-range or the policy's allowRanges"
            )
    return None
