"""Translates between the name that a client uses and the one that the remote knows."""

import re

from egress_proxy.connection.http.codec.message import (
    HTTPS_URL,
    NOTED_IN_REQUESTS,
    NOTED_IN_RESPONSES,
    FieldNames,
    Response,
)
from egress_proxy.connection.http.codec.syntax import bad_request, host_in
from egress_proxy.connection.http.exchange import Exchange, Filter
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.model.names import is_host_name, join_host_port, normalise, patterns_for
from egress_proxy.model.routing.target import Target

IN_REQUESTS = FieldNames([b"origin", b"referer", b"destination"])
IN_RESPONSES = FieldNames(
    b"location content-location operation-location access-control-allow-origin link refresh"
    b" azure-asyncoperation www-authenticate set-cookie alt-svc".split()
)
assert IN_REQUESTS <= NOTED_IN_REQUESTS and IN_RESPONSES <= NOTED_IN_RESPONSES
_RARE = IN_REQUESTS | {HTTPS_URL}
_FOR_A_PROXY = FieldNames([b"proxy-authorization", b"proxy-connection"])

_URL = re.compile(rb"(?:(https?):)?//([-\w.]{1,254}|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?(?=[/?#]|\s*\Z)", re.I)
_COOKIE_DOMAIN = re.compile(rb"(;[ \t]*domain[ \t]*=[ \t]*)\.?([-\w.]+)(?=\s*(?:;|\Z))", re.I)
_DIGEST = re.compile(rb"(?:\A|,)\s*+digest\s", re.I).search
# Where a value holds URLs among other things: group 1 leads up to one, and group 2 is it. A quoted
# string is matched only to be passed over.
_QUOTED = rb'|"(?:[^"\\]|\\.)*+"?'
_URLS_IN = {
    b"link": re.compile(rb"(<)([^<>]*+)" + _QUOTED),
    b"refresh": re.compile(rb"""\A([0-9.\s]*+[;,\s]*+(?:url\s*=\s*)?["']?)([^"']*)""", re.I),
    b"www-authenticate": re.compile(
        rb'(\brealm\s*+=\s*+"?)((?<=")[^"\\]*+(?=")|[^\s",]*+)("?)' + _QUOTED, re.I
    ),
}


class Names(Filter):
    def __init__(self, site: Site) -> None:
        self._site, self._target = site, site.route.target
        self._dialled = self._checked = join_host_port(site.name, site.port, 443 if site.tls else 80).encode()
        self._host = None if site.route.effective_alias.preserve_host else self._target.authority.encode()

    def on_request(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.host != self._checked and request.host:
            self._check(host_in(request.host))
            self._checked = request.host
        if not self._host:
            request.host = request.host or self._dialled
        elif exchange.target is self._target:
            request.host = self._host
        else:
            request.host = exchange.target.authority.encode()
        if request.noted and not _RARE.isdisjoint(request.noted):
            self._map_request(exchange)

    def _check(self, name: str) -> None:
        """A preserved Host chooses the site at the remote."""
        if (self._site.checks_host or not self._host) and not _is_alias(self._site, name):
            raise bad_request("the request is for another host than the connection is", 421)

    def _map_request(self, exchange: Exchange) -> None:
        request = exchange.request
        if HTTPS_URL in request.noted:
            if not exchange.target.tls:
                raise bad_request(
                    "the request is for an https URL, and this port would send it on in the clear"
                )
            request.edit(_FOR_A_PROXY, lambda *_: None)
        if self._host:
            request.edit(IN_REQUESTS, self._mapping(exchange).url_to_remote)

    def on_response(self, exchange: Exchange, response: Response) -> None:
        if not IN_RESPONSES.isdisjoint(response.noted):
            response.edit(IN_RESPONSES, self._mapping(exchange).to_client)

    def _mapping(self, exchange: Exchange) -> "_Mapping":
        return _Mapping(self._site, exchange.host or self._dialled, exchange.target)


def _is_alias(site: Site, name: str) -> bool:
    return name == site.name or not site.route.hosts.isdisjoint(patterns_for(name))


class _Mapping:
    """Between the Host that one request came with, and the target that it goes to."""

    def __init__(self, site: Site, asked: bytes, target: Target) -> None:
        self._site, self.asked, self._target = site, asked, target
        self.client_scheme = b"https" if site.tls else b"http"

    def url_to_remote(self, _: bytes, url: bytes) -> bytes:
        """Another scheme or port is another origin, and the remote may want to refuse it."""
        if not (found := _URL.match(url)):
            return url
        scheme, host, port = found.groups(b"")
        scheme = scheme.lower() or self.client_scheme
        number = int(port or (443 if scheme == b"https" else 80))
        same_port = number == self._site.port or (port and self.asked.endswith(b":" + port))
        if scheme != self.client_scheme or not same_port or not _is_alias(self._site, _name(host)):
            return url
        remote_scheme = b"https://" if self._target.tls else b"http://"
        return remote_scheme + self._target.authority.encode() + url[found.end() :]

    def to_client(self, name: bytes, value: bytes) -> bytes | None:
        if name == b"alt-svc":
            return None  # it would lead the client round the ramp
        if name == b"set-cookie":
            return _COOKIE_DOMAIN.sub(self._domain, value)
        if name == b"www-authenticate" and _DIGEST(value):
            return value  # its realm goes into the password's hash
        return _URLS_IN[name].sub(self._inner_url, value) if name in _URLS_IN else self._url_to_client(value)

    def _inner_url(self, found: re.Match[bytes]) -> bytes:
        if not (url := found[2]):
            return found[0]
        if found.re is _URLS_IN[b"www-authenticate"]:  # a realm may be a bare name too
            mapped = self._url_to_client(b"//" + url) if b"/" not in url else b""
            url = self.asked if mapped.endswith(b"://" + self.asked) else self._url_to_client(url)
            return found[1] + url + found[3]
        return found[1] + self._url_to_client(url)

    def _url_to_client(self, url: bytes) -> bytes:
        if not (found := _URL.match(url)):
            return url
        target, (scheme, host, port) = self._target, found.groups(b"")
        if _name(host) not in (target.server_name, target.host):
            return url
        secure = scheme.lower() == b"https" if scheme else target.tls
        if secure and not target.tls:
            return url  # it sends the client from the clear to TLS, and mapping that back would loop
        # A server behind a load balancer may not know its port, or that its clients use TLS.
        if port and int(port) != target.port and (secure, int(port), target.port) != (False, 80, 443):
            return url  # another service on the same host
        return self.client_scheme + b"://" + self.asked + url[found.end() :]

    def _domain(self, found: re.Match[bytes]) -> bytes:
        """A parent of the remote's name is mapped too, or the client would drop the cookie."""
        domain, name = "." + normalise(found[2].decode()), host_in(self.asked)
        remote = f".{self._target.server_name}", f".{self._target.host}"
        if f".{name}".endswith(domain) or not any(each.endswith(domain) for each in remote):
            return found[0]
        # Clients differ on a Domain that is short, an address, or dialled with a final dot. With none, the
        # cookie goes back to whatever name was used.
        plain = name.count(".") > 1 and is_host_name(name) and f"{name}.".encode() not in self.asked.lower()
        return found[1] + name.encode() if plain else b""


def _name(host: bytes) -> str:
    return normalise(host.strip(b"[]").decode())
