"""What the command line decides for `controller`."""

from dataclasses import dataclass
from pathlib import Path

from egress_proxy.model.names import Endpoint


@dataclass(frozen=True)
class ControllerSettings:
    kubeconfig: Path | None
    domains: tuple[str, ...]
    admin: Endpoint
    namespace: str
    ca_secret: str
    supplied_ca: bool
    leaf_lifetime: float
    intercept_hosts: tuple[str, ...]
    ramp_namespace: str
    ramp_account: str
    ramp_service: str
    policy: Path | None
    trust_selector: str
    dns_configmap: tuple[str, str] | None
    dns_key: str
    external_webhook: bool
    webhook_secret: str | None
    private_paths: bool
    resolver: Endpoint | None
