"""The flags for a site's CONNECT proxy, which `serve` and `explain` share."""

import os
from dataclasses import replace
from typing import Any

import click

from egress_proxy.cli.options import F, Parsed, flag
from egress_proxy.model.policy.upstream_proxy import NoProxy, UpstreamProxy, parse_no_proxy, parse_proxy

PASSWORD = "EGRESS_PROXY_UPSTREAM_PROXY_PASSWORD"  # no flag: a command line is there for all to read


def flags(command: F) -> F:
    command = flag(
        "--no-proxy",
        type=Parsed("list", parse_no_proxy),
        help="Names, *. patterns and ranges that are dialled directly all the same.",
    )(command)
    return flag(
        "--upstream-proxy",
        type=Parsed("url", parse_proxy),
        help=f"Reach remotes by CONNECT, through http://[USER:PASSWORD@]HOST:PORT. ${PASSWORD} may hold "
        "the password.",
    )(command)


def take(given: dict[str, Any]) -> UpstreamProxy | None:
    """Takes those flags out of `given`."""
    proxy: UpstreamProxy | None = given.pop("upstream_proxy")
    no_proxy = given.pop("no_proxy") or NoProxy()
    if proxy and (password := os.environb.get(PASSWORD.encode())):
        if proxy.user is None:
            raise click.UsageError(f"${PASSWORD} needs a user: --upstream-proxy http://USER@HOST:PORT")
        proxy = replace(proxy, password=password.rstrip(b"\r\n"))
    return proxy and replace(proxy, no_proxy=no_proxy)
