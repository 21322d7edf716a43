"""Asks a ready Pod of its ramp whether it can use an alias's Secrets. The controller never reads one."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import h11
import msgspec
import trio

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId, Endpoint, join_host_port
from egress_proxy.model.secrets.credentials import Auth
from egress_proxy.model.status.readiness import Readiness
from egress_proxy.model.status.secret_states import KIND, SecretState, describe, settings_of, token
from egress_proxy.sources.cluster.api import Api, ApiError, in_thread
from egress_proxy.sources.cluster.grants import is_granted
from egress_proxy.sources.cluster.ramps import admin_addresses

PAUSE = 3.0  # seconds between rounds; a ramp itself reads a Secret every 15
SOON = 0.5  # the same, while a question has had no answer
TRIES = 4  # rounds with no answer, before a Secret counts as not checked
PATIENCE = 2.0  # seconds for one ramp to answer
BATCH = 200  # questions in one request, which cost the ramp a few milliseconds
MAX_ANSWER = 1 << 16  # bytes

_REASONS = {SecretState.OUT_OF_DATE: "ClientCertExpired", SecretState.TOKEN_SERVER_DENIED: "HostDenied"}

Answer = tuple[SecretState, Auth | None]


class SecretChecks:
    name = "secret checks"
    up = True  # with no ramp to ask, each condition says so

    def __init__(self, api: Api, facts: Facts, changed: Callable[[AliasId], None]) -> None:
        self._api, self._facts, self._changed = api, facts, changed
        self._policy = facts.policy
        self._tokens: dict[AliasId, dict[str, str]] = {}  # by setting
        self._states: dict[str, SecretState] = {}
        self._kinds: dict[str, Auth | None] = {}
        self._misses = Counter[str]()
        self._news = trio.Event()
        self.listed = trio.Event()

    def service_changed(self, alias_id: AliasId, service: object, uid: str) -> None:
        before = self._tokens.pop(alias_id, {})
        if isinstance(service, Alias) and service.secrets:
            self._tokens[alias_id] = {name: token(uid, service, name) for name, _ in settings_of(service)}
            if self._tokens[alias_id] != before:
                self._news.set()
        self._forget(set(before.values()) - set(self._tokens.get(alias_id, {}).values()))

    def policy_changed(self) -> None:
        """One ramp's answers say nothing of another's grants."""
        before, self._policy = self._policy, self._facts.policy
        for alias_id, tokens in self._tokens.items():
            if before.of(alias_id.namespace).ramp != self._ramp_of(alias_id):
                self._forget(tokens.values())
                self._news.set()

    def _ramp_of(self, effective: AliasId) -> str:
        return self._policy.of(effective.namespace).ramp

    def _account_for(self, effective: Alias) -> str:
        return self._facts.ramps.account_of(self._ramp_of(effective.id))

    def _forget(self, tokens: Iterable[str]) -> None:
        for gone in tokens:
            self._states.pop(gone, None)
            self._kinds.pop(gone, None)
            self._misses.pop(gone, None)

    def _states_of(self, effective: AliasId) -> dict[str, SecretState | None]:
        return {name: self._states.get(asked) for name, asked in self._tokens.get(effective, {}).items()}

    def awaited(self, effective: AliasId) -> bool:
        return None in self._states_of(effective).values()

    def unchecked(self, effective: AliasId) -> bool:
        return SecretState.UNKNOWN in self._states_of(effective).values()

    def all_ok(self, effective: AliasId) -> bool:
        return all(state is SecretState.OK for state in self._states_of(effective).values())

    def auth(self, effective: AliasId) -> Auth | None:
        return self._kinds.get(self._tokens.get(effective, {}).get("credentials", ""))

    def fault(self, effective: Alias) -> Readiness | None:
        states = self._states_of(effective.id)
        for setting, secret_id in settings_of(effective):
            if (state := states.get(setting)) and state not in (SecretState.OK, SecretState.UNKNOWN):
                reason = _REASONS.get(state, "BadAlias")
                return Readiness(reason, describe(state, setting, secret_id, self._account_for(effective)))
        return None

    async def missing_grant(self, effective: Alias) -> Readiness | None:
        """Finds a Secret that the ramp may not read. This is the only check that needs no ramp."""
        account = self._account_for(effective)
        for setting, secret_id in settings_of(effective):
            if await in_thread(partial(is_granted, self._api, account, secret_id)) is False:
                message = describe(SecretState.NOT_GRANTED, setting, secret_id, account)
                return Readiness("BadAlias", message)
        return None

    async def relist(self) -> None:
        asked = {each: alias_id for alias_id, tokens in self._tokens.items() for each in tokens.values()}
        policy, answers = self._policy, await self._ask_each_ramp(asked) if asked else {}
        if policy is not self._policy:
            return
        for each, alias_id in asked.items():
            if each not in self._tokens.get(alias_id, {}).values():
                continue  # it was edited meanwhile
            before, (state, auth) = self._states.get(each), answers.get(each, (SecretState.UNKNOWN, None))
            self._misses[each] = self._misses[each] + 1 if state is SecretState.UNKNOWN else 0
            # Silence mends no fault.
            given_up = self._misses[each] >= TRIES and before in (None, SecretState.OK)
            is_news = (state, auth) != (before, self._kinds.get(each))
            if is_news and (state is not SecretState.UNKNOWN or given_up):
                self._states[each], self._kinds[each] = state, auth
                self._changed(alias_id)

    async def run(self) -> None:
        self.listed.set()
        while True:
            self._news = trio.Event()
            await self.relist()
            await trio.sleep(SOON)
            if not any(map(self.awaited, self._tokens)):
                with trio.move_on_after(PAUSE - SOON):
                    await self._news.wait()

    async def _ask_each_ramp(self, asked: Mapping[str, AliasId]) -> dict[str, Answer]:
        """All at once, in case one hangs. Each is believed only of its own aliases."""
        answers: dict[str, Answer] = {}

        async def ask(ramp: str, pods: Sequence[Endpoint]) -> None:
            tokens = [each for each, alias_id in asked.items() if self._ramp_of(alias_id) == ramp]
            said = await _ask(pods, tokens)
            answers.update((each, said[each]) for each in tokens if each in said)

        with suppress(ApiError):
            ramps = await in_thread(partial(admin_addresses, self._api, self._facts.ramps.namespace))
            async with trio.open_nursery() as nursery:
                for ramp, pods in ramps.items():
                    nursery.start_soon(ask, ramp, pods)
        return answers


async def _ask(pods: Sequence[Endpoint], tokens: Sequence[str]) -> dict[str, Answer]:
    answers: dict[str, Answer] = {}
    for pod in pods[:2]:  # replicas ask the same one, so they agree
        with suppress(OSError, trio.BrokenResourceError, trio.TooSlowError, h11.ProtocolError, ValueError):
            for start in range(0, len(tokens), BATCH):
                questions = " ".join(f"{each} {each}{KIND}" for each in tokens[start : start + BATCH])
                with trio.fail_after(PATIENCE):
                    body = await _post(pod, questions.encode())
                answers |= _decode(body)
            break
    return answers


def _decode(body: bytes) -> dict[str, Answer]:
    try:
        said = msgspec.json.decode(body, type=dict[str, str])
    except msgspec.DecodeError as error:
        raise ValueError(error) from None
    kinds = {each: Auth(said.pop(each)) for each in list(said) if each.endswith(KIND)}
    return {each: (SecretState(state), kinds.get(each + KIND)) for each, state in said.items()}


async def _post(ramp: Endpoint, body: bytes) -> bytes:
    http, answer, received = h11.Connection(h11.CLIENT), b"", 0
    headers = [("Host", join_host_port(*ramp)), ("Content-Length", str(len(body)))]
    async with await trio.open_tcp_stream(*ramp) as stream:
        await stream.send_all(
            http.send(h11.Request(method="POST", target="/secrets", headers=headers)) + body
        )
        while received <= MAX_ANSWER and not isinstance(event := http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                answer += event.data
            elif event is h11.NEED_DATA:
                http.receive_data(data := await stream.receive_some())
                received += len(data)
            elif not isinstance(event, h11.Response):
                break
    return answer
