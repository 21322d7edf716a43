"""Where facts come from: files, or a cluster."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import trio

from egress_proxy.model.facts import REMOTE_CA, Facts, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.policy.policy import Policy
from egress_proxy.model.results import BadInput
from egress_proxy.report.metrics import Metric, Samples
from egress_proxy.sources.cluster.api import Api, ApiError
from egress_proxy.sources.cluster.configmaps import config_maps, data_of, watch_config_maps
from egress_proxy.sources.cluster.pods import watch_pods
from egress_proxy.sources.cluster.ramps import watch_ramps
from egress_proxy.sources.cluster.secrets import Secrets
from egress_proxy.sources.cluster.services import SERVICES, digest_with_uid
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.documents import parse_documents
from egress_proxy.sources.files import Followed
from egress_proxy.sources.folder import ManifestReader, Manifests
from egress_proxy.sources.manifests import load_policy, policy_in
from egress_proxy.sources.mirror import Mirror

INSTALLED_POLICY = "egress-proxy-policy"  # the chart's ConfigMap

Put = Callable[[Kind, Any, Any], None]


class Source(Protocol):
    name: str
    up: bool
    listed: trio.Event

    async def relist(self) -> None: ...

    async def run(self) -> None: ...


def from_files(
    path: Path, put: Put, mistaken: Callable[[AliasId, str | None], None] = lambda *_: None
) -> list[Source]:
    mistakes, secrets = Mirror(mistaken), _mirror(put, Kind.SECRET)
    aliases, remote_cas = _mirror(put, Kind.SERVICE), _mirror(put, Kind.REMOTE_CA)

    async def apply(manifests: Manifests) -> None:
        await mistakes.replace(manifests.mistakes)
        await secrets.replace(secrets.known | manifests.secrets)  # an alias may still name an old one
        await remote_cas.replace(manifests.remote_cas)
        await aliases.replace(manifests.aliases)
        await secrets.replace(manifests.secrets)

    return [Followed("aliases", path, ManifestReader().load, apply)]


def from_cluster(
    api: Api,
    facts: Facts,
    put: Put,
    pods: bool = True,
    identified: Callable[[AliasId, object, str], None] = lambda *_: None,
) -> list[Source]:
    """`identified` is told of each Service too, with its UID if it names a Secret."""
    secrets = Secrets(api, facts, put)

    def changed(key: AliasId, value: tuple[object, str] | None) -> None:
        service, uid = value or (None, "")
        identified(key, service, uid)
        secrets.put_service(key, service)

    services = Watch(api, SERVICES, digest_with_uid, Mirror[Any, Any](changed))
    secrets.services_listed = services.listed
    sources: list[Source] = [services, secrets, watch_remote_cas(api, put)]
    if pods:
        sources.append(watch_pods(api, _mirror(put, Kind.POD), partial(put, Kind.PODS_AS_OF, None)))
    return sources


def watch_remote_cas(api: Api, put: Put) -> Source:
    return watch_config_maps(api, REMOTE_CA, data_of, _mirror(put, Kind.REMOTE_CA))


def from_ramps(api: Api, namespace: str, put: Put) -> list[Source]:
    return [watch_ramps(api, namespace, _mirror(put, Kind.RAMP))]


def from_policy(path: Path | None, put: Put) -> list[Source]:
    async def apply(policy: Policy) -> None:
        put(Kind.POLICY, None, policy)

    return [Followed("policy", path, load_policy, apply)] if path else []


def _mirror(put: Put, kind: Kind) -> Mirror[Any, Any]:
    return Mirror(partial(put, kind))


async def all_listed(sources: Iterable[Source]) -> None:
    for source in sources:
        await source.listed.wait()


def source_samples(sources: Iterable[Source]) -> Samples:
    return {(Metric.SOURCE_UP, (source.name,)): source.up for source in sources}


def snapshot(
    facts: Facts,
    aliases: Path | None,
    api: Api | None,
    policy: Path | None,
    pods: bool = False,
) -> Facts:
    """Fills `facts` once, with no watch. With `pods` it reads Pods too, as a ramp does."""
    sources = from_files(aliases, facts.put) if aliases else []
    if api:
        sources += from_cluster(api, facts, facts.put, pods)
        sources += from_ramps(api, facts.ramps.namespace, facts.put) if pods else []
    knows_ramps = not api or bool(policy) or _take_installed_policy(api, facts)
    for source in from_policy(policy, facts.put) + sources:
        try:
            trio.run(source.relist)
        except ApiError as error:
            raise BadInput(f"cannot list {source.name}: {error}") from None
    if not knows_ramps and facts.has_extra_ramps():
        where = f"{facts.ramps.namespace}/{INSTALLED_POLICY}"
        raise BadInput(
            f"there are several ramps, and {where} cannot be read to tell whose each is; give --policy"
        )
    return facts


def _take_installed_policy(api: Api, facts: Facts) -> bool:
    """Only if it names other ramps, whose Secrets must not be asked for the default one. False if unread."""
    try:
        config_map = api.request("GET", f"{config_maps(facts.ramps.namespace)}/{INSTALLED_POLICY}", None, {})
        name = Path(INSTALLED_POLICY)
        policy = policy_in(name, parse_documents(name, data_of(config_map)["policy.yaml"].encode()))
    except (ApiError, BadInput, KeyError):
        return False
    if policy.has_extra_ramps:
        facts.put(Kind.POLICY, None, policy)
    return True
