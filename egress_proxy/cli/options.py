"""Flags that several commands share, and how their values are written."""

import os
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from egress_proxy.certs.profiles import LEAF_LIFETIME
from egress_proxy.connection.io.portable import ON_LINUX
from egress_proxy.model.names import (
    DEFAULT_DOMAIN,
    Endpoint,
    domain_from_search_list,
    is_address,
    is_host_name,
    normalise,
    quote,
)
from egress_proxy.model.parsers import parse_duration, parse_namespace
from egress_proxy.model.policy.guard import parse_address, parse_range
from egress_proxy.model.ramps import parse_ramp_name
from egress_proxy.model.real_names import parse_listed
from egress_proxy.ramp.settings import Listen, usable_cpus

F = TypeVar("F", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip()) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()


def in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def default_domain() -> str:
    try:
        return domain_from_search_list(Path("/etc/resolv.conf").read_text(errors="replace"))
    except OSError:
        return DEFAULT_DOMAIN


def _timeout(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("it must be more than zero")
    return seconds


def _lifetime(text: str) -> float:
    if not 2 <= (seconds := parse_duration(text)) <= 365 * 86400:
        raise ValueError("it must be from 2s to 365d")
    return seconds


def _size(text: str) -> int:
    """Parses a size as Kubernetes writes it, into bytes."""
    if not (found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kKMGT])(i?)B?)?", text)):
        raise ValueError(f"{quote(text)} is not a size such as 512Mi or 2G")
    power = " KMGT".index((found[2] or " ").upper())
    if (size := int(float(found[1]) * (1024 if found[3] else 1000) ** power)) < 64 << 20:
        raise ValueError("it must be at least 64Mi")
    return size


def parse_port(text: str, lowest: int = 1) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or not lowest <= int(text) <= 65535:
        raise ValueError(f"{quote(text)} is not a port")
    return int(text)


def _endpoint(text: str) -> Endpoint:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):([^:]*)", text)
    host = found and (found[1] or found[2])
    host = "127.0.0.1" if host == "localhost" else host
    if not found or (host and not is_address(host)):
        raise ValueError(f"{quote(text)} is not an address and port such as 127.0.0.1:8443 or [::1]:8443")
    return Endpoint(host or "", parse_port(found[3], lowest=0))


def _listen(text: str) -> Listen:
    at, equals, stands_for = text.partition("=")
    return Listen(_endpoint(at), parse_port(stands_for) if equals else None)


def _resolver(text: str) -> Endpoint:
    endpoint = Endpoint(text, 53) if is_address(text) else _endpoint(text)
    if not endpoint.host or not endpoint.port:
        raise ValueError(f"{quote(text)} is not a DNS server's address and port")
    return endpoint


def _domain(text: str) -> str:
    if not is_host_name(domain := normalise(text).removeprefix(".")):
        raise ValueError(f"{quote(text)} is not a DNS name")
    return domain


def parse_name(text: str) -> str:
    if not is_host_name(text) or "_" in text:
        raise ValueError(f"{quote(text)} is not a Kubernetes object's name")
    return text


def namespaced(text: str) -> tuple[str, str]:
    namespace, slash, name = text.lower().partition("/")
    if not slash:
        raise ValueError(f"{quote(text)} is not NAMESPACE/NAME")
    return parse_namespace(namespace), parse_name(name)


def _workers(text: str) -> int:
    if text.lower() == "auto":
        need_linux()
        return min(usable_cpus(), MAX_WORKERS)
    if not re.fullmatch("[0-9]{1,3}", text) or not 1 <= int(text) <= MAX_WORKERS:
        raise ValueError(f"{quote(text)} is not auto, or a number from 1 to {MAX_WORKERS}")
    return int(text)


MAX_WORKERS = 64  # each holds its own copy of the tables
WORKERS = Parsed("n|auto", _workers)
SIZE = Parsed("size", _size)
HOST = "" if in_cluster() else "127.0.0.1"
NAME = Parsed("name", parse_name)
NAMESPACED = Parsed("namespace/name", namespaced)
DOMAIN = Parsed("name", _domain)
DURATION = Parsed("duration", parse_duration)
TIMEOUT = Parsed("duration", _timeout)
ENDPOINT = Parsed("host:port", _endpoint)
LISTEN = Parsed("host:port[=as]", _listen)
RESOLVER = Parsed("host:port", _resolver)
RANGE = Parsed("cidr", parse_range)
PATH = click.Path(path_type=Path, readable=False)


