"""The ramp's own ready Pods, among which a rate limit is shared out."""

from collections.abc import Iterator

from egress_proxy.model.names import Endpoint
from egress_proxy.sources.cluster.api import Api, Json
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.mirror import Mirror

SELECTOR = "app.kubernetes.io/name=egress-proxy,app.kubernetes.io/component=ramp"  # the chart's Service's


def digest_ramp(pod: Json) -> tuple[str, bool | None]:
    """A terminating Pod leaves its Service at once, though it is Ready until a probe fails."""
    conditions = pod.get("status", {}).get("conditions", ())
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return pod["metadata"]["name"], (ready and "deletionTimestamp" not in pod["metadata"]) or None


def watch_ramps(api: Api, namespace: str, mirror: Mirror[str, bool]) -> Watch[str, bool]:
    path = f"/api/v1/namespaces/{namespace}/pods"
    return Watch(api, path, digest_ramp, mirror, name="ramps", labelSelector=SELECTOR)


def _admin_ports(api: Api, namespace: str) -> Iterator[tuple[Json, int]]:
    """Each ramp that has an address, in the order of their names."""
    pods = api.request("GET", f"/api/v1/namespaces/{namespace}/pods", None, {"labelSelector": SELECTOR})
    return (
        (pod, port["containerPort"])
        for pod in pods["items"]
        if pod["status"].get("podIP")
        for container in pod["spec"]["containers"]
        for port in container.get("ports", ())
        if port.get("name") == "admin"
    )


def admin_addresses(api: Api, namespace: str) -> list[Endpoint]:
    """Of the ready ramps."""
    ports = _admin_ports(api, namespace)
    return [Endpoint(pod["status"]["podIP"], port) for pod, port in ports if digest_ramp(pod)[1]]


def running_ramps(api: Api, namespace: str) -> dict[str, int]:
    """Their admin ports, by name. One that is draining still has connections."""
    ports = _admin_ports(api, namespace)
    return {pod["metadata"]["name"]: port for pod, port in ports if pod["status"].get("phase") == "Running"}
