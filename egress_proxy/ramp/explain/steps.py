"""What is asked, and the steps that answer it."""

from dataclasses import dataclass
from typing import NamedTuple

from egress_proxy.certs.contexts import Trust
from egress_proxy.model.callers import Caller
from egress_proxy.model.names import Endpoint
from egress_proxy.model.policy.upstream_proxy import UpstreamProxy
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.route import Wire
from egress_proxy.sources.cluster.api import Json

_CURES = {
    Result.UNKNOWN_ALIAS: "create an ExternalName Service of that name; `egress-proxy aliases` lists them",
    Result.BAD_ALIAS: "correct the Service; `egress-proxy check` tests the edit",
    Result.NO_PORT: "add the port to the Service's spec.ports",
    Result.DNS_FAILED: "correct egress-proxy/target or spec.externalName, which must be a full name",
    Result.CONNECT_FAILED: "check the targetPort, and that the firewall lets the ramp's nodes through",
    Result.TIMEOUT: "check that the firewall lets the ramp's nodes through",
    Result.REMOTE_UNTRUSTED: "set egress-proxy/server-name to a name on the remote's certificate, "
    "or egress-proxy/remote-ca to its CA",
}


class Step(NamedTuple):
    name: str
    passed: bool | None  # None: it does not apply, or cannot be told from here
    text: str
    result: Result = Result.OK
    cure: str = ""
    survived: bool = False  # it failed, and the connection goes on another way
    doubtful: bool = False  # it may fail, and only a request would tell


@dataclass(frozen=True)
class Question:
    name: str
    port: int
    wire: Wire
    address: str | None  # the caller's
    caller: Caller | None  # who that is meant to be
    pod: Json | None
    asked_in: str | None  # the ramp whose address this command would dial from
    resolver: Endpoint | None
    trust: Trust
    sources: tuple[str, ...]
    own_ports: tuple[Endpoint, ...]
    proxy: UpstreamProxy | None
    request: tuple[bytes, bytes] | None = None  # a method and a path
    connect: bool = False  # the client sends CONNECT, whatever its Pod's variables say


def doubt(name: str, text: str, cure: str) -> Step:
    return Step(name, None, text, cure=cure, doubtful=True)


def failed(name: str, refusal: Refusal) -> Step:
    cause, cure = refusal.reason
    cure = cure or _CURES.get(refusal.result, "see docs/reference/results.md")
    return Step(name, False, cause, refusal.result, cure)
