"""Whether an alias can be expected to work, in words for its owner."""

from textwrap import shorten
from typing import NamedTuple

from egress_proxy.model.aliases.alias import Alias, Mode, Port, Protocol
from egress_proxy.model.aliases.settings import Settings
from egress_proxy.model.facts import Facts, Inside
from egress_proxy.model.names import LABEL, fixed_address
from egress_proxy.model.ramps import DEFAULT_RAMP
from egress_proxy.model.real_names import MAX_FOR_A_NAMESPACE, MAX_HOSTS
from egress_proxy.model.results import Reason
from egress_proxy.model.routing.access import (
    captures,
    claimants,
    contenders,
    enforced,
    import_denial,
    intercepted,
)
from egress_proxy.model.secrets.credentials import Auth
from egress_proxy.model.status.secret_states import stale_client_cert

MAX_MESSAGE = 1000  # characters; an Event holds 1 KiB


class Readiness(NamedTuple):
    reason: str
    message: str

    @property
    def ready(self) -> bool:
        return self.reason == "Ready"

    def noting(self, note: str) -> "Readiness":
        """The note is never what is cut off."""
        return self._replace(message=f"{shorten(self.message, MAX_MESSAGE - len(note) - 2)}; {note}")


def _is_readable(effective: Alias, port: Port) -> bool:
    return port.protocol in (None, Protocol.HTTP) and (effective.mode is Mode.REENCRYPT or port.number != 443)


def _unusable_ports(effective: Alias, auth: Auth | None, enforce: bool) -> str | None:
    """Why the alias's key or bounds refuse every port. Where `auth` is not known, it may be a login."""
    protocols, bounded = {port.protocol for port in effective.ports}, effective.inspects_requests and enforce
    if auth is Auth.POSTGRESQL:
        if bounded:
            return "its bounds refuse all but HTTP, and its credentials are a PostgreSQL login"
        if protocols and protocols.isdisjoint([None, Protocol.POSTGRESQL]):
            return "its credentials are a PostgreSQL login; give a port the appProtocol postgresql"
        return None
    needs_http = bounded or (effective.credentials and (auth or Protocol.POSTGRESQL not in protocols))
    if not (needs_http and protocols) or any(_is_readable(effective, port) for port in effective.ports):
        return None
    cures = ["set egress-proxy/mode to reencrypt"] * (effective.mode is not Mode.REENCRYPT)
    cures += ["give a port an HTTP appProtocol"] * protocols.isdisjoint([None, Protocol.HTTP])
    return (
        f"its {'credentials' if effective.credentials else 'bounds'} refuse what the ramp cannot read "
        f"as HTTP, and that is every port; {', and '.join(cures)}"
    )


def readiness(facts: Facts, alias: Alias, installed: bool = False, auth: Auth | None = None) -> Readiness:
    """Judges the alias without any DNS look-up. `installed`: its ramp's Service must be among the facts.

    `auth` is the kind of its key, as a ramp has told one who cannot read the Secret.
    """
    imported, enforce = facts.table.imported(alias), enforced(facts, alias)
    if imported and imported.namespace != alias.id.namespace and facts.identifies and enforce:
        # One answer whether it is closed or missing, as on the wire.
        absent = not (alias.problem or facts.table.get(imported) or imported in facts.inside)
        if import_denial(facts, alias) or (absent and installed):
            return Readiness(
                "NotGranted",
                f"no alias {imported} is open to {alias.id.namespace}; that needs its "
                "egress-proxy/allow-namespaces, and the policy's crossNamespace or exportsTo",
            )
    if problem := facts.problem(alias):
        return Readiness("BadAlias", problem)
    effective = facts.table.effective_alias(alias)
    if cause := stale_client_cert(facts, effective):
        return Readiness("ClientCertExpired", str(cause))
    server = (credentials := facts.credentials(effective)) and credentials.token_server
    for host in (*effective.remote_names, *effective.also_hosts, *([server.host] if server else [])):
        if enforce and (cause := facts.policy.forbids(effective.id.namespace, host)):
            return Readiness("HostDenied", str(cause))
    auth = auth or facts.auth(effective)
    if unusable := _unusable_ports(effective, auth, enforce):
        return Readiness("Unreadable", unusable)
    if alias.intercept and facts.real_names and not facts.real_name(alias):
        return Readiness(
            "RootNotPublished",
            f"{effective.real_name} has no root yet; if this lasts, its stored one is damaged, or there are "
            f"{MAX_HOSTS} already, or {MAX_FOR_A_NAMESPACE} under a pattern for its namespace",
        )
    for port in effective.ports:
        if conflict := _claim_conflict(facts, alias, port.number):
            return Readiness("ClaimConflict", f"{conflict}; give one of them another port, with a targetPort")
    service = facts.service_of(facts.ramp_of(alias)) if installed else None
    if installed:
        if not service:
            return _no_ramp(facts, effective.id.namespace)
        if cause := closed_address(facts, effective, effective.target):
            return Readiness("AddressDenied", str(cause))
        if verdict := unexposed(alias, effective, service):
            return verdict
    message = f"{effective.mode} to {effective.target}"
    logs_requests = facts.policy.logs_requests(alias.id.namespace, effective.id.namespace)
    if settings := str(Settings.of(effective, logs_requests, auth)):
        message = shorten(f"{message}; {settings}", MAX_MESSAGE)
    verdict = Readiness("Ready", message)
    if effective.mode is Mode.PASSTHROUGH:
        own = alias.id.long_names(())[0]
        verdict = verdict.noting(
            f"a TLS client must call it as {effective.target}, unless the remote's certificate covers {own}"
        )
    if alias.intercept:
        verdict = verdict.noting(
            f"Pods that were running before must restart to trust it as {effective.real_name}"
        )
        if rival := _rival(facts, alias):
            verdict = verdict.noting(f"{rival.id} intercepts that too, so a Pod must link one of the two")
    if service and (missing := _missing_ports(effective, service)):
        verdict = verdict.noting(f"port {missing[0]} is reached only by CONNECT")
    return verdict


