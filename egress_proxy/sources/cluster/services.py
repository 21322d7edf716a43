"""Aliases, and the addresses of other Services."""

from sys import intern
from typing import NamedTuple

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.misplaced import read_alias
from egress_proxy.model.aliases.service import is_alias, our_annotations
from egress_proxy.model.facts import Inside
from egress_proxy.model.names import AliasId, is_address
from egress_proxy.model.status.condition import Condition
from egress_proxy.sources.cluster.api import Json

SERVICES = "/api/v1/services"
CONDITION = "egress-proxy/Ready"


def service_path(service: AliasId) -> str:
    return f"/api/v1/namespaces/{service.namespace}/services/{service.name}"


def digest_service(service: Json) -> tuple[AliasId, Alias | Inside]:
    metadata, spec = service["metadata"], service["spec"]
    alias_id = AliasId(intern(metadata["namespace"]), metadata["name"])
    if is_alias(service):
        return alias_id, read_alias(alias_id, service)
    addresses = tuple(filter(is_address, spec.get("clusterIPs", ())))
    ports = spec.get("ports", ())
    connect = next((port["port"] for port in ports if port.get("name") == "connect"), None)
    dialled = tuple(port["port"] for port in ports if port["port"] != connect)
    return alias_id, Inside(addresses, dialled, connect)


class Seen(NamedTuple):
    """A Service, with what is needed to write its status."""

    service: Alias | Inside
    annotated: bool
    uid: str
    version: str
    condition: Condition | None


def digest_with_status(service: Json) -> tuple[AliasId, Seen]:
    alias_id, value = digest_service(service)
    metadata, conditions = service["metadata"], service.get("status", {}).get("conditions", ())
    condition = next((Condition.parse(each) for each in conditions if each["type"] == CONDITION), None)
    annotated = bool(our_annotations(metadata.get("annotations") or {}))
    return alias_id, Seen(value, annotated, metadata["uid"], metadata["resourceVersion"], condition)


def digest_with_uid(service: Json) -> tuple[AliasId, tuple[Alias | Inside, str]]:
    alias_id, value = digest_service(service)
    return alias_id, (value, service["metadata"]["uid"] if isinstance(value, Alias) and value.secrets else "")
