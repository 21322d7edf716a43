from typing import Any

import click
import trio

from egress_proxy.cli import options
from egress_proxy.cli.options import NAME, NAMESPACED, Parsed, flag
from egress_proxy.controller.main import Controller
from egress_proxy.controller.settings import ControllerSettings
from egress_proxy.model.parsers import parse_config_map_key
from egress_proxy.report.diagnostics import diagnostics


@click.command()
@options.kubeconfig
@options.cluster_domain
@options.admin
@options.namespace
@options.ca_secret
@flag("--supplied-ca", is_flag=True, help="Wait for the Secret instead of making a CA.")
@options.leaf_lifetime(help="How long a stolen leaf stays useful.")
@options.intercept_hosts(help="Hosts and *. patterns that an alias may intercept. Repeats.")
@options.ramp_namespace
@options.ramp_service
@flag("--ramp-account", type=NAME, default="egress-proxy", help="The default ramp's ServiceAccount.")
@options.policy
@flag("--trust-selector", default="", metavar="LABELS", help="Publish the roots only to these namespaces.")
@flag("--dns-configmap", type=NAMESPACED, help="Keep a CoreDNS snippet in this ConfigMap.")
@flag("--dns-key", type=Parsed("key", parse_config_map_key), default="egress-proxy.override", help="Its key.")
@flag("--external-webhook", is_flag=True, help="`egress-proxy webhook` runs too, so Pods can link aliases.")
@flag(
    "--webhook-secret", type=NAME, help="Keep a certificate for it in this Secret, and its root in caBundle."
)
@flag("--private-paths", is_flag=True, help="Write secret paths for it, which only the API server learns.")
@options.resolver
def controller(**flags: Any) -> None:
    """Sign the ramp's leaves, publish the roots, and report on aliases.

    It holds the CA's key, so it runs away from the ramp. The Helm chart sets these flags.
    """
    options.need_cluster(flags["kubeconfig"])
    flags["intercept_hosts"] = options.listed_hosts(flags["intercept_hosts"], flags["domains"])
    with diagnostics():
        trio.run(Controller(ControllerSettings(**flags)).run)
