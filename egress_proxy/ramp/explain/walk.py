"""The steps of one connection, in their order."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import trio

from egress_proxy.certs.bundle import TRUST
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.routing.router import Router
from egress_proxy.connection.upstream.connect import Connector
from egress_proxy.connection.upstream.guard import AddressGuard
from egress_proxy.connection.upstream.resolve import Resolver
from egress_proxy.connection.upstream.tcp import Dialer
from egress_proxy.connection.upstream.tls import RemoteTls
from egress_proxy.model.aliases.alias import Mode, Protocol
from egress_proxy.model.aliases.settings import Settings
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId, normalise
from egress_proxy.model.ramps import DEFAULT_RAMP, OTHERS
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.access import denial
from egress_proxy.model.routing.lookup import BLOCKED
from egress_proxy.model.routing.route import Route, Wire
from egress_proxy.model.status.condition import NOT_CHECKED
from egress_proxy.model.status.secret_states import stale_client_cert
from egress_proxy.ramp.explain.key import key_step
from egress_proxy.ramp.explain.remote import PATIENCE, remote_steps
from egress_proxy.ramp.explain.request import request_step
from egress_proxy.ramp.explain.steps import Question, Step, doubt, failed
from egress_proxy.ramp.explain.way_in import dns_step, proxy_step
from egress_proxy.sources.reports import Reports


class Walk:
    def __init__(
        self, facts: Facts, reports: Reports, question: Question, tell: Callable[[Step], None]
    ) -> None:
        self._reports = reports
        self._facts, self._question, self._tell = facts, question, tell
        self._router = Router(facts, AddressGuard(facts, question.own_ports, question.proxy))
        # A denial is then a note on the route, so the steps before it can still be shown.
        self._enforced = facts.policy.enforced
        self._router.put(Kind.POLICY, None, facts.policy.model_copy(update={"enforcement": "report"}))
        self._owner = self._owner_of_the_name()
        self._ramp = facts.policy.of(self._owner).ramp

    def _owner_of_the_name(self) -> str:
        """The namespace whose ramp the connection belongs on."""
        question, table = self._question, self._facts.table
        scope = question.caller.scope if question.caller else None
        try:
            return self._router.route(
                scope, question.name, question.port, question.wire
            ).effective_alias.id.namespace
        except Refusal as refusal:
            alias = table.get(AliasId(*refusal.alias.split("/"))) if refusal.alias else None
            return table.followed(alias).id.namespace if alias else scope.namespace if scope else OTHERS

    async def run(self) -> None:
        question, tell = self._question, self._tell
        async with trio.open_nursery() as nursery:
            nursery.start_soon((poller := Poller()).run)
            if proxy := self._proxy():
                tell(proxy)
            if not (by_connect := bool(proxy and not proxy.doubtful)):
                tell(await dns_step(self._facts, question, self._owner, Resolver(nursery, None)))
            if route := self._route(by_connect):
                tell(caller := self._caller())
                if caller.passed is False:
                    return nursery.cancel_scope.cancel()
                tell(self._policy(route))
                request = question.request and await request_step(
                    nursery, poller, self._router, question, self._enforced
                )
                for step in (*self._requests(route, request), *self._reported(route)):
                    tell(step)
                if not self._facts.serves(question.asked_in, self._owner):
                    tell(doubt("remote", f"only the ramp {self._ramp} may dial it", self._run_it_there()))
                elif not (route.would_deny and self._enforced):
                    resolver = Resolver(nursery, question.resolver, PATIENCE)
                    dialer = Dialer(poller, question.sources)
                    tls = RemoteTls(question.trust)
                    connector = Connector(resolver, self._router.guard, dialer, tls, question.proxy)
                    for step in await remote_steps(question, route, connector):
                        if step.name == "client-cert" and route.target.tls and self._lacks_cert(route):
                            step = doubt(
                                step.name, "its Secret cannot be read from here", "run explain in a ramp"
                            )
                        tell(step)
                    if key := await key_step(connector, route):
                        tell(key)
                tell(self._trust(route))
            nursery.cancel_scope.cancel()

    def _run_it_there(self) -> str:
        namespace, service = self._facts.ramps.service_of(self._ramp)
        return f"run explain there, with kubectl -n {namespace} exec service/{service}"

    def _lacks_cert(self, route: Route) -> bool:
        return bool(route.effective_alias.client_cert and not route.target.client_cert)

    def _proxy(self) -> Step | None:
        """Only an HTTPS client reads HTTPS_PROXY."""
        question = self._question
        scope = question.caller.scope if question.caller else None
        try:
            protocol = self._router.route(scope, question.name, question.port, question.wire).protocol
        except Refusal:
            protocol = None
        https = question.wire is Wire.TLS and protocol in (None, Protocol.HTTP)
        return proxy_step(self._facts, question, self._owner) if https or question.connect else None

    def _reported(self, route: Route) -> Iterator[Step]:
        """What the ramp's routing does not show."""
        condition, effective = self._reports.condition(route.alias), route.effective_alias
        reason, message = condition or ("", "")
        has_ramp = self._facts.service_of(self._ramp)
        if not has_ramp and self._facts.service_of(DEFAULT_RAMP):
            missing = f"the policy gives {self._owner} the ramp {self._ramp}, which has no Service"
            yield failed("ramp", Refusal(Result.WRONG_RAMP, missing, "add it to the chart's extraRamps"))
        elif not has_ramp and reason == "NoRamp":
            yield failed("status", Refusal(Result.CONNECT_FAILED, message, "install the chart"))
        if not route.target.tls:
            return
        if reason in ("NotPermitted", "NoCA") and self._question.wire is Wire.TLS:
            cure = "move the alias to another namespace, or rotate the CA for this cluster domain"
            cure = "restore the CA's Secret; see docs/operate/ca.md" if reason == "NoCA" else cure
            yield failed("status", Refusal(Result.NO_CERTIFICATE, message, cure))
        if reason == "RootNotPublished" and route.real_name:
            yield failed("status", Refusal(Result.CLIENT_REJECTED, message, "wait for the alias to be ready"))
        if cause := stale_client_cert(self._facts, effective):
            yield failed("secret", Refusal(Result.CONNECT_FAILED, *cause))
        elif effective.secrets & self._reports.unchecked and reason in ("BadAlias", "ClientCertExpired"):
            result = Result.BAD_ALIAS if reason == "BadAlias" else Result.CONNECT_FAILED
            yield failed("secret", Refusal(result, message, "correct the Secret, or its grant"))
        elif self._reports.doubts_secrets(effective):
            yield doubt("secret", f"{NOT_CHECKED}: these are not the ramp's rights", "run explain in a ramp")

    def _route(self, by_connect: bool) -> Route | None:
        question, tell = self._question, self._tell
        scope = question.caller.scope if question.caller else None
        if self._facts.identifies and not scope:
            tell(self._caller())
            return None
        try:
            route = self._router.route(scope, question.name, question.port, question.wire)
        except Refusal as refusal:
            alias = self._facts.table.get(AliasId(*refusal.alias.split("/"))) if refusal.alias else None
            if alias and self._enforced and (cause := denial(self._facts, scope, alias)):
                tell(failed("policy", Refusal(Result.DENIED, *cause)))
                return None
            if refusal.result is Result.WRONG_RAMP:
                step = failed("ramp", refusal)
                tell(step._replace(cure=f"{step.cure}, and {self._run_it_there()}"))
                return None
            if refusal.result is Result.NO_PORT:
                tell(Step("alias", True, str(refusal.alias)))
            name = (
                "port"
                if refusal.result is Result.NO_PORT
                else "policy"
                if refusal.reason == BLOCKED
                else "alias"
            )
            step = failed(name, refusal)
            tell(step._replace(cure=self._alias_with_that_remote() or step.cure) if name == "alias" else step)
            return None
        label = route.label or "no alias, but the policy's otherHosts is report"
        tell(
            Step(
                "alias",
                True,
                f"{label}: {route.mode} to {route.target.host}" + ", intercepted" * bool(route.real_name),
            )
        )
        if not route.target.tls and (other := self._alias_with_that_remote()):
            tell(Step("alias", None, other))
        if self._facts.policy.has_extra_ramps:
            tell(
                Step("ramp", True, f"{self._ramp}, at the Service {self._facts.ramps.service_of(self._ramp)}")
            )
        ramp = self._facts.service_of(self._ramp)
        if ramp and not by_connect and question.port not in ramp.ports:
            text = f"the ramp does not expose port {question.port}"
            tell(Step("port", False, text, Result.NO_PORT, "add it to the chart's ports"))
        else:
            tell(Step("port", True, f"{question.port} maps to {route.target.port}"))
        return route

    def _alias_with_that_remote(self) -> str | None:
        """A reencrypt alias does not answer to its remote's name. It is one that the caller may use."""
        facts, question = self._facts, self._question
        scope = question.caller.scope._replace(links=None) if question.caller else None
        for alias in sorted(facts.table, key=lambda each: each.id):
            exported = facts.table.followed(alias)
            has_it = exported.mode is Mode.REENCRYPT and normalise(question.name) in exported.remote_names
            if has_it and not alias.intercept and not denial(facts, scope, alias):
                name = alias.id.long_names(())[0]
                return f"{alias.id} has that remote, and is called as {name} unless it has intercept"
        return None

    def _caller(self) -> Step:
        address, meant = self._question.address, self._question.caller
        if not self._facts.identifies:
            return Step("caller", None, "callers have no identity: everyone may use every alias")
        if meant and not address and not self._facts.has_pods:
            return Step("caller", None, f"taken to be in {meant.scope.namespace}")
        found = self._facts.caller_at(address) if address else None
        if found and found == meant:
            return Step("caller", True, f"{address} is {found.scope.namespace}/{found.pod or '(a range)'}")
        if address:
            text = f"{address} is not known as this caller's own"
            cure = "run it as a Pod off the host's network, or add its range to the policy's callers"
        else:
            text = (
                "the Pod has no published address: the kubelet reports it only once it has pulled "
                "every container's image, and every postStart hook has ended"
            )
            cure = "if it calls before that, give it an init container that exits at once"
        return Step("caller", False, text, Result.UNKNOWN_CALLER, cure)

    def _policy(self, route: Route) -> Step:
        if route.would_deny and self._enforced:
            return failed("policy", Refusal(Result.DENIED, *route.would_deny))
        return Step("policy", True, f"would deny: {route.would_deny}" if route.would_deny else "allowed")

    def _requests(self, route: Route, request: Step | None) -> Iterator[Step]:
        facts, effective, question = self._facts, route.effective_alias, self._question
        namespaces = (
            route.alias.namespace,
            effective.id.namespace,
            question.caller.scope.namespace if question.caller else "",
        )
        if effective.secrets and not route.target.tls:
            yield Step(
                "secret", None, f"{question.name} passes through, so the ramp adds no key or certificate"
            )
            effective = replace(effective, credentials=None, client_cert=None)
        if settings := str(
            Settings.of(effective, facts.policy.logs_requests(*namespaces), facts.auth(effective))
        ):
            yield Step("settings", True, settings)
        if request:
            yield request
        elif any(each.allow_requests for each in effective.bounding):
            yield Step("request", None, "give --method and --path to judge one")
        for rate in filter(None, (each.rate_limit for each in effective.bounding)):
            count = facts.pod_count(self._ramp)
            share = f"{rate.requests / count:g}/{rate.unit}"
            yield Step("rate", True, f"{share} for each ready ramp Pod, of which there are {count}")

    def _trust(self, route: Route) -> Step:
        pod = self._question.pod
        if route.mode is Mode.PASSTHROUGH or self._question.wire is not Wire.TLS:
            return Step("trust", None, "the client sees no certificate of ours")
        if not pod:
            roots = "ca.crt, or with --ca-dir real-names.crt" if route.real_name else "ca.crt"
            return Step("trust", None, f"the client must trust our {roots}")
        ours = {
            volume["name"]
            for volume in pod["spec"].get("volumes", ())
            for source in (volume, *volume.get("projected", {}).get("sources", ()))
            if source.get("configMap", {}).get("name") == TRUST
        }
        containers = pod["spec"]["containers"]
        without = [
            each["name"]
            for each in containers
            if not any(mount["name"] in ours for mount in each.get("volumeMounts", ()))
        ]
        if len(without) < len(containers):
            but = f", but not in {', '.join(without)}" if without else ""
            since = "; it must have started since this name's root came" * bool(route.real_name)
            return Step("trust", True, f"the Pod mounts {TRUST}{but}{since}")
        cure = "label the Pod egress-proxy/inject=true and recreate it, unless its image holds our root"
        if pod["metadata"].get("labels", {}).get("egress-proxy/inject") == "true":
            cure = "recreate the Pod: it has the label, but the webhook did not see it as it was made"
        if "egress-proxy/skip-containers" in pod["metadata"].get("annotations", ()):
            cure = "take the container out of egress-proxy/skip-containers, and recreate the Pod"
        return Step("trust", False, f"the Pod does not mount {TRUST}", Result.CLIENT_REJECTED, cure)