def _no_ramp(facts: Facts, namespace: str) -> Readiness:
    ramp = facts.policy.of(namespace).ramp
    message = f"the ramp's Service, {facts.ramps.service_of(ramp)}, does not exist"
    if ramp != DEFAULT_RAMP:
        message += (
            f"; the policy gives {namespace} the ramp {ramp}, so have that added to the chart's extraRamps"
        )
    return Readiness("NoRamp", message)


def _rival(facts: Facts, alias: Alias) -> Alias | None:
    table, ours = facts.table, facts.table.followed(alias)
    for host, other in intercepted(facts, alias.id.namespace):
        theirs = table.followed(other)
        shares_a_port = not ours.ports or any(theirs.port(port.number) for port in ours.ports)
        if other.id != alias.id and host == ours.real_name and shares_a_port:
            return other
    return None


def closed_address(facts: Facts, effective: Alias, host: str) -> Reason | None:
    """What the address guard would say of one of the alias's hosts, where that takes no look-up."""
    address = fixed_address(host)
    return facts.guard(effective.id.namespace, address) if address else None


def _claim_conflict(facts: Facts, alias: Alias, port: int) -> str | None:
    for other in claimants(facts, port, alias.id.namespace):
        if alias.claim_ports and other.id != alias.id:
            return f"{other.id} claims port {port} too, so neither gets it"
        if captures(facts, other, alias, port):
            return f"{other.id} claims port {port}, so a client that sends no name is refused"
    if alias.claim_ports and (others := contenders(facts, alias, port)):
        return f"{others[0].id} lists port {port} too, so a client that sends no name is refused"
    return None


def _missing_ports(effective: Alias, ramp: Inside) -> list[int]:
    return [port.number for port in effective.ports if port.number not in ramp.ports]


def takes_connect(alias: Alias, effective: Alias, ramp: Inside) -> bool:
    """Whether it is meant for clients that name its remote in a CONNECT, which needs no DNS and no port."""
    proxied = (
        all(port.protocol in (None, Protocol.HTTP) for port in effective.ports) and not alias.claim_ports
    )
    fits_external_name = all(map(LABEL.fullmatch, alias.target.split(".")))
    by_real_name = alias.external_name == alias.target or not fits_external_name
    answers_to_it = alias.intercept or (effective.mode is Mode.PASSTHROUGH and by_real_name)
    return bool(ramp.connect_port) and answers_to_it and proxied


def unexposed(alias: Alias, effective: Alias, ramp: Inside) -> Readiness | None:
    if not (missing := _missing_ports(effective, ramp)) or takes_connect(alias, effective, ramp):
        return None
    return Readiness(
        "PortNotExposed",
        f"the ramp does not expose port {missing[0]}, only {', '.join(map(str, ramp.ports))}; "
        "use one of those with a targetPort, or have it added to the chart's ports",
    )
