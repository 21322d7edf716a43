"""The ramp's side of signing: it asks through the CSR API, and so never holds a CA's key."""

import random
from base64 import b64decode, b64encode
from secrets import token_hex
from time import monotonic
from weakref import WeakValueDictionary

import trio

from egress_proxy.certs.profiles import PrivateKey
from egress_proxy.certs.requests import write_request
from egress_proxy.model.real_names import Subject
from egress_proxy.model.results import Refusal, Result
from egress_proxy.sources.cluster.api import Api, ApiError, Json

SIGNER = "egress-proxy.internal/aliases"
CSRS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
USAGES = ["digital signature", "server auth"]

PATIENCE = 20.0  # seconds; a signer that is up answers in some 30 ms
HOLD_OFF = 2.0  # seconds that a failure is remembered: a client's retry loop must not fill etcd
# Requests that are not decided yet. A ramp cannot delete one, so those that it gave up on count too.
MAX_OPEN = 32
MAX_OPEN_PER_NAMESPACE = 8
FIRST_POLL, LONGEST_POLL = 0.02, 1.0  # seconds


def refused(request: Json) -> str | None:
    for condition in request.get("status", {}).get("conditions", ()):
        if condition["type"] in ("Denied", "Failed"):
            return str(condition.get("message") or condition["type"])
    return None


def decided(request: Json) -> bool:
    return bool(request.get("status", {}).get("certificate") or refused(request))


class CsrIssuer:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._failures: dict[Subject, tuple[float, str]] = {}
        self._open: dict[str, str] = {}  # each request's name, and its alias's namespace
        self._abandoned: set[str] = set()  # those of them that nobody waits for
        self._turns = trio.CapacityLimiter(MAX_OPEN)
        self._turns_of = WeakValueDictionary[str, trio.CapacityLimiter]()

    async def issue(self, alias: Subject, key: PrivateKey) -> bytes:
        now = monotonic()
        self._failures = {each: failure for each, failure in self._failures.items() if failure[0] > now}
        if alias not in self._failures:
            cause = "the signer did not answer; is the controller running, and the API server not overloaded?"
            try:
                with trio.move_on_after(PATIENCE):
                    request = await self._ask(alias, key)
                    if not (denial := refused(request)):
                        return b64decode(request["status"]["certificate"])
                    cause = f"the signer refused: {denial}"
            except ApiError as error:
                cause = f"cannot ask for a leaf: {error}"
            self._failures[alias] = monotonic() + HOLD_OFF, cause
        raise Refusal(Result.NO_CERTIFICATE, self._failures[alias][1])

    async def _ask(self, alias: Subject, key: PrivateKey) -> Json:
        """A namespace's aliases queue among themselves first, so another's wait behind only a few."""
        own_turns = self._turns_of.setdefault(alias.namespace, trio.CapacityLimiter(MAX_OPEN_PER_NAMESPACE))
        async with own_turns, self._turns:
            await self._make_room(alias.namespace)
            # The name is chosen here, so that a request is counted even if the answer to its POST is lost.
            prefix = f"egress-proxy-{alias.namespace}-{alias.name}-"
            self._open[name := prefix + token_hex(5)] = alias.namespace
            try:
                request = await self._file({"name": name, "generateName": prefix}, write_request(alias, key))
            except BaseException:
                self._abandoned.add(name)
                raise
            del self._open[name]
            return request

    async def _file(self, metadata: Json, pem: bytes) -> Json:
        """Polls, because a watch would need the right to list everybody's requests."""
        spec = {"signerName": SIGNER, "usages": USAGES, "request": b64encode(pem).decode()}
        request = await self._api.call("POST", CSRS, {"metadata": metadata, "spec": spec})
        pause = FIRST_POLL
        while not decided(request):
            await trio.sleep(pause := min(pause * 1.3, LONGEST_POLL))
            request = await self._api.call("GET", f"{CSRS}/{metadata['name']}")
        return request

    async def _make_room(self, namespace: str) -> None:
        pause = FIRST_POLL
        while in_the_way := self._in_the_way(namespace):
            abandoned = list(self._abandoned.intersection(in_the_way))
            if abandoned and await self._is_closed(name := random.choice(abandoned)):
                self._abandoned.discard(name)
                self._open.pop(name, None)
            else:
                await trio.sleep(pause := min(pause * 1.3, LONGEST_POLL))

    def _in_the_way(self, namespace: str) -> list[str]:
        own = [name for name, owner in self._open.items() if owner == namespace]
        if len(own) >= MAX_OPEN_PER_NAMESPACE:
            return own
        return list(self._open) if len(self._open) >= MAX_OPEN else []

    async def _is_closed(self, name: str) -> bool:
        try:
            return decided(await self._api.call("GET", f"{CSRS}/{name}"))
        except ApiError as error:
            if error.status == 404:
                return True
            raise
