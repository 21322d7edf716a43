"""Keeps an alias for the control plane of each Cluster API `Cluster`."""

from collections.abc import Sequence
from typing import NamedTuple

import structlog
import trio

from egress_proxy.controller.events import post_event
from egress_proxy.controller.queue import Queue
from egress_proxy.model.names import LABEL, AliasId, parse_host, parse_long_name, quote
from egress_proxy.model.parsers import PREFIX
from egress_proxy.model.ramps import DEFAULT_RAMP, Ramps
from egress_proxy.sources.cluster.api import USER_AGENT, Api, ApiError, Json
from egress_proxy.sources.cluster.services import SERVICES, service_path
from egress_proxy.sources.cluster.watch import FIRST_PAUSE, LONGEST_PAUSE, Watch
from egress_proxy.sources.mirror import Mirror

GROUP = "cluster.x-k8s.io"
SUFFIX = "-controlplane-endpoint"
MAKER = "egress-proxy-cluster-api"
MANAGED_BY = "app.kubernetes.io/managed-by"
MANAGED = {MANAGED_BY: MAKER}
# external-dns reads only one of these: by default the first from 0.22, and the second before.
DNS_PREFIXES = "external-dns.kubernetes.io/", "external-dns.alpha.kubernetes.io/"
PAUSED = f"{GROUP}/paused"
TARGET = f"{PREFIX}target"

log = structlog.get_logger()


class _Cluster(NamedTuple):
    reference: Json
    host: str
    port: object
    hostnames: dict[str, str | None]  # by prefix
    leaving: bool
    paused: bool


def _digest_cluster(cluster: Json) -> tuple[AliasId, _Cluster]:
    metadata, spec = cluster["metadata"], cluster.get("spec") or {}
    endpoint, annotations = spec.get("controlPlaneEndpoint") or {}, metadata.get("annotations") or {}
    given = {prefix: annotations.get(f"{prefix}hostname") for prefix in DNS_PREFIXES}
    either = next(filter(None, given.values()), None)
    name, uid = metadata["name"], metadata["uid"]
    return AliasId(metadata["namespace"], name + SUFFIX), _Cluster(
        {"apiVersion": cluster["apiVersion"], "kind": "Cluster", "name": name, "uid": uid},
        str(endpoint.get("host") or ""),
        endpoint.get("port"),
        {prefix: hostname or either for prefix, hostname in given.items()},
        "deletionTimestamp" in metadata,
        bool(spec.get("paused")) or PAUSED in annotations,
    )


def _digest_service(service: Json) -> tuple[AliasId, Json | None]:
    metadata = service["metadata"]
    alias = AliasId(metadata["namespace"], metadata["name"])
    return alias, service if alias.name.endswith(SUFFIX) else None


def _is_owner(reference: Json, alias: AliasId) -> bool:
    """By name, since a Cluster that is restored from a backup has a new uid."""
    group = reference["apiVersion"].partition("/")[0]
    return (group, reference["kind"], reference["name"] + SUFFIX) == (GROUP, "Cluster", alias.name)


def _made_here(alias: AliasId, service: Json) -> bool:
    """Whether we made the Service. A provider's has the same owner, and a copy has our label."""
    metadata = service["metadata"]
    labelled = MANAGED.items() <= metadata.get("labels", {}).items()
    return labelled and any(_is_owner(each, alias) for each in metadata.get("ownerReferences", ()))


def _annotated_by_others(metadata: Json) -> set[str]:
    """The API server records who last wrote each. Whoever restored the Service also wrote our label."""
    theirs = set()
    for entry in metadata.get("managedFields", ()):
        fields = entry.get("fieldsV1", {}).get("f:metadata", {})
        if entry.get("manager") != USER_AGENT and f"f:{MANAGED_BY}" not in fields.get("f:labels", ()):
            theirs |= {key.removeprefix("f:") for key in fields.get("f:annotations", ())}
    return theirs


def _wanted(alias: AliasId, cluster: _Cluster, ramps: Ramps, domains: Sequence[str], stored: Json) -> Json:
    """`stored`, with the fields that follow the Cluster set, and the rest as they are."""
    if not LABEL.fullmatch(alias.name):
        raise ValueError(f"the Cluster's name must have at most {63 - len(SUFFIX)} characters, and no dot")
    host = parse_host(cluster.host)
    if not (isinstance(cluster.port, int) and 0 < cluster.port < 65536):
        raise ValueError(f"{quote(cluster.port)} is not a port")
    metadata = stored.get("metadata", {"name": alias.name})
    ipv6 = ":" in host  # which externalName cannot hold
    ours = {TARGET: host if ipv6 else None}
    for prefix, hostname in cluster.hostnames.items():
        ours[f"{prefix}hostname"] = hostname
        ours[f"{prefix}target"] = host if ipv6 and hostname else None  # or the ramp's is published
    theirs = _annotated_by_others(metadata)
    annotations = metadata.get("annotations", {}) | {key: ours[key] for key in ours.keys() - theirs}
    if ramps.with_service(parse_long_name(named := stored.get("spec", {}).get("externalName", ""), domains)):
        ramp_name = named  # its owner may have chosen another ramp
    else:
        ramp_name = ramps.full_name(DEFAULT_RAMP, domains)
    owners = [each for each in metadata.get("ownerReferences", ()) if not _is_owner(each, alias)]
    name_label = {f"{GROUP}/cluster-name": cluster.reference["name"]}
    return {
        "metadata": {
            **metadata,
            "labels": {**metadata.get("labels", {}), **MANAGED, **name_label},
            "annotations": {key: value for key, value in annotations.items() if value is not None},
            "ownerReferences": [{**cluster.reference, "controller": True}, *owners],
        },
        "spec": {
            "type": "ExternalName",
            "externalName": ramp_name if ipv6 else host,
            "ports": [{"name": "https", "protocol": "TCP", "port": cluster.port, "targetPort": cluster.port}],
        },
    }


