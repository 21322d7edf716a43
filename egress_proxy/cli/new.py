import re
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from egress_proxy.cli import options
from egress_proxy.cli.manifests import as_yaml
from egress_proxy.model.names import Endpoint, is_public_name, parse_host
from egress_proxy.model.parsers import PREFIX
from egress_proxy.model.ramps import DEFAULT_RAMP, Ramps
from egress_proxy.model.secrets.credentials import Auth
from egress_proxy.model.secrets.kinds import SHAPES
from egress_proxy.sources.manifests import load_policy

_RBAC = "rbac.authorization.k8s.io"
_EXAMPLE_KEYS = {Auth.HEADERS: ("Authorization",), Auth.QUERY: ("key",)}
_GOOGLE_TOKENS = "oauth2.googleapis.com"
_HOST = re.compile(r"(?:https?://)?(\[.*\]|[^:/]*)(?::([0-9]+))?/?").fullmatch


def _parse_remote(text: str) -> Endpoint:
    found = _HOST(text.strip())
    host, port = found.groups() if found else (text, None)
    return Endpoint(parse_host(host), options.parse_port(port) if port else 0)


@click.command()
@click.argument("name", type=options.NAME)
@click.argument("remote", metavar="HOST[:PORT]", type=options.Parsed("host", _parse_remote))
@options.flag(
    "--namespace", "-n", type=options.NAME, help="The default is the one that kubectl applies it in."
)
@options.flag("--auth", type=click.Choice([auth.value for auth in Auth]), help="The kind of key, if any.")
@options.flag("--intercept", is_flag=True, help="Serve programs that call HOST itself, too.")
@options.cluster_domain
@options.ramp_namespace
@options.ramp_service
@options.ramp_name(default=DEFAULT_RAMP, help="The namespace's ramp, in place of what --policy says.")
@options.policy
def new(
    name: str,
    remote: Endpoint,
    namespace: str | None,
    auth: str | None,
    intercept: bool,
    domains: tuple[str, ...],
    ramp_namespace: str,
    ramp_service: str,
    ramp_name: str,
    policy: Path | None,
) -> None:
    """Print the Service for a new alias.

    With --auth it also prints a Secret whose values are left blank, and what lets the ramp read that.
    It never takes a key itself, since a command line ends up in a shell's history.

    \b
      egress-proxy new pay api.example.com -n shop --auth oauth2 > pay.yaml
    """
    ramps, kind = Ramps(ramp_namespace, ramp_service), Auth(auth) if auth else None
    typed = click.get_current_context().get_parameter_source("ramp_name") is ParameterSource.COMMANDLINE
    if policy and not typed and (loaded := load_policy(policy)).has_extra_ramps:
        if not namespace:
            raise click.UsageError("the policy names several ramps, so give --namespace")
        ramp_name = loaded.of(namespace).ramp
    where = {"namespace": namespace} if namespace else {}
    manifests = [_service(name, where, remote, kind, ramps.full_name(ramp_name, domains))]
    if intercept:
        _intercept(manifests[0], remote, domains)
    if kind:
        manifests += [_secret(name, where, remote, kind), *_grant(name, where, ramps.account_of(ramp_name))]
        more = f", add token_url's host to {PREFIX}hosts" * (kind is Auth.OAUTH2)
        click.echo(f"# Fill in the Secret's stringData{more}, and keep this file out of git.")
    click.echo(as_yaml(manifests), nl=False)


def _service(
    name: str, where: dict[str, str], remote: Endpoint, auth: Auth | None, ramp: str
) -> dict[str, Any]:
    annotations = {"mode": "reencrypt", "target": remote.host} | ({"credentials": name} if auth else {})
    if auth is Auth.POSTGRESQL or (remote.port == 5432 and not auth):
        annotations["claim-ports"] = "true"  # a request to cancel a query names no host
        ports = [
            {
                "name": "postgresql",
                "port": 5432,
                "targetPort": remote.port or 5432,
                "appProtocol": "postgresql",
            }
        ]
    else:
        ports = [
            {"name": scheme, "port": port, "targetPort": remote.port or 443}
            for scheme, port in (("https", 443), ("http", 80))
        ]
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {
            "name": name,
            **where,
            "annotations": {PREFIX + key: each for key, each in annotations.items()},
        },
        "spec": {"type": "ExternalName", "externalName": ramp, "ports": ports},
    }


def _intercept(service: dict[str, Any], remote: Endpoint, domains: tuple[str, ...]) -> None:
    if not is_public_name(remote.host, domains):
        raise click.UsageError(f"--intercept needs the public name that programs call, and not {remote.host}")
    service["metadata"]["annotations"][PREFIX + "intercept"] = "true"
    if remote.port and remote.port not in [port["port"] for port in service["spec"]["ports"]]:
        service["spec"]["ports"].append({"name": "real", "port": remote.port})  # which those programs dial
    click.echo(f"# {remote.host} must be in the chart's intercept.hosts.")


def _secret(name: str, where: dict[str, str], remote: Endpoint, auth: Auth) -> dict[str, Any]:
    """A key with no value at all leaves the stored one alone, if this is applied a second time."""
    hosts = ", ".join([remote.host, *[_GOOGLE_TOKENS] * (auth is Auth.GOOGLE)])
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": name,
            **where,
            "annotations": {PREFIX + "auth": auth.value, PREFIX + "hosts": hosts},
        },
        "stringData": dict.fromkeys(SHAPES[auth].required if auth in SHAPES else _EXAMPLE_KEYS[auth]),
    }


def _grant(secret: str, where: dict[str, str], ramp_account: str) -> list[dict[str, Any]]:
    role, (ramp_namespace, account) = f"egress-proxy-{secret}", ramp_account.split(":")
    return [
        {
            "apiVersion": f"{_RBAC}/v1",
            "kind": "Role",
            "metadata": {"name": role, **where},
            "rules": [
                {"apiGroups": [""], "resources": ["secrets"], "resourceNames": [secret], "verbs": ["get"]}
            ],
        },
        {
            "apiVersion": f"{_RBAC}/v1",
            "kind": "RoleBinding",
            "metadata": {"name": f"{account}-{secret}", **where},
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": ramp_namespace}],
        },
    ]
