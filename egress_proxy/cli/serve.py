from dataclasses import fields
from typing import Any

import click
import trio

from egress_proxy.cli import options, upstream_proxy
from egress_proxy.cli.options import DURATION, PATH, TIMEOUT, flag
from egress_proxy.model.ramps import DEFAULT_RAMP
from egress_proxy.ramp.main import Ramp
from egress_proxy.ramp.settings import CONNECT, Limits, Listen, RampSettings
from egress_proxy.report.diagnostics import diagnostics


@click.command()
@options.aliases
@options.kubeconfig
@options.cluster_domain
@options.listen
@options.connect_listen
@options.admin
@options.policy
@options.ramp_namespace
@options.ramp_name(default=DEFAULT_RAMP, help="Serve the namespaces to which the policy gives this ramp.")
@flag(
    "--ca-dir",
    type=PATH,
    metavar="DIR",
    help="Sign leaves with the CA in DIR, made on first use. [default: with --aliases, "
    "~/.local/share/egress-proxy/ca; else the cluster's controller signs]",
)
@options.upstream_ca
@options.resolver
@options.allow_range
@options.source_address
@upstream_proxy.flags
@options.leaf_lifetime(help="Of the leaves that --ca-dir signs.")
@options.intercept_hosts(help="With --ca-dir: hosts and *. patterns that an alias may intercept. Repeats.")
@flag(
    "--workers",
    type=options.WORKERS,
    default="1",
    help="Processes that carry traffic; auto follows the CPU limit.",
)
@flag("--hello-timeout", type=TIMEOUT, default="10s", help="For a client's whole opening.")
@flag("--connect-timeout", type=TIMEOUT, default="10s", help="To reach a remote, with DNS and TLS.")
@flag("--idle-timeout", type=TIMEOUT, default="1h", help="With no byte in either direction.")
@flag("--half-close-timeout", type=TIMEOUT, default="60s", help="The same, once one side has finished.")
@flag(
    "--max-connections", type=click.IntRange(min=1), metavar="N", help="[default: what the file limit allows]"
)
@flag(
    "--memory-limit",
    type=options.SIZE,
    help="Such as 512Mi, with sockets' buffers. [default: the container's, or half the machine's]",
)
@flag("--drain-delay", type=DURATION, default="0s", help="Keep accepting for this long after SIGTERM.")
@flag("--drain-timeout", type=DURATION, default="25s", help="Then give open connections this long to end.")
def serve(**flags: Any) -> None:
    """Run the proxy.

    Standard output gets one JSON line for each connection, and standard error everything else.

    \b
      egress-proxy serve --aliases manifests/examples --ca-dir ca
      curl --cacert ca/ca.crt --connect-to ::127.0.0.1:8443 https://pay.shop.svc/
    """
    options.need_linux()
    options.need_one_source(flags["aliases"], flags["kubeconfig"])
    flags["intercept_hosts"] = options.listed_hosts(flags["intercept_hosts"], flags["domains"])
    if flags["intercept_hosts"] and not (flags["ca_dir"] or flags["aliases"]):
        raise click.UsageError("give --intercept-hosts to the controller, which tells the ramps")
    limits = Limits(**{field.name: flags.pop(field.name) for field in fields(Limits)})
    if connect := flags.pop("connect_listen"):
        flags["listen"] += (Listen(connect, CONNECT),)
    proxy = upstream_proxy.take(flags)
    with diagnostics():
        trio.run(Ramp(RampSettings(**flags, limits=limits, upstream_proxy=proxy)).run)
