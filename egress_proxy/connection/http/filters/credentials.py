"""Chooses the filter for an alias's kind of key."""

from egress_proxy.connection.http.exchange import Filter
from egress_proxy.connection.http.filters.keys.aws import AwsSignature
from egress_proxy.connection.http.filters.keys.base import Hosts
from egress_proxy.connection.http.filters.keys.headers import HeaderKeys
from egress_proxy.connection.http.filters.keys.query import QueryKeys
from egress_proxy.connection.http.filters.keys.token import BearerToken
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.connection.tokens.grants import grant_of
from egress_proxy.model.secrets.credentials import Auth, Credentials
from egress_proxy.model.secrets.secret import SecretId

_FILTERS = {Auth.HEADERS: HeaderKeys, Auth.QUERY: QueryKeys, Auth.AWS: AwsSignature}


def make(site: Site) -> Filter | None:
    """One serves all of an alias's callers."""
    route, alias, shared = site.route, site.route.effective_alias, site.shared
    if not route.credentials:
        return None
    if (key := (alias.id, route.target.port)) not in shared.prepared:
        secret = shared.facts.secrets[SecretId(alias.id.namespace, alias.credentials or "")]
        hosts = secret.patterns(route.target.port) if alias.preserve_host else None
        shared.prepared[key] = _filter_for(site, route.credentials, hosts)
    made: Filter = shared.prepared[key]
    return made


def _filter_for(site: Site, credentials: Credentials, hosts: Hosts) -> Filter:
    if grant := grant_of(site.route):
        return BearerToken(grant, hosts, site.shared.tokens)
    return _FILTERS[credentials.auth](credentials, hosts)
