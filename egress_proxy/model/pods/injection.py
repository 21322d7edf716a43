"""What the webhook adds to a Pod, as a JSON patch. Whatever the Pod sets for itself is kept."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from egress_proxy.model.names import AliasId
from egress_proxy.model.pods.container_env import Entry, Env, as_default, joined_to_inherited, names_in
from egress_proxy.model.pods.java_options import LAUNCHER_OPTIONS, TOOL_OPTIONS, TRUST_STORE, with_options
from egress_proxy.model.pods.proxy_env import DIRECT, NO_GRPC_PROXY, NO_PROXY, with_the_cluster

Json = dict[str, Any]

VOLUME, MOUNT = "egress-proxy-trust", "/var/run/egress-proxy"
JAVA_STORE = f"{MOUNT}/truststore.p12"
# These replace a runtime's roots, so they get the public ones too.
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",  # boto3 too; AWS_CA_BUNDLE would override its ca_bundle, and stop some Go programs
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
TRUST_VARIABLES = dict.fromkeys(_BUNDLE_VARIABLES, f"{MOUNT}/bundle.crt") | {
    "NODE_EXTRA_CA_CERTS": f"{MOUNT}/ca.crt",
    "GIT_SSL_CAPATH": MOUNT,  # adds to git's http.sslCAInfo, which GIT_SSL_CAINFO would override
    LAUNCHER_OPTIONS: f"{TRUST_STORE}{JAVA_STORE} -Djavax.net.ssl.trustStoreType=PKCS12",
}
# To skip the first of a pair is to skip the second too.
SKIPPED_WITH = {TOOL_OPTIONS: LAUNCHER_OPTIONS, "NO_PROXY": "NO_GRPC_PROXY"}
# The Pod did not ask for these by name, so its `envFrom` wins.
_DEFAULTS = {*TRUST_VARIABLES, "CLUSTER_DOMAIN"}


class Link(NamedTuple):
    alias: AliasId
    host: str
    port: int | None = None  # None if the alias is missing
    ramp: Sequence[str] = ()  # the addresses of its ramp's Service
    unsteered: Sequence[str] = ()  # names that would not lead there
    problem: str | None = None
    real_name: str | None = None  # takes the place of `host`, if hostAliases can lead it to the ramp
    warning: str | None = None

    @property
    def prefix(self) -> str:
        """A shell drops a variable that starts with a digit, and an older API server refuses the Pod."""
        lead = "_" if self.alias.name[0].isdigit() else ""
        return f"{lead}{self.alias.name.upper().replace('-', '_')}_SERVICE"


class Injection(NamedTuple):
    """What one Pod is to get."""

    links: Sequence[Link]
    domain: str
    proxy: Mapping[str, str]
    skip_variables: Collection[str]  # in upper case
    skip_containers: Collection[str]
    # Whether the Pod's own entries may change. `kubectl apply` would try to change them back, and be refused.
    editable: bool
    lists_every_name: bool  # whether `proxy` had room for the whole of NO_PROXY
    gives_trust: bool  # whether it gets TRUST_VARIABLES, most of which take the place of the image's roots

    def variables(self, hosts: Mapping[str, set[str]]) -> dict[str, str]:
        """A link gives its real name only if the Pod's `hosts` lead that to the link's ramp."""
        links = [
            link._replace(host=name)
            if (name := link.real_name or "") in hosts and hosts[name] <= set(link.ramp)
            else link
            for link in self.links
        ]
        trust = TRUST_VARIABLES if self.gives_trust else {}
        every = {**_link_variables(links), "CLUSTER_DOMAIN": self.domain, **trust, **self.proxy}
        skipped = {*self.skip_variables, *map(SKIPPED_WITH.get, self.skip_variables)}
        return {name: value for name, value in every.items() if name.upper() not in skipped}

    def containers(self, spec: Json, *kinds: str) -> list[tuple[str, Json]]:
        """The containers that are not skipped, each with its JSON path."""
        return [
            (f"/spec/{kind}/{number}", container)
            for kind in kinds or ("initContainers", "containers")
            for number, container in enumerate(spec.get(kind) or ())
            if container.get("name") not in self.skip_containers
        ]


def patch(spec: Json, injection: Injection, config_map: str) -> list[Json]:
    """The JSON patch for a Pod that is being created."""
    own = spec.get("hostAliases") or []
    entries = _host_aliases(injection.links, _pinned(own))
    variables = injection.variables(_pinned(own + entries))
    changes = [
        change
        for path, each in injection.containers(spec)
        for change in _container(path, each, variables, injection.editable)
    ]
    if not has_volume(spec):
        changes += _extend("/spec", spec, "volumes", [{"name": VOLUME, "configMap": {"name": config_map}}])
    return changes + _extend("/spec", spec, "hostAliases", entries)


def _host_aliases(links: Sequence[Link], pinned: Collection[str]) -> list[Json]:
    """The first link that wants a name has it."""
    taken, names = set(pinned), dict[str, list[str]]()
    for link in links:
        new = [name for name in dict.fromkeys(link.unsteered) if name not in taken]
        taken.update(new)
        for address in link.ramp if new else ():
            names.setdefault(address, []).extend(new)
    return [{"ip": address, "hostnames": hostnames} for address, hostnames in names.items()]


def patch_ephemeral(spec: Json, before: Json, injection: Injection) -> list[Json]:
    """The JSON patch for an injected Pod's new ephemeral containers. No others may change."""
    old = {each["name"] for each in before.get("ephemeralContainers") or ()}
    variables = injection.variables(_pinned(spec.get("hostAliases") or ()))
    return [
        change
        for path, each in injection.containers(spec, "ephemeralContainers")
        if each.get("name") not in old
        for change in _container(path, each, variables, editable=True)
    ]


