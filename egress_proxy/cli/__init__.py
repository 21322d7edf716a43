"""The command line: one module for each command, which parses and prints."""

import sys

import click

from egress_proxy.cli.lazy import LazyGroup
from egress_proxy.model.results import BadInput

_SUMMARIES = {
    "aliases": "List the aliases, and say why any is not ready.",
    "ca": "Make and look after the certificate authority.",
    "check": "Validate manifests or a policy, with no cluster.",
    "cluster-api": "Keep an alias for each Cluster API Cluster's control plane.",
    "connections": "List the connections that are open now.",
    "controller": "Sign leaves, publish the roots, and report on aliases.",
    "demo": "Show each mode, on loopback, with no cluster.",
    "explain": "Say which step of a connection fails, and how to mend it.",
    "new": "Print the Service for a new alias, and what its key needs.",
    "serve": "Run the proxy.",
    "suggest": "Print a Service for each host that was called with no alias.",
    "webhook": "Give Pods trust and links, and check Services.",
}


@click.group(
    cls=LazyGroup,
    summaries=_SUMMARIES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="egress-proxy")
def cli() -> None:
    """Makes Kubernetes ExternalName Services work as TLS and HTTP aliases.

    A pod dials NAME.NAMESPACE.svc. The proxy reads that name from the connection's first bytes, finds
    the Service, and connects to its remote: with TLS passed through, or re-encrypted.

    Start with `egress-proxy demo`. Every flag is also a variable: --ca-dir is EGRESS_PROXY_CA_DIR.
    """


def main() -> None:
    """A mistake of the user's is one line on standard error."""
    try:
        sys.exit(cli.main(prog_name="egress-proxy", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except BadInput as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, status: int) -> None:
    click.echo(f"egress-proxy: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
