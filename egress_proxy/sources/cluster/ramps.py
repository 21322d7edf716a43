"""The ramps' own Pods. Those of one ramp that are ready share out its rate limits."""

from collections.abc import Iterator

from egress_proxy.model.names import Endpoint
from egress_proxy.model.ramps import ramp_named
from egress_proxy.sources.cluster.api import Api, Json
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.mirror import Mirror

SELECTOR = "app.kubernetes.io/component=ramp"


def _ramp_of(pod: Json) -> str | None:
    """By the label that the chart's Services select."""
    return ramp_named("egress-proxy", pod["metadata"].get("labels", {}).get("app.kubernetes.io/name", ""))


def digest_ramp(pod: Json) -> tuple[str, str | None]:
    """A terminating Pod leaves its Service at once, though it is Ready until a probe fails."""
    conditions = pod.get("status", {}).get("conditions", ())
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    serving = ready and "deletionTimestamp" not in pod["metadata"]
    return pod["metadata"]["name"], _ramp_of(pod) if serving else None


def watch_ramps(api: Api, namespace: str, mirror: Mirror[str, str]) -> Watch[str, str]:
    path = f"/api/v1/namespaces/{namespace}/pods"
    return Watch(api, path, digest_ramp, mirror, name="ramps", labelSelector=SELECTOR)


def _admin_ports(api: Api, namespace: str) -> Iterator[tuple[Json, int]]:
    """Each ramp Pod that has an address, in the order of their names."""
    pods = api.request("GET", f"/api/v1/namespaces/{namespace}/pods", None, {"labelSelector": SELECTOR})
    return (
        (pod, port["containerPort"])
        for pod in pods["items"]
        if pod["status"].get("podIP") and _ramp_of(pod)
        for container in pod["spec"]["containers"]
        for port in container.get("ports", ())
        if port.get("name") == "admin"
    )


def admin_addresses(api: Api, namespace: str) -> dict[str, list[Endpoint]]:
    """Of the ready Pods, by ramp."""
    found: dict[str, list[Endpoint]] = {}
    for pod, port in _admin_ports(api, namespace):
        if ramp := digest_ramp(pod)[1]:
            found.setdefault(ramp, []).append(Endpoint(pod["status"]["podIP"], port))
    return found


def running_ramps(api: Api, namespace: str) -> dict[str, int]:
    """Their admin ports, by name. One that is draining still has connections."""
    ports = _admin_ports(api, namespace)
    return {pod["metadata"]["name"]: port for pod, port in ports if pod["status"].get("phase") == "Running"}
