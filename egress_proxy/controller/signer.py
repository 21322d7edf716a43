"""The controller's side of signing. It believes nothing in a request but its key and one name."""

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import timedelta

import structlog
import trio

from egress_proxy.certs.authority import Authority
from egress_proxy.certs.real_names import HostCa
from egress_proxy.certs.requests import read_request
from egress_proxy.controller.queue import Queue
from egress_proxy.controller.real_names import RealNameRoots
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.table import Table
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import LABEL, AliasId, quote
from egress_proxy.model.ramps import DEFAULT_RAMP
from egress_proxy.model.results import Refusal
from egress_proxy.sources.cluster.api import Api, ApiError, Json
from egress_proxy.sources.cluster.csr import CSRS, PATIENCE, SIGNER, USAGES, decided
from egress_proxy.sources.cluster.services import digest_service, service_path
from egress_proxy.sources.cluster.watch import Watch, revision
from egress_proxy.sources.mirror import Mirror

CATCH_UP = 1.0  # seconds

log = structlog.get_logger()


class _Denial(Exception):
    """Its arguments are a reason and a message."""


def _pending(request: Json) -> tuple[str, Json | None]:
    return request["metadata"]["name"], None if decided(request) else request


class Signer:
    def __init__(
        self,
        api: Api,
        authority: Callable[[], Authority],
        facts: Facts,
        real_names: RealNameRoots,
        lifetime: timedelta,
        listed: Callable[[], Awaitable[None]],
    ) -> None:
        """`listed` returns once all is known that says which ramps serve a namespace that is moving."""
        self._listed = listed
        self._api = api
        self._authority = authority
        self._facts, self._domains, self._real_names = facts, facts.table.domains, real_names
        self._lifetime = lifetime
        self.outcomes = Counter(signed=0, denied=0)
        self.queue = Queue("certificate", self._decide, self._recency)
        self._requests = Mirror[str, Json](lambda name, _: self.queue.add(name))
        self.watch = Watch(api, CSRS, _pending, self._requests, fieldSelector=f"spec.signerName={SIGNER}")

    def _recency(self, name: str) -> int:
        """The newest goes first: after an outage, nobody waits for the old ones any more."""
        return revision(request) if (request := self._requests.known.get(name)) else 0

    async def _decide(self, name: str) -> None:
        """Somebody else's approval counts for nothing. The writes fail if another replica's came first."""
        if not (request := self._requests.known.get(name)):
            return
        approved = any(each["type"] == "Approved" for each in request["status"].get("conditions", ()))
        try:
            alias, chain = await self._issue(request["spec"])
        except _Denial as denial:
            await self._mark(request, "Failed" if approved else "Denied", *denial.args)
            self.outcomes["denied"] += 1
            log.warning("denied", request=name, requester=request["spec"]["username"], cause=denial.args[1])
            return
        if not approved:
            why = "a reencrypt alias" if isinstance(alias, AliasId) else "listed, and intercepted"
            request = await self._mark(request, "Approved", "LiveAlias", f"{alias} is {why}")
        status = {**request["status"], "certificate": b64encode(chain).decode()}
        await self._api.call("PUT", f"{CSRS}/{name}/status", {**request, "status": status})
        self.outcomes["signed"] += 1
        log.info("signed", request=name, alias=str(alias))

    async def _issue(self, spec: Json) -> tuple[AliasId | str, bytes]:
        if not (ramp := self._facts.ramps.with_user(spec["username"])):
            account = self._facts.ramps.account_of(DEFAULT_RAMP)
            raise _Denial("NotTheRamp", f"only a ramp may ask, such as system:serviceaccount:{account}")
        if others := set(spec["usages"]) - {*USAGES, "key encipherment"}:
            raise _Denial("BadRequest", f"a leaf is not for {quote(min(others))}")
        try:
            alias, key = read_request(b64decode(spec["request"]), self._domains, self._real_names.names)
        except ValueError as error:
            raise _Denial("BadRequest", str(error)) from None
        lifetime = min(timedelta(seconds=spec.get("expirationSeconds", 0)) or self._lifetime, self._lifetime)
        try:
            if isinstance(alias, str):
                return alias, (await self._host_ca(alias, ramp)).issue(key, lifetime)
            if not (now := await self._as_it_is_now(alias)).reencrypts(alias):
                raise _Denial("NotAnAlias", f"{alias} is not a valid reencrypt alias")
            [exported] = [each for each in now if not now.imported(each)]
            if not self._serves(ramp, exported):
                with trio.move_on_after(PATIENCE):
                    await self._listed()
            if not self._serves(ramp, exported):
                raise _Denial("WrongRamp", f"{alias} is not served by the ramp {ramp}")
            return alias, self._authority().issue(alias, self._domains, key, lifetime)
        except Refusal as refusal:
            raise _Denial("NotPermitted", refusal.detail) from None

    async def _host_ca(self, host: str, ramp: str) -> HostCa:
        """Our watch names the aliases to look at, and may be a moment behind the ramp's."""
        for pause in 0, CATCH_UP:
            await trio.sleep(pause)
            table = self._facts.table
            own = [each for each in table.intercepting(host) if self._serves(ramp, each)]
            valid = [each for each in own if table.reencrypts(each.id)]
            for alias in valid[:2]:
                now = await self._as_it_is_now(alias.id)
                if now.intercepting(host) and now.reencrypts(alias.id) and host in self._real_names.cas:
                    return self._real_names.cas[host]
        raise _Denial("NotAnAlias", f"no valid alias of the ramp {ramp} intercepts {host}, or it has no root")

    def _serves(self, ramp: str, exported: Alias) -> bool:
        return self._facts.serves(ramp, exported.id.namespace)

    async def _as_it_is_now(self, alias_id: AliasId) -> Table:
        """From the API server, since the ramp's watch may be ahead of ours."""
        table = Table(self._domains)
        if alias := await self._read(alias_id):
            table.put(alias_id, alias)
            if (imported := table.imported(alias)) and all(map(LABEL.fullmatch, imported)):
                table.put(imported, await self._read(imported))
        return table

    async def _read(self, alias_id: AliasId) -> Alias | None:
        try:
            _, found = digest_service(await self._api.call("GET", service_path(alias_id)))
        except ApiError as error:
            if error.status == 404:
                return None
            raise
        return found if isinstance(found, Alias) else None

    async def _mark(self, request: Json, kind: str, reason: str, message: str) -> Json:
        condition = {"type": kind, "status": "True", "reason": reason, "message": message}
        status = {"conditions": [*request["status"].get("conditions", ()), condition]}
        path = f"{CSRS}/{request['metadata']['name']}/{'status' if kind == 'Failed' else 'approval'}"
        return await self._api.call("PUT", path, {**request, "status": status})