def flag(name: str, *other_names: str, **settings: Any) -> Callable[[F], F]:
    variable = "EGRESS_PROXY_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *other_names, envvar=variable, **{"show_default": True, **settings})


cluster_domain = flag(
    "--cluster-domain",
    "domains",
    type=DOMAIN,
    multiple=True,
    callback=lambda _context, _flag, given: tuple(dict.fromkeys(given)) or (default_domain(),),
    help="The cluster's DNS domain. Repeats. Read from resolv.conf's search list if not given.",
)
aliases = flag("--aliases", type=PATH, help="Take aliases from Service manifests: a file or a folder.")
kubeconfig = flag("--kubeconfig", type=PATH, metavar="FILE", help="Use this cluster, not the one it runs in.")
policy = flag(
    "--policy", type=PATH, metavar="FILE", help="The administrator's policy, reloaded as it changes."
)
listen = flag(
    "--listen",
    type=LISTEN,
    multiple=True,
    default=[f"{HOST}:8443=443", f"{HOST}:8080=80"],
    help="The ramp accepts here; =AS is the port that clients believe they dialled. Repeats.",
)
connect_listen = flag(
    "--connect-listen", type=ENDPOINT, help="Also take CONNECT here, from clients that honour HTTPS_PROXY."
)
admin = flag(
    "--admin", type=ENDPOINT, default=f"{HOST}:9901", help="The address of /livez, /readyz and /metrics."
)
resolver = flag("--resolver", type=RESOLVER, help="Ask this DNS server, not the system's.")
upstream_ca = flag("--upstream-ca", type=PATH, metavar="FILE", help="Roots for remotes, beside the system's.")
allow_range = flag(
    "--allow-range",
    "allow_ranges",
    type=RANGE,
    multiple=True,
    help="Let aliases reach this private or loopback range. Repeats.",
)
source_address = flag(
    "--source-address",
    "source_addresses",
    type=Parsed("ip", lambda text: str(parse_address(text))),
    multiple=True,
    help="Dial remotes from this address of the host. Repeats: those of one family are used in turn.",
)
intercept_hosts = partial(
    flag, "--intercept-hosts", multiple=True, metavar="HOSTS"
)  # each gives its own help
leaf_lifetime = partial(  # each command gives its own help
    flag,
    "--leaf-lifetime",
    type=Parsed("duration", _lifetime),
    default=f"{LEAF_LIFETIME / timedelta(hours=1):g}h",
)
namespace = flag("--namespace", "-n", type=NAME, default="egress-control", help="The controller's namespace.")
ca_secret = flag(
    "--ca-secret", type=NAME, default="egress-proxy-ca", help="The Secret there that holds the CA."
)
ramp_namespace = flag("--ramp-namespace", type=NAME, default="egress-system", help="Where the ramp runs.")
ramp_service = flag("--ramp-service", type=NAME, default="egress-proxy", help="The default ramp's Service.")
ramp_name = partial(flag, "--ramp-name", type=Parsed("name", parse_ramp_name))  # each gives its own help


def listed_hosts(given: Sequence[str], domains: Sequence[str]) -> tuple[str, ...]:
    """Of --intercept-hosts, which can be judged only once the cluster's domains are known."""
    try:
        return parse_listed(" ".join(given).replace(",", " ").split(), domains)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'--intercept-hosts'") from None


def need_linux() -> None:
    if not ON_LINUX:
        raise click.ClickException("`serve` and `demo` need Linux; on this system, run them in a container")


def need_cluster(kubeconfig: Path | None, otherwise: str = "") -> None:
    if not (kubeconfig or in_cluster()):
        raise click.UsageError(f"outside a cluster, give {otherwise}--kubeconfig FILE")


def need_one_source(aliases: Path | None, kubeconfig: Path | None) -> None:
    if aliases and kubeconfig:
        raise click.UsageError("give --aliases or --kubeconfig, not both")
    if not aliases:
        need_cluster(kubeconfig, "--aliases PATH or ")
