"""All that is known about the cluster, and the questions that need more than one part of it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from operator import countOf
from typing import Any, NamedTuple

from egress_proxy.model.aliases.alias import Alias, Port, Protocol
from egress_proxy.model.aliases.table import Table
from egress_proxy.model.callers import Caller, Pods, Scope
from egress_proxy.model.names import AliasId, covers, is_public_name
from egress_proxy.model.policy.guard import Address, Range, forms, objection, parse_address
from egress_proxy.model.policy.policy import Policy
from egress_proxy.model.ramps import DEFAULT_RAMP, Ramps, Steering, placement_of
from egress_proxy.model.real_names import RealName, RealNames, Subject
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.model.secrets.credentials import Auth, Credentials
from egress_proxy.model.secrets.pem import tidy_roots
from egress_proxy.model.secrets.secret import OTHER_ROOTS, ClientCert, Secret, SecretId, missing, release

REMOTE_CA = "egress-proxy-remote-ca"  # the ConfigMap


class Inside(NamedTuple):
    """A Service that is no alias."""

    addresses: tuple[str, ...]
    ports: tuple[int, ...]  # less `connect_port`
    connect_port: int | None = None  # the one named `connect`, on which a ramp takes CONNECT


class Kind(Enum):
    """What can change, with its key and value."""

    SERVICE = auto()  # AliasId: Alias or Inside
    REMOTE_CA = auto()  # namespace: the ConfigMap's data
    SECRET = auto()  # SecretId: Secret
    POLICY = auto()  # None: Policy
    REAL_NAMES = auto()  # None: RealNames
    POD = auto()  # PodId: Pod
    PODS_AS_OF = auto()  # None: the monotonic time since which no change to Pods has been heard of
    RAMP = auto()  # the name of a ready ramp Pod: its ramp's
    STEERING = auto()  # None: Steering
    BUCKET = auto()  # AliasId: the number of its token bucket


class Facts:
    def __init__(
        self,
        domains: Sequence[str],
        ranges: Sequence[Range] = (),
        has_pods: bool = False,
        ramps: Ramps | None = None,
        ramp_name: str | None = None,
    ) -> None:
        """`ramp_name` is the ramp that judges. With none, each alias is judged as its own ramp would."""
        self.ramps, self.ramp_name = ramps or Ramps(), ramp_name
        self.steering: Steering = {}
        self.table = Table(domains)
        self.policy = Policy()
        self.real_names: RealNames | None = None  # if they are not known, no alias is bad for them
        self.inside: dict[AliasId, Inside] = {}
        self.remote_cas: dict[str, Mapping[str, str]] = {}
        self.secrets: dict[SecretId, Secret] = {}
        self.reads_secrets = True  # if not, one that is absent is left for the ramp to judge
        self.pods = Pods()
        self.pods_as_of: float | None = None  # None while they are current
        self.has_pods = has_pods
        self.version = 0
        self.ramp_pods: dict[str, str] = {}
        self.buckets: dict[AliasId, int] = {}
        self._ranges = tuple(ranges)
        self._cluster_ips: dict[str, AliasId] = {}

    def put(self, kind: Kind, key: Any, value: Any) -> None:
        """A value of None removes."""
        self.version += 1
        match kind:
            case Kind.SERVICE:
                self.table.put(key, value if isinstance(value, Alias) else None)
                self._put_inside(key, value if isinstance(value, Inside) else None)
            case Kind.REMOTE_CA:
                _store(self.remote_cas, key, value)
            case Kind.SECRET:
                _store(self.secrets, key, value)
            case Kind.POLICY:
                self.policy = value
            case Kind.REAL_NAMES:
                self.real_names = value
            case Kind.POD:
                self.pods.put(key, value)
            case Kind.PODS_AS_OF:
                self.pods_as_of = value
            case Kind.RAMP:
                _store(self.ramp_pods, key, value)
            case Kind.STEERING:
                self.steering = value
            case Kind.BUCKET:
                _store(self.buckets, key, value)

    def everything(self) -> Iterator[tuple[Kind, Any, Any]]:
        """Yields the arguments of each `put` that would make an empty Facts a copy of this one."""
        yield Kind.POLICY, None, self.policy
        yield Kind.REAL_NAMES, None, self.real_names
        yield Kind.PODS_AS_OF, None, self.pods_as_of
        yield Kind.STEERING, None, self.steering
        yield from ((Kind.RAMP, *item) for item in self.ramp_pods.items())
        yield from ((Kind.BUCKET, *item) for item in self.buckets.items())
        yield from ((Kind.REMOTE_CA, *item) for item in self.remote_cas.items())
        yield from ((Kind.SECRET, *item) for item in self.secrets.items())
        yield from ((Kind.SERVICE, *item) for item in self.inside.items())
        yield from ((Kind.SERVICE, alias.id, alias) for alias in self.table)
        yield from ((Kind.POD, pod_id, self.pods.get(pod_id)) for pod_id in self.pods)

    def _put_inside(self, key: AliasId, service: Inside | None) -> None:
        for address in self.inside[key].addresses if key in self.inside else ():
            if self._cluster_ips.get(address) == key:
                del self._cluster_ips[address]
        _store(self.inside, key, service)
        self._cluster_ips.update(dict.fromkeys(service.addresses if service else (), key))

    @property
    def identifies(self) -> bool:
        """If not, everyone may use every alias."""
        return self.has_pods or bool(self.policy.callers)

    def pod_count(self, ramp: str) -> int:
        """How many share each rate limit there."""
        return countOf(self.ramp_pods.values(), ramp) or 1

    def ramp_of(self, alias: Alias) -> str:
        """An import is served where its exported alias is."""
        return self.policy.of(self.table.followed(alias).id.namespace).ramp

    def service_of(self, ramp: str) -> Inside | None:
        return self.inside.get(self.ramps.service_of(ramp))

    def has_extra_ramps(self) -> bool:
        """Going by their Services. Those for metrics have no address."""
        return any(
            self.ramps.with_service(each) not in (None, DEFAULT_RAMP) for each in self._cluster_ips.values()
        )

    def way_in(self, ramp: str) -> str:
        """Where to lead its clients. If it is missing the default one refuses them, lest they go direct."""
        return ramp if self.service_of(ramp) else DEFAULT_RAMP

    def ramp_at(self, addresses: Collection[str]) -> str | None:
        """The ramp whose Service has all of these."""
        services = {self._cluster_ips.get(address) for address in addresses}
        return self.ramps.with_service(services.pop()) if len(services) == 1 else None

    def steered_to(self, namespace: str) -> str:
        placement = placement_of(self.steering, namespace)
        return placement.steered if placement else self.policy.of(namespace).ramp

    def serves(self, ramp: str | None, namespace: str) -> bool:
        """Whether that ramp serves the namespace's aliases. While it moves, both ramps do."""
        if ramp in (None, wanted := self.policy.of(namespace).ramp):
            return True
        placement = placement_of(self.steering, namespace)
        return bool(placement and ramp in (placement.steered, *placement.others) and self.service_of(wanted))

    def is_leaving(self, namespace: str) -> bool:
        """Whether both the policy and DNS have the namespace on another ramp than the one that judges."""
        return self.ramp_name not in (None, self.policy.of(namespace).ramp, self.steered_to(namespace))

    def caller_at(self, address: str) -> Caller | None:
        if caller := self.pods.at(address):
            return caller
        namespace = self.policy.namespace_at(parse_address(address)) if self.policy.callers else None
        return Caller(Scope(namespace, None)) if namespace else None

    def roots(self, effective: Alias) -> bytes | None:
        """The PEM that replaces the usual roots for this alias's remote. Raises Refusal.

        Where there are credentials their Secret chooses, or a root of one's own would be a way to get them.
        """
        named, found = self._remote_ca(effective), self._secret(effective, effective.credentials)
        if not found or isinstance(credentials := found[1].credentials, Reason):
            return named
        if named and named != credentials.roots:
            raise Refusal(
                Result.BAD_ALIAS,
                f"egress-proxy/credentials: the Secret {found[0]} {OTHER_ROOTS.cause}",
                OTHER_ROOTS.cure,
            )
        return credentials.roots

    def _remote_ca(self, effective: Alias) -> bytes | None:
        if not (key := effective.remote_ca):
            return None
        text = self.remote_cas.get(effective.id.namespace, {}).get(key)
        if not (roots := tidy_roots((text or "").encode())):
            cause = "is missing" if text is None else "holds no PEM certificate, or a damaged one"
            detail = (
                f"egress-proxy/remote-ca: {key} in the ConfigMap {effective.id.namespace}/{REMOTE_CA} {cause}"
            )
            raise Refusal(Result.BAD_ALIAS, detail)
        return roots

    def credentials(self, effective: Alias, port: int | None = None) -> Credentials | None:
        """What the alias adds to requests, if that may go to its remote. Raises Refusal.

        `port` is the remote's. The default is each that the alias lists.
        """
        if not (found := self._secret(effective, effective.credentials)):
            return None
        hosts = effective.remote_names
        if effective.preserve_host:  # a front end that serves many sites sends a request where its Host says
            names, listed = effective.id.long_names(self.table.domains), found[1].patterns()
            hosts += (next((name for name in names if covers(listed, name)), names[0]),)
        ports = [port] if port else effective.remote_ports
        credentials = release("credentials", *found, found[1].credentials, hosts, ports)
        if server := credentials.token_server:
            release("credentials", *found, credentials, [server.host], [server.port])
        return credentials

    def auth(self, effective: Alias) -> Auth | None:
        """The kind of the alias's key, if its Secret can be read from here."""
        found = self._secret(effective, effective.credentials)
        if not (found and isinstance(credentials := found[1].credentials, Credentials)):
            return None
        logs_in = any(takes_login(credentials, port) for port in effective.ports)
        return Auth.POSTGRESQL if logs_in else credentials.auth

    def client_cert(self, effective: Alias, port: int | None = None) -> ClientCert | None:
        """The certificate that the alias presents, if it may go to its remote. Raises Refusal."""
        if not (found := self._secret(effective, effective.client_cert)):
            return None
        ports = [port] if port else effective.remote_ports
        return release("client-cert", *found, found[1].client_cert, effective.remote_names, ports)

    def _secret(self, effective: Alias, name: str | None) -> tuple[SecretId, Secret] | None:
        if not name:
            return None
        secret_id = SecretId(effective.id.namespace, name)
        if secret := self.secrets.get(secret_id):
            return secret_id, secret
        return (secret_id, missing(secret_id, "is not among the manifests")) if self.reads_secrets else None

    def assume_listed(self, listed: tuple[str, ...]) -> None:
        """For a command that makes no root, and judges the aliases as a ramp with that list would."""
        hosts = (alias.real_name for alias in self.table.interceptors())
        self.real_names = RealNames(listed, {host: "assumed" for host in hosts if covers(listed, host)})

    def check_listed(self, alias: Alias) -> None:
        """Raises Refusal if it, or what it imports, would intercept a host that it may not."""
        if not (exported := self.table.followed(alias)).intercept:
            return
        host, domains = exported.real_name, self.table.domains
        if not is_public_name(host, domains):
            cause = f"egress-proxy/intercept: {host} is no public name"
            raise Refusal(
                Result.BAD_ALIAS, cause, "set egress-proxy/server-name to the one that clients call"
            )
        if self.real_names and not self.real_names.lists(host, domains):
            cause = f"egress-proxy/intercept: {host} is not listed"
            raise Refusal(
                Result.BAD_ALIAS, cause, "have it added to the chart's intercept.hosts (--intercept-hosts)"
            )

    def real_name(self, alias: Alias) -> RealName | None:
        """What the alias intercepts, once that has a root."""
        exported = self.table.followed(alias)
        issuer = self.real_names and self.real_names.issuers.get(exported.real_name)
        return (
            RealName(alias.id, exported.real_name, issuer)
            if issuer and alias.intercept and exported.intercept
            else None
        )

    def wants_leaf(self, subject: Subject) -> bool:
        if isinstance(subject, AliasId):
            return self.table.reencrypts(subject)
        alias = self.table.get(subject.alias)
        return alias is not None and self.table.reencrypts(alias.id) and self.real_name(alias) == subject

    def problem(self, alias: Alias) -> str | None:
        """Why the alias is bad, whatever the policy says."""
        try:
            effective = self.table.effective_alias(alias)
            self.check_listed(alias)
            self.credentials(effective)
            self.client_cert(effective)
            self.roots(effective)
        except Refusal as refusal:
            return refusal.detail
        return None

    def guard(self, namespace: str, address: str) -> Reason | None:
        """Why an alias of `namespace` may not lead to `address`, or None if it may."""
        return self.in_the_cluster(address) or self.out_of_range(namespace, parse_address(address))

    def in_the_cluster(self, address: str) -> Reason | None:
        """No range opens these: the ramp would carry a tenant past every NetworkPolicy."""
        for form in spellings(address):
            if form in self._cluster_ips or form in self.pods:
                return Reason(
                    f"{address} belongs to a Pod or Service of this cluster", "dial its Service directly"
                )
        return None

    def out_of_range(self, namespace: str, address: Address) -> Reason | None:
        allowed = self._ranges + self.policy.allow_ranges + self.policy.of(namespace).allow_ranges
        return objection(address, allowed, self.policy.deny_ranges)


@lru_cache(maxsize=16384)
def spellings(address: str) -> tuple[str, ...]:
    return tuple(map(str, forms(parse_address(address))))


def _store(mapping: dict[Any, Any], key: object, value: object) -> None:
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def takes_login(credentials: Credentials, port: Port) -> bool:
    """Whether the ramp logs in to PostgreSQL on this port, in place of adding to HTTP."""
    if not credentials.login or port.protocol:
        return bool(credentials.login) and port.protocol is Protocol.POSTGRESQL
    return credentials.auth is Auth.POSTGRESQL or 5432 in (port.number, port.target)
