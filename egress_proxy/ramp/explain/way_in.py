"""How the client gets to the ramp: by its HTTPS_PROXY, its hostAliases, or DNS."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from egress_proxy.connection.upstream.resolve import Resolver
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import parse_long_name
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.access import intercepted
from egress_proxy.model.status.steering import NDOTS, autopath_probe, first_question, points_at
from egress_proxy.ramp.explain.steps import Question, Step, doubt

_RECREATE = "recreate the Pod, which is given its hostAliases only as it is made"


def proxy_step(facts: Facts, question: Question, owner: str) -> Step | None:
    """None if the client sends no CONNECT. It should send that to the ramp of the namespace `owner`."""
    service = facts.ramps.service_of(facts.policy.of(owner).ramp)
    ramp, name = facts.inside.get(service), question.name
    if question.connect:
        text, port = "the client sends CONNECT", ramp and ramp.connect_port
    elif not (url := _proxy_for(question)):
        return None
    else:
        host, port = _endpoint(url)
        named = parse_long_name(f"{host}.svc" if host.count(".") == 1 else host, facts.table.domains)
        if not (used := facts.ramps.with_service(named) or facts.ramp_at([host])):
            cure = f"point HTTPS_PROXY at the ramp, or add {name} to NO_PROXY"
            return doubt("proxy", "the Pod's HTTPS_PROXY is not the ramp, so the client may go there", cure)
        text = "the Pod's HTTPS_PROXY leads to the ramp"
        if not facts.serves(used, owner):
            cure = "recreate the Pod; if the alias is another namespace's, have the Pod link it"
            return Step("proxy", False, f"{text} {used}, not to {service}", Result.WRONG_RAMP, cure)
    if not ramp:
        return Step("proxy", None, f"{text}; there is no Service {service} to compare with")
    if not ramp.connect_port:
        cure = "set the chart's connect.enabled"
        return Step("proxy", False, f"{text}, but the ramp takes no CONNECT", Result.CONNECT_FAILED, cure)
    if port != ramp.connect_port:
        cure = f"give HTTPS_PROXY the port {ramp.connect_port}, and recreate the Pod"
        return Step("proxy", False, f"{text}, but not to its CONNECT port", Result.CONNECT_FAILED, cure)
    return Step("proxy", True, text)


def _endpoint(url: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        return (parts.hostname or "").removesuffix("."), parts.port
    except ValueError:
        return "", None


def _proxy_for(question: Question) -> str | None:
    """As curl reads the variables, in the first container that sets them."""
    for container in (question.pod or {}).get("spec", {}).get("containers", ()):
        env = {each["name"]: each.get("value", "") for each in container.get("env", ())}
        if url := env.get("https_proxy") or env.get("HTTPS_PROXY"):
            direct = (env.get("no_proxy") or env.get("NO_PROXY") or "").replace(",", " ").split()
            return None if any(_exempts(entry, question.name) for entry in direct) else str(url)
    return None


def _exempts(entry: str, name: str) -> bool:
    with suppress(ValueError):
        return ip_address(name) in ip_network(entry, strict=False)
    return entry == "*" or f".{name}".endswith(f".{entry.lower().strip('.')}")


async def dns_step(facts: Facts, question: Question, owner: str, resolver: Resolver) -> Step:
    def is_right(reached: str | None) -> bool:
        return bool(reached) and facts.serves(reached, owner)

    service = facts.ramps.service_of(facts.policy.of(owner).ramp)
    table, name, ramp = facts.table, question.name, facts.inside.get(service)
    if not ramp:
        return Step("dns", None, f"there is no Service {service} to compare with")
    entries = (question.pod or {}).get("spec", {}).get("hostAliases", ())
    if pinned := [entry["ip"] for entry in entries if name in entry.get("hostnames", ())]:
        reached = [facts.ramp_at([address]) for address in pinned]
        if any(map(is_right, reached)):
            return Step("dns", True, f"the Pod's hostAliases lead {name} to the ramp")
        now = ", ".join(ramp.addresses)
        text = f"the Pod's hostAliases are stale: they lead {name} to {pinned[0]}, and the ramp is at {now}"
        cure = f"{_RECREATE}; if its own manifest has that entry, remove it"
        return Step("dns", False, text, Result.WRONG_RAMP if any(reached) else Result.CONNECT_FAILED, cure)
    own = question.caller.scope.namespace if question.caller else "default"
    alias_id = parse_long_name(name, table.domains) or parse_long_name(
        f"{name}.svc" if "." in name else f"{name}.{own}.svc", table.domains
    )
    alias = table.get(alias_id) if alias_id else None
    if not alias and not table.passing(name) and (parse_long_name(name, table.domains) or "." not in name):
        return Step("dns", None, "there is no alias to look up")
    if alias and is_right(points_at(facts, alias)):
        return Step("dns", True, "its externalName is the ramp")
    asked = alias.id.long_names(table.domains)[-1] if alias else name
    here = service.namespace  # whose search list a ramp has
    probed = await _addresses(resolver, autopath_probe(service, here, table.domains))
    if autopath := bool(set(probed) & set(ramp.addresses)) and 0 < name.count(".") < NDOTS:
        asked = first_question(name, here, table.domains)
    found = await _addresses(resolver, asked)
    if is_right(other := facts.ramp_at(found)):
        return Step("dns", True, f"{name} leads to the ramp")
    metadata = (question.pod or {}).get("metadata", {})
    labelled = metadata.get("labels", {}).get("egress-proxy/inject") == "true"
    cure = "label the Pod egress-proxy/inject=true and name the alias in its egress-proxy/links"
    if labelled:
        cure = "name the alias in the Pod's egress-proxy/links"
    links = (question.caller and question.caller.scope.links) or ()
    intercepting = [each for host, each in intercepted(facts, own) if host == name]
    if any(each.id in links for each in ([alias] if alias else intercepting + table.passing(name, own))):
        cure = _RECREATE + (
            "" if labelled else "; it or its namespace needs the label egress-proxy/inject=true"
        )
    elif alias:
        ramp_name = service.long_names(table.domains)[-1]
        cure = f"set externalName to {ramp_name} and egress-proxy/target to {alias.target}, or {cure}"
    elif ramp.connect_port and metadata.get("annotations", {}).get("egress-proxy/proxy-env") != "true":
        cure += ', or annotate it egress-proxy/proxy-env: "true"'
    if other:
        return Step(
            "dns", False, f"{name} leads to the ramp {other}, not to {service}", Result.WRONG_RAMP, cure
        )
    where = ", ".join(found) or "nothing"
    text = f"{name} leads to {where}, not the ramp" + ", under CoreDNS's autopath" * autopath
    if autopath and alias and name.count(".") == 1:
        cure = f"call it as {name}.svc"
    return Step("dns", False, text, Result.CONNECT_FAILED, cure)


async def _addresses(resolver: Resolver, name: str) -> list[str]:
    try:
        return await resolver.resolve(name)
    except Refusal:
        return []
