"""The little that the ramp keeps of each Pod."""

from datetime import datetime
from functools import lru_cache
from sys import intern
from typing import TypedDict

from egress_proxy.model.aliases.service import our_annotations
from egress_proxy.model.callers import Pod, PodId, parse_links
from egress_proxy.model.policy.guard import parse_address
from egress_proxy.sources.cluster.api import Api, Json
from egress_proxy.sources.cluster.watch import Behind, Watch
from egress_proxy.sources.mirror import Mirror

_OVERTIME = 5.0  # seconds that a Pod may outlive its deletion time: SIGKILL comes late, and clocks differ

_links = lru_cache(maxsize=4096)(parse_links)  # so that a Deployment's Pods share one tuple


# All that digest_pod reads.
class _Metadata(TypedDict, total=False):
    namespace: str
    name: str
    annotations: dict[str, str]
    creationTimestamp: str | None
    deletionTimestamp: str


class _Spec(TypedDict, total=False):
    hostNetwork: bool
    serviceAccountName: str


class _Status(TypedDict, total=False):
    phase: str
    podIPs: list[dict[str, str]]


class _Pod(TypedDict, total=False):
    metadata: _Metadata
    spec: _Spec
    status: _Status


class _Page(TypedDict):
    metadata: Json
    items: list[_Pod]


def digest_pod(pod: Json) -> tuple[PodId, Pod | None]:
    """A host-network Pod shares its node's address, and a finished one's may be another's by now."""
    metadata, status = pod["metadata"], pod.get("status", {})
    namespace = intern(metadata["namespace"])
    pod_id = namespace, metadata["name"]
    addresses = tuple(_as_the_kernel_writes(entry["ip"]) for entry in status.get("podIPs", ()))
    if not addresses or pod["spec"].get("hostNetwork") or status.get("phase") in ("Succeeded", "Failed"):
        return pod_id, None
    ours = our_annotations(metadata.get("annotations") or {})
    links, _ = _links(ours.get("links", ""), namespace)
    blocked = ours.get("blocked", "false").strip().lower() != "false"  # so that "yes" lets nothing out
    created, deleted = _unix_time(metadata.get("creationTimestamp")), metadata.get("deletionTimestamp")
    gone_at = _unix_time(deleted) + _OVERTIME if deleted else None
    account = intern(pod["spec"].get("serviceAccountName") or "default")
    return pod_id, Pod(addresses, links, created, gone_at, account, blocked)


def _unix_time(text: str | None) -> int:
    return int(datetime.fromisoformat(text).timestamp()) if text else 0


def _as_the_kernel_writes(address: str) -> str:
    return str(parse_address(address)) if ":" in address else address


def watch_pods(api: Api, mirror: Mirror[PodId, Pod], behind: Behind = lambda _: None) -> Watch[PodId, Pod]:
    unfinished = "status.phase!=Succeeded,status.phase!=Failed"
    return Watch(
        api, "/api/v1/pods", digest_pod, mirror, shape=_Page, behind=behind, fieldSelector=unfinished
    )
