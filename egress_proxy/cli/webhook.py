from typing import Any

import click
import trio

from egress_proxy.cli import options
from egress_proxy.cli.options import ENDPOINT, HOST, NAME, flag
from egress_proxy.report.diagnostics import diagnostics
from egress_proxy.webhook.main import Webhook, WebhookSettings


@click.command()
@options.kubeconfig
@options.cluster_domain
@flag("--listen", type=ENDPOINT, default=f"{HOST}:10250", help="The address of /inject and /validate.")
@options.admin
@options.namespace
@flag("--cert-secret", type=NAME, default="egress-proxy-webhook-tls", help="The Secret there to serve with.")
@options.ramp_namespace
@options.ramp_service
@options.policy
@flag("--trust-selector", default="", metavar="LABELS", help="The namespaces that get the roots.")
@flag("--refuse-bad-aliases", is_flag=True, help="Refuse a new Service that is bad too, instead of warning.")
@flag(
    "--private-paths",
    " /--no-private-paths",
    default=None,
    help="Tell of aliases only at the paths that the controller writes. On, unless it listens on loopback.",
)
@options.resolver
def webhook(**flags: Any) -> None:
    """Give Pods trust and links, and check Services as they are written.

    Any Pod can reach it, so it runs apart from the CA's key. The Helm chart sets these flags.
    """
    options.need_cluster(flags["kubeconfig"])
    with diagnostics():
        trio.run(Webhook(WebhookSettings(**flags)).run)
