"""Follows a file or a folder as it changes."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import structlog
import trio

from egress_proxy.model.results import BadInput
from egress_proxy.sources.manifests import Unreadable, stamps

# Polling sees what inotify misses: a kubelet's swapped symlink, an editor's rename, a network mount.
POLL = 0.5  # seconds; an edit then takes effect within one

T = TypeVar("T")

log = structlog.get_logger()


class PartlyRead(BadInput):
    """Some files are at fault. `value` has what they last held, and all the others as they are now."""

    def __init__(self, errors: list[BadInput], value: Any) -> None:
        super().__init__("; ".join(map(str, errors[:5])))
        self.errors, self.value = errors, value


class Followed(Generic[T]):
    """Reads `path` now, and raises if that fails. A later failure keeps what was last applied."""

    def __init__(
        self, name: str, path: Path, load: Callable[[Path], T], apply: Callable[[T], Awaitable[None]]
    ) -> None:
        self.name = name
        self.up = True
        self.listed = trio.Event()
        self._path = path
        self._load = load
        self._apply = apply
        self._loaded = self._fingerprint()
        self._last_failure = ""
        self._first = [load(path)]

    async def relist(self) -> None:
        await self._apply(self._first.pop())
        self.listed.set()

    async def run(self) -> None:
        await self.relist()
        log.info(f"{self.name} loaded", path=str(self._path))
        while True:
            await self._reload(await trio.to_thread.run_sync(self._await_change, abandon_on_cancel=True))

    def _await_change(self) -> object:
        """Returns the new fingerprint, once that has been the same twice, and so is not of half a file."""
        previous = seen = self._loaded
        while seen == self._loaded or seen != previous:
            time.sleep(POLL if seen == self._loaded else 0.4 * POLL)
            trio.from_thread.check_cancelled()
            previous, seen = seen, self._fingerprint()
        return seen

    async def _reload(self, seen: object) -> None:
        try:
            value = await trio.to_thread.run_sync(self._load_unless_emptied, abandon_on_cancel=True)
        except Exception as error:
            if isinstance(error, PartlyRead):
                if self._fingerprint() != seen:
                    return
                await self._apply(error.value)
            if self.up or str(error) != self._last_failure:
                log.error(f"{self.name} not reloaded", cause=str(error))
            self.up, self._last_failure = False, str(error)
            errors = error.errors if isinstance(error, PartlyRead) else [error]
            self._loaded = None if any(isinstance(each, Unreadable) for each in errors) else seen
        else:
            if self._fingerprint() == seen:
                self._loaded = seen
                await self._use(value)

    def _load_unless_emptied(self) -> T:
        """`helm template > FILE` empties the file at once, and fills it later or never."""
        if self._path.is_file() and not self._path.stat().st_size:
            raise BadInput(f"{self._path} is empty; if that is meant, put a comment in it")
        return self._load(self._path)

    async def _use(self, value: T) -> None:
        await self._apply(value)
        self.up = True
        log.info(f"{self.name} loaded", path=str(self._path))

    def _fingerprint(self) -> object:
        found, errors = stamps(self._path)
        return found, list(map(str, errors))
