"""The steps from the ramp to the remote. It is sent no request."""

from contextlib import ExitStack
from copy import copy

import trio

from egress_proxy.connection.io.fibers import in_fiber
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream.connect import Connector, Upstream
from egress_proxy.connection.upstream.postgresql import NoTls, ask_for_tls
from egress_proxy.connection.upstream.tls import Unanswered
from egress_proxy.model.aliases.alias import Protocol
from egress_proxy.model.names import join_host_port
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.route import Route, Wire
from egress_proxy.model.routing.target import Target
from egress_proxy.ramp.explain.handshake import WatchedTls, Watcher, client_cert_step, late_refusal
from egress_proxy.ramp.explain.passthrough import passthrough_steps
from egress_proxy.ramp.explain.steps import Question, Step, doubt, failed

PATIENCE = 10.0
HANDSHAKE = 5.0  # seconds, in passthrough; a remote that is not TLS may never answer


async def remote_steps(question: Question, route: Route, connector: Connector) -> list[Step]:
    """For the target and each fallback. One that works is enough."""
    walks: dict[Target, list[Step]] = {target: [] for target in (route.target, *route.fallbacks)}
    protocol = route.protocol or {5432: Protocol.POSTGRESQL, 443: Protocol.HTTP}.get(question.port)
    async with trio.open_nursery() as nursery:
        for target, steps in walks.items():
            nursery.start_soon(_walk, question, connector, target, protocol, steps)
    if not route.fallbacks:
        return walks[route.target]
    survived = any(all(step.passed is not False for step in steps) for steps in walks.values())
    return [
        step._replace(text=f"{target.host}: {step.text}", survived=survived)
        for target, steps in walks.items()
        for step in steps
    ]


async def _walk(
    question: Question, connector: Connector, target: Target, protocol: Protocol | None, steps: list[Step]
) -> None:
    watcher, postgresql = Watcher(), protocol is Protocol.POSTGRESQL
    connector = copy(connector)
    connector.diagnosed += (Unanswered,)
    connector.tls = WatchedTls(question.trust, watcher)
    proxy = connector.proxy
    through = f" through the upstream proxy {proxy}" if proxy and proxy.carries(target.host) else ""

    def connected(remote: Socket) -> None:
        where = join_host_port(target.host if through else remote.address, target.port)
        steps[:] = [Step("addresses", True, f"connected to {where}{through}")]

    try:
        with trio.move_on_after(PATIENCE) as limit:
            upstream = await in_fiber(
                connector.dialer.poller, connector.connect(target, [], postgresql and target.tls, connected)
            )
        if limit.cancelled_caught:
            raise Refusal(Result.TIMEOUT, f"no answer within {PATIENCE:.0f} s{through}")
    except Refusal as refusal:
        if watcher.asked and refusal.result is Result.CONNECT_FAILED:
            return steps.append(client_cert_step(target, watcher, refusal.reason.cause))
        step = failed("certificate" if steps else "addresses", refusal)
        if refusal.result is Result.REMOTE_UNTRUSTED and not refusal.reason.cure:
            step = step._replace(cure=_cure_for_distrust(refusal.reason.cause, target))
        return steps.append(step)
    with ExitStack() as sockets:
        sockets.callback(upstream.close)
        if target.tls:
            steps.append(Step("certificate", True, f"verified as {target.server_name}"))
            if watcher.asked:
                steps.append(client_cert_step(target, watcher, await late_refusal(upstream.socket)))
        elif question.wire is not Wire.TLS or (protocol and protocol.server_speaks_first):
            steps.append(Step("certificate", None, "passthrough: if there is TLS, the client checks it"))
        else:
            steps += await _as_the_client(question, connector, upstream, protocol, sockets)


def _cure_for_distrust(cause: str, target: Target) -> str:
    """`cause` ends with OpenSSL's words."""
    if "mismatch, certificate is not valid for" in cause:
        verb = "set" if target.server_name == target.host else "change"
        return f"{verb} egress-proxy/server-name to a name on the remote's certificate"
    if cause.endswith(("has expired", "is not yet valid")):
        return "have the remote's owner renew it"
    if target.roots:
        return "add its CA to the roots that the alias names, or have the remote send its whole chain"
    return "set egress-proxy/remote-ca to its CA, or have the remote send its whole chain"


async def _as_the_client(
    question: Question, connector: Connector, first: Upstream, protocol: Protocol | None, sockets: ExitStack
) -> list[Step]:
    postgresql, web = protocol is Protocol.POSTGRESQL, protocol is Protocol.HTTP

    async def again() -> Socket:
        upstream = await in_fiber(connector.dialer.poller, connector.connect(first.target, [], postgresql))
        sockets.callback(upstream.close)
        return upstream.socket

    try:
        with trio.move_on_after(HANDSHAKE):
            if postgresql:
                await ask_for_tls(first.socket)
            steps = await passthrough_steps(
                first.socket, again, question.name, first.target, question.trust, web
            )
            return [_unless_unverified(step) for step in steps] if postgresql else steps
    except NoTls as refusal:
        return [Step("certificate", None, refusal.detail)]
    except Refusal as refusal:
        return [failed("certificate", refusal)]
    text = f"the remote did not answer TLS within {HANDSHAKE:.0f} s"
    return [doubt("certificate", text, "check the targetPort")]


def _unless_unverified(step: Step) -> Step:
    """PostgreSQL's clients check no certificate unless they are told to."""
    text = f"{step.text}, which matters with sslmode=verify-full"
    return doubt(step.name, text, step.cure) if step.result is Result.REMOTE_UNTRUSTED else step