def _differs(wanted: Json, stored: Json) -> bool:
    return any(stored[part].get(key, {}) != value for part in wanted for key, value in wanted[part].items())


class _ClusterWatch(Watch[AliasId, _Cluster]):
    """Asks before each list which version is served, since an upgrade of Cluster API retires old ones."""

    async def relist(self) -> None:
        pause = FIRST_PAUSE
        while not (path := await self._discover()):
            if pause == FIRST_PAUSE:
                log.warning("waiting for Cluster API to be installed", missing=f"clusters.{GROUP}")
            await trio.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE)
        self._path = path
        await super().relist()

    async def _discover(self) -> str | None:
        try:
            for version in (await self._api.call("GET", f"/apis/{GROUP}"))["versions"]:  # the best first
                path = f"/apis/{version['groupVersion']}"
                served = (await self._api.call("GET", path))["resources"]
                if any(resource["name"] == "clusters" for resource in served):
                    return f"{path}/clusters"
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    async def _recover(self, error: ApiError) -> None:
        if error.status == 404:
            self._version = None
        await super()._recover(error)


class EndpointWriter:
    def __init__(self, api: Api, ramps: Ramps, domains: Sequence[str]) -> None:
        self._api = api
        self._ramps, self._domains = ramps, domains
        self._told: dict[AliasId, tuple[str, str]] = {}
        self.queue = Queue("control plane alias", self._reconcile)
        self._clusters = Mirror[AliasId, _Cluster](lambda alias, _: self.queue.add(alias))
        self._services = Mirror[AliasId, Json](lambda alias, _: self.queue.add(alias))
        self.clusters = _ClusterWatch(api, "clusters", _digest_cluster, self._clusters)
        self.services = Watch(api, SERVICES, _digest_service, self._services)

    async def _reconcile(self, alias: AliasId) -> None:
        cluster, stored = self._clusters.known.get(alias), self._services.known.get(alias, {})
        if (cluster and cluster.paused) or PAUSED in stored.get("metadata", {}).get("annotations", ()):
            return None
        if cluster and not cluster.leaving:  # otherwise the Service is the garbage collector's
            if stored and not _made_here(alias, stored):
                cause = "it exists, and egress-proxy did not make it; delete it to have it replaced"
                return await self._warn(alias, cluster, "ServiceNotOurs", cause)
            try:
                await self._write(alias, cluster, stored)
            except ValueError as error:
                return await self._warn(alias, cluster, "BadEndpoint", str(error))
            except ApiError as error:
                if error.status in (403, 422):  # a quota, an admission policy, or validation
                    await self._warn(alias, cluster, "ServiceRefused", str(error))
                raise
        self._told.pop(alias, None)
        return None

    async def _write(self, alias: AliasId, cluster: _Cluster, stored: Json) -> None:
        """Each write names the version that was judged, so it cannot land on a Service made since."""
        path = service_path(alias)
        if not (cluster.host and cluster.port):
            if stored:
                judged = {key: stored["metadata"][key] for key in ("uid", "resourceVersion")}
                await self._api.call("DELETE", path, {"preconditions": judged})
                log.info("alias deleted", alias=str(alias))
            return
        wanted = _wanted(alias, cluster, self._ramps, self._domains, stored)
        if not stored:
            await self._api.call("POST", path.rpartition("/")[0], wanted)
        elif _differs(wanted, stored):
            await self._api.call("PUT", path, wanted)
        else:
            return
        log.info("alias written", alias=str(alias), host=cluster.host, port=cluster.port)

    async def _warn(self, alias: AliasId, cluster: _Cluster, reason: str, cause: str) -> None:
        if self._told.get(alias) == (changed := (cluster.reference["uid"], cause)):
            return
        log.warning("alias not kept", alias=str(alias), reason=reason, cause=cause)
        about = {**cluster.reference, "namespace": alias.namespace}
        message = f"Service {alias.name} was not written: {cause}"
        await post_event(self._api, about, reason, message, warning=True, component=MAKER, prefix=MAKER)
        self._told[alias] = changed