def has_volume(spec: Json) -> bool:
    return any(volume.get("name") == VOLUME for volume in spec.get("volumes") or ())


def _pinned(host_aliases: Sequence[Json]) -> dict[str, set[str]]:
    """The addresses that hostAliases give each name."""
    pinned: dict[str, set[str]] = {}
    for each in host_aliases:
        for name in each.get("hostnames") or ():
            pinned.setdefault(name, set()).add(each.get("ip", ""))
    return pinned


def _link_variables(links: Sequence[Link]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for link in links:
        if f"{link.prefix}_HOST" not in variables:
            variables[f"{link.prefix}_HOST"] = link.host
            variables |= {f"{link.prefix}_PORT": str(link.port)} if link.port else {}
    return variables


def environment(container: Json, variables: Mapping[str, str], editable: bool) -> Env:
    """The container's `env` with ours. They go first, since $(NAME) sees only earlier entries."""
    env: Env = container.get("env") or []
    if DIRECT in variables:
        env = with_the_cluster(env, variables, editable)
    if LAUNCHER_OPTIONS in variables:
        env = with_options(container, env, variables[LAUNCHER_OPTIONS], editable)
    settled = {*names_in(env), LAUNCHER_OPTIONS}
    first: list[Entry] = []
    last: list[Entry] = []
    for name, value in variables.items():
        if name in settled:
            continue
        if name in _DEFAULTS:
            first += as_default(container, name, value)
        elif name in NO_PROXY:
            first += joined_to_inherited(container, name, value, ",")
        elif name == NO_GRPC_PROXY:  # it refers to no_proxy, which may be the container's own
            last += as_default(container, name, value)
        else:
            first.append({"name": name, "value": value})
    return [*first, *env, *last]


def _container(path: str, container: Json, variables: Mapping[str, str], editable: bool) -> Iterator[Json]:
    env = environment(container, variables, editable)
    if env != (container.get("env") or []):
        yield {"op": "add", "path": f"{path}/env", "value": env}
    if not any(
        mount.get("mountPath", "").rstrip("/") == MOUNT for mount in container.get("volumeMounts") or ()
    ):
        yield from _extend(
            path, container, "volumeMounts", [{"name": VOLUME, "mountPath": MOUNT, "readOnly": True}]
        )


def _extend(path: str, parent: Json, key: str, items: list[Json]) -> list[Json]:
    return [{"op": "add", "path": f"{path}/{key}", "value": (parent.get(key) or []) + items}] if items else []
