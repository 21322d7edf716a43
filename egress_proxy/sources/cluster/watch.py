"""Keeps a local copy of some objects: restart for ever, list then resume, read one stream.

After etcd is restored from a backup, a watch resumes with no error, in a history that is not the one it
followed. So it lists again when the server's revision is behind its own; and, since that revision may have
caught up already, whenever it was cut off. A restore stops every API server, so it either ends a watch early
or leaves a gap before the next. Both count as being cut off.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from time import monotonic, sleep
from typing import Any, Generic, TypeVar

import structlog
import trio

from egress_proxy.sources.cluster.api import Api, ApiError, Json, in_thread
from egress_proxy.sources.mirror import Mirror

PAGE = 250  # parsing a page holds the interpreter, and traffic waits for that long
FIRST_PAGES = 4  # times as large, in the first list: no traffic waits yet, and each page costs etcd a scan
WORK, REST = 0.002, 0.0005  # seconds, in a later list. On one core, traffic waits until the thread rests.
STREAM = 20  # seconds after which the server is asked to end a watch
SILENCE = STREAM + 5  # so one that says nothing for this long is dead
FIRST_PAUSE, LONGEST_PAUSE = 0.2, 5.0
RELIST = 30.0  # seconds between two lists for being cut off; with one STREAM, still under a minute
LISTING_SHARE = 0.05  # of the time, at most, that such lists may take from a struggling API server
GAP = 1.0  # seconds between two watches; no API server restarts as quickly
PROBE = 3.0  # seconds that asking for the revision may hold up the next watch

K = TypeVar("K")
V = TypeVar("V")
Behind = Callable[[float | None], None]

log = structlog.get_logger()


def pages(api: Api, path: str, query: Mapping[str, object], size: int, shape: Any) -> Iterator[Json]:
    more: dict[str, object] = {"limit": size}
    while True:
        yield (page := api.request("GET", path, None, {**query, **more}, shape))
        if not (token := page["metadata"].get("continue")):
            return
        more["continue"] = token


def _with_rests(items: Iterable[Json]) -> Iterator[Json]:
    rested = 0.0
    for item in items:
        if monotonic() > rested + WORK:
            sleep(REST)
            rested = monotonic()
        yield item


def revision(item: Json) -> int:
    """An object's or a list's resourceVersion, which grows with each write; 0 if it is no number."""
    return _number(item["metadata"]["resourceVersion"])


def _number(version: str | None) -> int:
    return int(version) if version and version.isdecimal() else 0


class Watch(Generic[K, V]):
    """`digest` turns an object into a key and the little that is kept of it, or None to leave it out.

    `probe` is a cheaper path than `path` at which to ask for the server's revision.
    `behind` is told since when no change has been heard of, and then None when they are heard of again.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        digest: Callable[[Json], tuple[K, V | None]],
        mirror: Mirror[K, V],
        name: str | None = None,
        page: int = PAGE,
        shape: Any = Json,
        probe: str | None = None,
        behind: Behind = lambda _: None,
        **query: str,
    ) -> None:
        self._api = api
        self._path = path
        self._digest = digest
        self._mirror = mirror
        self._query = query
        self._version: str | None = None
        self._pause = FIRST_PAUSE
        self._page, self._shape, self._probe = page, shape, probe
        self._cut_off = False  # since the last list
        self._next_relist = 0.0
        self._heard = 0.0  # when the server last spoke
        self._behind, self._is_behind = behind, False
        self.name = name or path.rpartition("/")[2]
        self.up = False
        self.listed = trio.Event()

    async def run(self) -> None:
        while True:
            try:
                if self._cut_off and monotonic() >= self._next_relist:
                    self._version = None
                if not self._version:
                    await self.relist()
                    log.info("listed", source=self.name, kept=len(self._mirror.known))
                before = self._version
                await in_thread(self._stream)
                if not self._cut_off:
                    self._catch_up()
                if self._version == before and not self._cut_off and await self._is_ahead():
                    log.warning("the API server has gone back in time; listing again", source=self.name)
                    self._version = None
                await trio.sleep(FIRST_PAUSE / 4)  # a server that ends each watch at once must not spin us
            except ApiError as error:
                await self._recover(error)
            except Exception as error:  # a credential plug-in failed, or the answer had another shape
                self._version = None
                await self._recover(ApiError(0, repr(error)))

    async def relist(self) -> None:
        started = monotonic()
        self._fall_behind()
        changes, self._version = await in_thread(self._read_pages)
        await self._mirror.apply(changes)
        self._heard = now = monotonic()
        if self._cut_off:
            self._cut_off, self._next_relist = False, now + max(RELIST, (now - started) / LISTING_SHARE)
        self._catch_up()
        self.up = True
        self.listed.set()

    def _catch_up(self) -> None:
        if self._is_behind:
            self._is_behind = False
            self._behind(None)

    def _fall_behind(self) -> None:
        """A watch with no events is up to date until it fails, unless it fails by its silence."""
        if self.listed.is_set() and not self._is_behind:
            self._is_behind, now = True, monotonic()
            self._behind(self._heard if now - self._heard >= SILENCE else now)

    async def _is_ahead(self) -> bool:
        """Any list tells the revision. This one has no selector that would make the server scan."""
        query: dict[str, object] = {"limit": 1}
        if (selector := self._query.get("fieldSelector", "")).startswith("metadata.name="):
            # RBAC may allow no other list. No object has the label, so none is sent.
            query = {"fieldSelector": selector, "labelSelector": "egress-proxy/none"}
        with trio.move_on_after(PROBE):
            listed = await self._api.call("GET", self._probe or self._path, **query)
            return 0 < revision(listed) < _number(self._version)
        return False

    async def _recover(self, error: ApiError) -> None:
        self._fall_behind()
        # 410: our place in its history is gone. 504: we are ahead of it.
        if error.status in (410, 504):
            self._version = None
        elif self._version and error.status != 429:
            self._cut_off = True
        if error.status != 410:
            self.up = False
            log.warning("cannot watch; keeping what is known", source=self.name, cause=str(error))
        await trio.sleep(self._pause * random.uniform(0.5, 1))
        self._pause = min(self._pause * 2, LONGEST_PAUSE)

    def _read_pages(self) -> tuple[dict[K, V | None], str]:
        version, first = "", not self.listed.is_set()
        size = self._page * (FIRST_PAGES if first else 1)

        def listing() -> Iterator[tuple[K, V | None]]:
            nonlocal version
            for page in pages(self._api, self._path, self._query, size, self._shape):
                version = page["metadata"]["resourceVersion"]
                yield from map(self._digest, page["items"] if first else _with_rests(page["items"]))

        return self._mirror.differences(listing()), version

    def _stream(self) -> None:
        query = {"watch": 1, "allowWatchBookmarks": 1, "timeoutSeconds": STREAM, **self._query}
        started = None
        for events in self._api.stream(self._path, {**query, "resourceVersion": self._version}, SILENCE):
            if not started:
                started = monotonic()
                self._cut_off |= started - self._heard > GAP
            self._heard = monotonic()
            for event in events:
                if event["type"] == "ERROR":  # which arrives inside a 200
                    raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
            changes = [self._change(event) for event in events if event["type"] != "BOOKMARK"]
            try:
                trio.from_thread.run_sync(partial(self._apply, changes))
            except (trio.Cancelled, trio.RunFinishedError):
                return
            if events:
                self._version = events[-1]["object"]["metadata"]["resourceVersion"]
                self._pause = FIRST_PAUSE
        self._heard = monotonic()
        self._cut_off |= self._heard - (started or 0) < STREAM - GAP  # as when the server shuts down

    def _change(self, event: Json) -> tuple[K, V | None]:
        key, value = self._digest(event["object"])
        return key, None if event["type"] == "DELETED" else value

    def _apply(self, changes: list[tuple[K, V | None]]) -> None:
        self.up = True
        for key, value in changes:
            self._mirror.put(key, value)
        if changes:  # an answer alone proves nothing, since a 410 may follow it
            self._catch_up()
