"""The webhook for Pods: gives one our roots, the addresses of the aliases that it links, and the proxy."""

import json
from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress

import trio

from egress_proxy.certs.bundle import TRUST
from egress_proxy.model.aliases.service import our_annotations
from egress_proxy.model.callers import EVERYTHING, Scope, parse_links
from egress_proxy.model.mistakes import keyword, suggest
from egress_proxy.model.names import AliasId, quote
from egress_proxy.model.parsers import PREFIX, split_list
from egress_proxy.model.pods.container_env import Env
from egress_proxy.model.pods.injection import (
    JAVA_STORE,
    SKIPPED_WITH,
    Injection,
    Json,
    Link,
    environment,
    has_volume,
    patch,
    patch_ephemeral,
)
from egress_proxy.model.pods.java_options import LAUNCHER_OPTIONS, trust_store
from egress_proxy.model.pods.links import fit_for_hosts_file, leads_elsewhere, name_that_verifies
from egress_proxy.model.pods.no_proxy import direct
from egress_proxy.model.pods.proxy_env import DIRECT, NO_GRPC_PROXY, omits_the_cluster, proxy_variables
from egress_proxy.model.routing.access import denial
from egress_proxy.model.status.steering import names_a_service, points_at_its_ramp
from egress_proxy.webhook.admission import CATCH_UP, allowed, refused
from egress_proxy.webhook.aliases import Aliases

DNS_PATIENCE = 1.0  # for all links; an answer that is late only costs a needless hostAliases entry
_ANNOTATIONS = ("links", "wait-for-links", "proxy-env", "skip-variables", "skip-containers", "blocked")
_NOT_ASKED_PRIVATELY = (
    f"{PREFIX}links and {PREFIX}proxy-env need the webhook's private path, which did not answer; "
    "try again, and if this lasts see that egress-proxy-controller is running"
)


class PodWebhook:
    def __init__(self, aliases: Aliases, has_trust: Callable[[str], bool]) -> None:
        self._aliases = aliases
        self._facts = aliases.facts
        self._has_trust = has_trust

    async def admit_for_anyone(self, request: Json) -> Json:
        """Answers a caller that may be any Pod, so it reveals nothing of any Service or Namespace.

        The API server comes here after `admit`, whose failure it ignores. This refuses a Pod that needed it.
        """
        pod = request["object"]
        annotations = our_annotations(pod["metadata"].get("annotations") or {})
        links, _ = parse_links(annotations.get("links", ""), request["namespace"])
        if all(link.name == EVERYTHING for link in links) and _proxy_env(annotations) == "false":
            return await self._admit(request)
        if has_volume(pod["spec"]) or request.get("subResource") == "ephemeralcontainers":
            return allowed([])
        return refused(_NOT_ASKED_PRIVATELY)

    async def admit(self, request: Json) -> Json:
        """The answer tells of other objects, so it is for the API server alone."""
        response, namespace = await self._admit(request), request["namespace"]
        if response["allowed"] and not self._has_trust(namespace):
            warning = f"the Pod cannot start until the trust selector puts {TRUST} in {namespace}"
            response["warnings"] += allowed([warning])["warnings"]
        return response

    async def _admit(self, request: Json) -> Json:
        namespace, pod = request["namespace"], request["object"]
        annotations = our_annotations(pod["metadata"].get("annotations") or {})
        if request.get("subResource") == "ephemeralcontainers":
            return await self._admit_ephemeral(request, annotations)
        try:
            waits = _choice(annotations, "wait-for-links") == "true"
            proxied = _choice(annotations, "proxy-env", "only") != "false"
        except ValueError as error:
            return refused(str(error))
        injection, problems = await self._injection(namespace, pod, annotations)
        if waits and problems:
            return refused("; ".join(problems[:5]))
        variables = injection.variables({})
        envs = {
            quote(each.get("name")): environment(each, variables, injection.editable)
            for _, each in injection.containers(pod["spec"])
        }
        problems += _proxy_warnings(envs, injection) if proxied else []
        problems += self._warnings(pod, annotations, injection.links)
        problems += _skip_warnings(injection)
        problems += _java_warnings(envs) if LAUNCHER_OPTIONS in variables else []
        return _patched(allowed(problems), patch(pod["spec"], injection, TRUST))

    async def _admit_ephemeral(self, request: Json, annotations: Json) -> Json:
        """`kubectl debug`. It is never refused, since a broken link may be why it is run."""
        spec = request["object"]["spec"]
        if not has_volume(spec):
            return allowed([])
        injection, problems = await self._injection(request["namespace"], request["object"], annotations)
        return _patched(allowed(problems), patch_ephemeral(spec, request["oldObject"]["spec"], injection))

    async def _injection(self, namespace: str, pod: Json, annotations: Json) -> tuple[Injection, list[str]]:
        """Returns what to add to the Pod, and what is wrong with its links."""
        declared, problems = parse_links(annotations.get("links", ""), namespace)
        scope = Scope(namespace, declared)
        links = await self._resolve(scope)
        problems += [f"the link {link.alias} is not ready: {link.problem}" for link in links if link.problem]
        proxy, complete = {}, True
        if _proxy_env(annotations) != "false":
            containers = [*(pod["spec"].get("initContainers") or ()), *pod["spec"]["containers"]]
            ramp = self._facts.way_in(self._facts.policy.of(namespace).ramp)
            elsewhere = [
                name
                for link in links
                if self._facts.ramp_at(link.ramp) not in (None, ramp)
                for name in link.unsteered
                if fit_for_hosts_file(name, self._facts.table.domains)
            ]
            inside = direct(self._facts, scope, containers, elsewhere)
            proxy, complete = proxy_variables(self._facts, ramp, inside), inside.complete
        injection = Injection(
            links,
            self._facts.table.domains[0],
            proxy,
            set(split_list(annotations.get("skip-variables", "").upper())),
            set(split_list(annotations.get("skip-containers", "").lower())),
            editable=any(owner.get("controller") for owner in pod["metadata"].get("ownerReferences") or ()),
            lists_every_name=complete,
            gives_trust=_proxy_env(annotations) != "only",
        )
        return injection, problems

    def _warnings(self, pod: Json, annotations: Json, links: Sequence[Link]) -> list[str]:
        warnings = [
            f"unknown annotation {quote(PREFIX + key)}; {suggest(key, _ANNOTATIONS)}"
            for key in annotations
            if key not in _ANNOTATIONS
        ]
        warnings += [link.warning for link in links if link.warning]
        first: dict[str, Link] = {}
        for link in links:
            if (other := first.setdefault(link.prefix, link)) is not link:
                warnings.append(f"{link.prefix}_HOST names {other.alias}, so {link.alias} gets no variables")
        if pod["spec"].get("hostNetwork"):
            warnings.append("the ramp cannot tell a host-network Pod from its node")
        return warnings

    async def _resolve(self, scope: Scope) -> list[Link]:
        declared = [link for link in scope.links or () if link.name != EVERYTHING]
        if not all(map(self._facts.table.get, declared)):
            await trio.sleep(CATCH_UP)
        deadline = trio.current_time() + DNS_PATIENCE
        return [await self._link(alias_id, scope, deadline) for alias_id in declared]

    async def _link(self, alias_id: AliasId, scope: Scope, deadline: float) -> Link:
        facts, aliases, namespace = self._facts, self._aliases, scope.namespace
        names = alias_id.long_names(facts.table.domains)
        alias = facts.table.get(alias_id)
        verdict = aliases.verdict(alias) if alias else None
        closed = alias and facts.policy.enforced and denial(facts, Scope(namespace, None), alias)
        if not alias or not verdict or closed or verdict.reason == "NotGranted":
            return Link(alias_id, names[-1], problem=f"no alias of that name is open to {namespace}")
        if names_a_service(facts, alias):
            return Link(alias_id, names[-1], alias.ports[0].number if alias.ports else None)
        effective = alias if facts.problem(alias) else facts.table.effective_alias(alias)
        ramp = facts.way_in(facts.ramp_of(alias))
        steered = points_at_its_ramp(facts, alias)
        if not steered:
            with trio.move_on_at(deadline):
                steered = await aliases.is_steered(alias, ramp)
        short = [
            f"{alias_id.name}.{alias_id.namespace}",
            *[alias_id.name] * (alias_id.namespace == namespace),
        ]
        intercepted = [effective.real_name] * (effective.intercept and alias_id.namespace == namespace)
        real = [
            name
            for name in (*effective.real_names, *intercepted)
            if fit_for_hosts_file(name, facts.table.domains)
        ]
        unsteered = real if steered else [*reversed(names), *short, *real]
        port = effective.ports[0].number if effective.ports else 443
        problem = None if verdict.ready else verdict.message
        service = facts.service_of(ramp)
        link = Link(alias_id, names[-1], port, service.addresses if service else (), unsteered, problem)
        real_name = name_that_verifies(facts, alias)
        if real_name and not problem and leads_elsewhere(facts, scope, alias, real_name):
            return link._replace(
                warning=f"another alias takes {real_name}, so TLS to {link.host} will not verify"
            )
        return link._replace(real_name=real_name)


