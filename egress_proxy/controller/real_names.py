"""Keeps the intercepted hosts' CAs in a Secret of their own."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import structlog

from egress_proxy.certs import real_names
from egress_proxy.certs.authority import Files, certificates_in
from egress_proxy.certs.profiles import BACKDATE
from egress_proxy.certs.real_names import HostCas
from egress_proxy.controller.queue import Queue
from egress_proxy.model.aliases.table import Table
from egress_proxy.model.real_names import RealNames
from egress_proxy.model.results import BadInput
from egress_proxy.sources.cluster.api import Api, ApiError
from egress_proxy.sources.cluster.own_secrets import data_for, files_of, secrets_path, watch_secret

SECRET = "egress-proxy-real-names"
# In an upgrade two replicas have different lists. Neither takes away for this long what the other adds.
ROLLOUT = timedelta(minutes=10)

log = structlog.get_logger()


class RealNameRoots:
    def __init__(
        self,
        api: Api,
        namespace: str,
        listed: tuple[str, ...],
        table: Table,
        changed: Callable[[HostCas], None],
    ) -> None:
        self._api, self._secrets, self._table, self._changed = api, secrets_path(namespace), table, changed
        self.names = RealNames(listed)
        self.cas: HostCas = {}
        self._has_run = False
        self.queue = Queue("real names", self._write)
        # With nothing listed it needs no right to the Secret.
        self.sources = [watch_secret(api, namespace, SECRET, self._stored, SECRET)] if listed else []

    def refresh(self) -> None:
        self.queue.add(SECRET)

    def _stored(self, files: Files | None) -> None:
        self.cas = real_names.load(files or {}, self.names, self._table)
        self._changed(self.cas)
        self.refresh()

    async def _write(self, _: str) -> float | None:
        """A write fails if another replica's came first, so no host ever has two roots."""
        try:
            secret = await self._api.call("GET", f"{self._secrets}/{SECRET}")
        except ApiError as error:
            if error.status != 404 and (self.names.listed or error.status != 403):
                raise
            secret = {}
        stored = files_of(secret)
        spared = [
            host for host in stored if self._has_run and not self._lists(host) and _is_new(stored, host)
        ]
        files = real_names.to_store(stored, self.names, self._table, spared)
        if files != stored:
            if secret:
                await self._api.call("PUT", f"{self._secrets}/{SECRET}", {**secret, "data": data_for(files)})
            else:
                await self._api.call(
                    "POST", self._secrets, {"metadata": {"name": SECRET}, "data": data_for(files)}
                )
            log.info(
                "real names' roots",
                made=sorted(files.keys() - stored),
                withdrawn=sorted(stored.keys() - files),
            )
        self._has_run = True
        return ROLLOUT.total_seconds() if files or stored else None

    def _lists(self, host: str) -> bool:
        return self.names.lists(host, self._table.domains)


def _is_new(stored: Files, host: str) -> bool:
    with suppress(BadInput):
        return datetime.now(UTC) < certificates_in(stored, host)[0].not_valid_before_utc + BACKDATE + ROLLOUT
    return False
