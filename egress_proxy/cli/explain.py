import os
import re
import sys
from pathlib import Path
from typing import Any

import click
import trio

from egress_proxy.certs.contexts import Trust
from egress_proxy.cli import options, upstream_proxy
from egress_proxy.cli.options import Parsed, flag
from egress_proxy.connection.http.codec.syntax import TOKEN
from egress_proxy.model.callers import Caller, PodId, Scope
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import is_address, parse_host, quote
from egress_proxy.model.policy.guard import parse_address
from egress_proxy.model.ramps import DEFAULT_RAMP, Ramps
from egress_proxy.model.results import BadInput
from egress_proxy.model.routing.route import Wire
from egress_proxy.ramp.explain.steps import Question, Step
from egress_proxy.ramp.explain.walk import Walk
from egress_proxy.ramp.main import upstream_roots
from egress_proxy.sources.cluster.api import Api, ApiError, Json
from egress_proxy.sources.cluster.pods import digest_pod
from egress_proxy.sources.feeds import snapshot
from egress_proxy.sources.reports import Reports, read_reports

_MARKS = {True: "ok", False: "FAIL", None: "-"}
_CALLER = Parsed(
    "ns/pod", lambda text: str(parse_address(text)) if is_address(text) else options.namespaced(text)
)


def _parse_method(text: str) -> bytes:
    if not re.fullmatch(TOKEN, method := os.fsencode(text.strip().upper())):
        raise ValueError(f"{quote(text)} is not a method, such as GET")
    return method


def _parse_path(text: str) -> bytes:
    if not text.startswith("/"):
        raise ValueError(f"{quote(text)} is not a path, such as /v1/charges")
    return os.fsencode(text)


@click.command()
@click.argument("name", type=Parsed("name", parse_host))
@flag("--from", "source", type=_CALLER, required=True, help="The calling Pod, or an address.")
# No variable: Kubernetes sets EGRESS_PROXY_PORT to the ramp Service's URL.
@click.option(
    "--port", type=Parsed("port", options.parse_port), help="The dialled port. [default: 443, or 80]"
)
@flag("--http", is_flag=True, help="The client speaks plain HTTP, not TLS.")
@flag("--connect", is_flag=True, help="The client sends CONNECT. [default: as its Pod's HTTPS_PROXY says]")
@flag("--method", type=Parsed("method", _parse_method), help="Judge a request too. [default: GET]")
@flag("--path", type=Parsed("path", _parse_path), help="That request's path. [default: /]")
@options.aliases
@options.kubeconfig
@options.cluster_domain
@options.listen
@options.connect_listen
@options.admin
@options.policy
@options.allow_range
@options.source_address
@upstream_proxy.flags
@options.upstream_ca
@options.resolver
@options.intercept_hosts(help="With --aliases: the hosts that an alias may intercept. Repeats.")
@options.ramp_namespace
@options.ramp_service
@options.ramp_name(help="Judge as this ramp would. [default: as the alias's own]")
def explain(
    name: str, source: str | PodId, port: int | None, http: bool, aliases: Path | None, **flags: Any
) -> None:
    """Say which step of a connection fails, and how to mend it.

    Run it in a ramp, so that it sees the ramp's own DNS, policy, ports and network. Exits 1 if a step fails.

    \b
      kubectl -n egress-system exec deploy/egress-proxy -- \\
          egress-proxy explain pay.shop.svc --from shop/web-0
    """
    options.need_one_source(aliases, flags["kubeconfig"])
    api = None if aliases else Api(flags["kubeconfig"])
    ramps = Ramps(flags["ramp_namespace"], flags["ramp_service"])
    facts = Facts(flags["domains"], flags["allow_ranges"], bool(api), ramps, flags["ramp_name"])
    snapshot(facts, aliases, api, flags["policy"], pods=True)
    if not api:
        facts.assume_listed(options.listed_hosts(flags["intercept_hosts"], flags["domains"]))
    reports = read_reports(api, facts) if api else Reports()
    method, path = flags["method"], flags["path"]
    question = Question(
        name,
        port or (80 if http else 443),
        Wire.HTTP if http else Wire.TLS,
        *_who(facts, api, source),
        flags["ramp_name"] or (DEFAULT_RAMP if options.in_cluster() else None),
        flags["resolver"],
        Trust(upstream_roots(flags["upstream_ca"]), system_roots=True),
        flags["source_addresses"],
        (flags["admin"], *filter(None, [flags["connect_listen"]]), *(each.at for each in flags["listen"])),
        upstream_proxy.take(flags),
        (method or b"GET", path or b"/") if method or path else None,
        flags["connect"],
    )
    failures: list[Step] = []
    doubts: list[Step] = []

    def tell(step: Step) -> None:
        mark = "WARN" if step.doubtful or (step.passed is False and step.survived) else _MARKS[step.passed]
        click.echo(f"{mark:5}{step.name:13}{step.text}")
        failures.extend([step] if mark == "FAIL" else [])
        doubts.extend([step] if step.doubtful else [])

    trio.run(Walk(facts, reports, question, tell).run)
    click.echo(f"\nresult: {failures[0].result if failures else 'unknown' if doubts else 'ok'}")
    for cure in dict.fromkeys(step.cure for step in failures or doubts):
        click.echo(f"{'To mend' if failures else 'If it fails'}: {cure}")
    sys.exit(bool(failures))


def _who(facts: Facts, api: Api | None, source: str | PodId) -> tuple[str | None, Caller | None, Json | None]:
    """The caller's address, who it is meant to be, and its Pod."""
    if isinstance(source, str):
        return source, facts.caller_at(source), None
    namespace, name = source
    if not api:
        return None, Caller(Scope(namespace, None)) if facts.identifies else None, None
    try:
        pod = api.request("GET", f"/api/v1/namespaces/{namespace}/pods/{name}", None, {})
    except ApiError as error:
        raise BadInput(f"cannot read the Pod {namespace}/{name}: {error}") from None
    address, (_, kept) = pod["status"].get("podIP"), digest_pod(pod)
    if address and pod["spec"].get("hostNetwork") and (by_range := facts.caller_at(address)):
        return address, by_range, pod
    scope = Scope(namespace, kept.links, kept.blocked) if kept else Scope(namespace, ())
    return address, Caller(scope, name), pod