def _patched(response: Json, changes: list[Json]) -> Json:
    if not changes:
        return response
    return response | {"patchType": "JSONPatch", "patch": b64encode(json.dumps(changes).encode()).decode()}


def _skip_warnings(injection: Injection) -> list[str]:
    """Warns of unknown skipped variables. An unknown container may yet be added, as by a debugger."""
    ours = [
        *injection._replace(skip_variables=(), gives_trust=True).variables({}),
        *SKIPPED_WITH,
        NO_GRPC_PROXY.upper(),
    ]
    return [
        f"{PREFIX}skip-variables: {quote(name)} is not set by egress-proxy; {suggest(name, ours)}"
        for name in sorted(set(injection.skip_variables) - set(ours))[:3]
    ]


def _java_warnings(envs: dict[str, Env]) -> list[str]:
    warnings = []
    for name, env in envs.items():
        if not (store := trust_store(env)):
            warnings.append(f"{name} sets each variable of Java's; add our trust store to its options")
        elif store != JAVA_STORE:
            warnings.append(f"the Java of {name} names its own trust store; add our ca.crt to that")
    return warnings


def _proxy_env(annotations: Json) -> str:
    with suppress(ValueError):
        return _choice(annotations, "proxy-env", "only")
    return "false"


def _choice(annotations: Json, key: str, *more: str) -> str:
    try:
        return keyword(annotations.get(key, "false"), ("true", "false", *more))
    except ValueError as error:
        raise ValueError(f"{PREFIX}{key}: {error}") from None


def _proxy_warnings(envs: dict[str, Env], injection: Injection) -> list[str]:
    if not injection.proxy:
        return [
            f"{PREFIX}proxy-env sets nothing: the ramp has no CONNECT port; set the chart's connect.enabled"
        ]
    warnings = [
        f"the NO_PROXY of {name} sends the cluster's names to the proxy; add $({DIRECT}) to it"
        for name, env in envs.items()
        if omits_the_cluster(env)
    ]
    if not injection.lists_every_name:
        warnings.append(
            "NO_PROXY has no room for every Service's short name; call them as NAME.NAMESPACE.svc"
        )
    return warnings
