"""The Secrets that aliases name. Each is polled: that needs only `get`, and a watch would take a thread."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import structlog
import trio

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.secrets.secret import ELSEWHERE, Secret, SecretId, missing, not_granted
from egress_proxy.sources.cluster.api import Api, ApiError, in_thread
from egress_proxy.sources.secrets import digest_secret

REFRESH = 15.0  # seconds between two reads of a Secret
RETRY = 5.0  # the same, after a read that failed
READERS = 4  # threads, however many Secrets there are
PER_TURN = 25  # Secrets of one namespace, before the others have their turn
TURN = 0.5  # seconds

log = structlog.get_logger()


@dataclass(slots=True)
class _Entry:
    due: float = 0.0
    value: Secret | None = None  # until it has been asked for once
    version: int | None = None  # a hash of the Secret, if `value` is its own
    doubted: bool = False  # the last read was refused


class Secrets:
    """Services pass through it, so that an alias is never seen ahead of its Secrets."""

    name = "secrets"

    def __init__(self, api: Api, facts: Facts, put: Callable[[Kind, Any, Any], None]) -> None:
        """`facts` say which namespaces are this ramp's. It reads no other's Secrets."""
        self._api, self._facts, self._put = api, facts, put
        self._placed = facts.policy, facts.steering
        self._entries: dict[SecretId, _Entry] = {}
        self._named: dict[AliasId, set[SecretId]] = {}  # by the aliases in force
        self._waiting: dict[AliasId, Alias] = {}
        self._wake = trio.Event()
        self.services_listed = trio.Event()
        self.listed = trio.Event()
        self.up = True

    def put_service(self, key: AliasId, service: object) -> None:
        self._waiting.pop(key, None)
        named = service.secrets if isinstance(service, Alias) else set()
        entries = [self._entries.setdefault(secret_id, _Entry()) for secret_id in named]
        if isinstance(service, Alias) and not all(entry.value for entry in entries):
            self._waiting[key] = service
            self._wake.set()
            return
        self._named.pop(key, None)
        if named:
            self._named[key] = named
        self._put(Kind.SERVICE, key, service)

    async def relist(self) -> None:
        while self._waiting:
            await self._take_turn()

    async def run(self) -> None:
        await self.services_listed.wait()
        await self.relist()
        self.listed.set()
        while True:
            with trio.move_on_after(TURN):
                await self._wake.wait()
            self._wake = trio.Event()
            await self._take_turn()

    async def _take_turn(self) -> None:
        self._forget_unnamed()
        self._follow_moves()
        now, taken, due = monotonic(), Counter[str](), []
        for secret_id in sorted((key for key, e in self._entries.items() if e.due <= now), key=self._due):
            taken[secret_id.namespace] += 1
            if taken[secret_id.namespace] <= PER_TURN:
                due.append(secret_id)
        due.reverse()

        async def reader() -> None:
            while due:
                await self._read(due.pop())

        async with trio.open_nursery() as nursery:
            for _ in range(min(READERS, len(due))):
                nursery.start_soon(reader)
        for key, alias in list(self._waiting.items()):
            self.put_service(key, alias)

    def _is_ours(self, secret_id: SecretId) -> bool:
        return self._facts.serves(self._facts.ramp_name, secret_id.namespace)

    def _follow_moves(self) -> None:
        if self._placed != (placed := (self._facts.policy, self._facts.steering)):
            self._placed = placed
            for secret_id, entry in self._entries.items():
                if self._is_ours(secret_id) == (entry.value is ELSEWHERE):
                    entry.due = 0

    def _due(self, secret_id: SecretId) -> float:
        return self._entries[secret_id].due

    def _forget_unnamed(self) -> None:
        wanted = set().union(*self._named.values(), *(alias.secrets for alias in self._waiting.values()))
        for secret_id in self._entries.keys() - wanted:
            if self._entries.pop(secret_id).value:
                self._put(Kind.SECRET, secret_id, None)
        self.up |= not self._entries

    async def _read(self, secret_id: SecretId) -> None:
        entry, pause = self._entries[secret_id], REFRESH
        try:
            if self._is_ours(secret_id):
                value, entry.version = await in_thread(partial(self._get, secret_id, entry))
                entry.doubted, self.up = False, True
            else:
                value, entry.version = ELSEWHERE, None
        except Exception as error:  # a credential plug-in may raise anything
            value, pause = self._after_failure(secret_id, entry, error), RETRY
        entry.due = monotonic() + pause * random.uniform(0.8, 1)
        if value != entry.value:
            entry.value = value
            self._put(Kind.SECRET, secret_id, value)

    def _get(self, secret_id: SecretId, entry: _Entry) -> tuple[Secret, int]:
        path = f"/api/v1/namespaces/{secret_id.namespace}/secrets/{secret_id.name}"
        secret = self._api.request("GET", path, None, {})
        version = hash(repr(secret))  # a restored etcd gives out the same resourceVersions again
        return (version == entry.version and entry.value) or digest_secret(secret_id, secret), version

    def _after_failure(self, secret_id: SecretId, entry: _Entry, error: Exception) -> Secret:
        status = error.status if isinstance(error, ApiError) else 0
        if status not in (403, 404):
            if self.up:
                log.warning("cannot watch; keeping what is known", source=self.name, cause=str(error))
            self.up = entry.doubted = False
            return entry.value or Secret.unusable("has not been read", "see that the API server answers")
        self.up = True
        # An API server refuses everyone for a moment as it starts, and a Secret may be being replaced.
        if entry.value and entry.version and not entry.doubted:
            entry.doubted = True
            return entry.value
        entry.version = None
        if status == 404:
            return missing(secret_id, "does not exist")
        facts = self._facts
        ramp = facts.ramp_name or facts.policy.of(secret_id.namespace).ramp
        return not_granted(secret_id, facts.ramps.account_of(ramp))
