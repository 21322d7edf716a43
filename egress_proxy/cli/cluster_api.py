from pathlib import Path

import click
import trio

from egress_proxy.cli import options
from egress_proxy.controller.cluster_api_main import keep_aliases
from egress_proxy.model.names import Endpoint
from egress_proxy.model.ramps import Ramps
from egress_proxy.report.diagnostics import diagnostics


@click.command("cluster-api")
@options.kubeconfig
@options.cluster_domain
@options.admin
@options.ramp_namespace
@options.ramp_service
def cluster_api(
    kubeconfig: Path | None, domains: tuple[str, ...], admin: Endpoint, ramp_namespace: str, ramp_service: str
) -> None:
    """Keep an alias for each Cluster API Cluster's control plane.

    It is the Service NAME-controlplane-endpoint, and follows spec.controlPlaneEndpoint. Neither the ramp
    nor the controller may create aliases, so this runs apart. The Helm chart's clusterAPI.enabled starts it.
    """
    options.need_cluster(kubeconfig)
    with diagnostics():
        trio.run(keep_aliases, kubeconfig, admin, Ramps(ramp_namespace, ramp_service), domains)
