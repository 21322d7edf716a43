"""Keeps the roots in a ConfigMap in each namespace, for Pods to mount."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import structlog

from egress_proxy.certs.authority import ROOTS, Authority
from egress_proxy.certs.bundle import BUNDLE, REAL_NAME, TRUST, TRUSTSTORE, labelled, trust_files
from egress_proxy.certs.real_names import HostCa, serial_of
from egress_proxy.controller.hashed_roots import hashed_roots
from egress_proxy.controller.queue import Deference, Queue
from egress_proxy.model.ramps import Steering
from egress_proxy.model.real_names import RealNames
from egress_proxy.sources.cluster.api import Api, ApiError, Json
from egress_proxy.sources.cluster.configmaps import (
    annotations_for,
    config_maps,
    data_of,
    real_names_in,
    steering_in,
    watch_config_maps,
)
from egress_proxy.sources.cluster.namespaces import watch_namespaces
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.mirror import Mirror

MANAGED = {"app.kubernetes.io/managed-by": "egress-proxy"}
REFUSALS = (400, 403, 422)  # from RBAC, a quota, an admission webhook or a policy
# Seconds until the next try. A starting API server refuses for a moment, and a managed namespace for ever.
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 1800.0
KINDS = 16  # of content that are kept, at half a megabyte each; most namespaces share one
_BEGIN = b"-----BEGIN"

log = structlog.get_logger()


@dataclass(frozen=True)
class _Copy:
    content: int  # a hash, since there may be thousands of them
    ours: bool
    roots: int | None  # a hash of the cluster's own roots alone, if the rest looks whole
    version: str | None
    immutable: bool
    real_roots: frozenset[int]  # a hash of each intercepted host's root
    real_names: RealNames | None  # what the ramps are told
    steering: Steering  # likewise


def _copy(config_map: Json) -> _Copy:
    # Only the trust store's size is compared: it is salted, so each replica's is different.
    hashed = dict(config_map.get("binaryData") or {})
    store = hashed.pop(TRUSTSTORE, "")
    labels = config_map["metadata"].get("labels") or {}
    data = data_of(config_map)
    whole = store and data.keys() == {ROOTS, BUNDLE} and data[BUNDLE].startswith(data[ROOTS] + "-----BEGIN")
    ours, *others = data.get(ROOTS, "").split(REAL_NAME)
    blocks = {_BEGIN + each for each in ours.encode().split(_BEGIN)}  # a tenant may write a megabyte here
    our_files = frozenset(item for item in hashed.items() if b64decode(item[1]) in blocks)
    return _Copy(
        hash((frozenset(data.items()), frozenset(hashed.items()), len(store))),
        MANAGED.items() <= labels.items(),
        hash((ours, our_files)) if whole else None,
        config_map["metadata"].get("resourceVersion"),
        bool(config_map.get("immutable")),
        frozenset(hash(REAL_NAME + each) for each in others),
        real_names_in(config_map),
        steering_in(config_map),
    )


def _contents(authority: Authority, host_cas: tuple[HostCa, ...]) -> Json:
    files = trust_files(authority, host_cas)
    binary = {
        TRUSTSTORE: files.pop(TRUSTSTORE),
        **hashed_roots([*authority.roots, *(ca.root for ca in host_cas)]),
    }
    return {
        "binaryData": {name: b64encode(content).decode() for name, content in binary.items()},
        "data": {name: content.decode() for name, content in files.items()},
    }


class TrustPublisher:
    def __init__(self, api: Api, selector: str, ramp_namespace: str) -> None:
        self._api = api
        self._ramp_namespace = ramp_namespace
        self.host_cas_for: Callable[[str], tuple[HostCa, ...]] = lambda _: ()  # by namespace
        self.copy_changed: Callable[[str], None] = lambda _: None
        self._real_names = RealNames()
        self._proposal: tuple[Steering, Steering] = {}, {}
        self._deference = Deference[str]()
        self._pauses: dict[str, float] = {}  # of the namespaces that refuse
        self._always_immutable: set[str] = set()  # where admission makes even a new copy so
        self.queue = Queue("trust ConfigMap", self._publish)
        self._selected = Mirror[str, bool](lambda namespace, _: self.queue.add(namespace))
        self._copies = Mirror[str, _Copy](self._copy_changed)
        self.copies_watch = watch_config_maps(api, TRUST, _copy, self._copies)
        self.watches: list[Watch[str, Any]] = [
            watch_namespaces(api, "namespaces", selector, self._selected),
            self.copies_watch,
        ]

    def _copy_changed(self, namespace: str, _: _Copy | None) -> None:
        self.queue.add(namespace)
        self.copy_changed(namespace)

    def has_published(self, namespace: str, ca: HostCa) -> bool:
        """To that namespace's Pods, and to the ramps."""
        theirs, ramps = (self._copies.known.get(each) for each in (namespace, self._ramp_namespace))
        told = ramps and ramps.real_names and ramps.real_names.issuers.get(ca.host)
        return bool(theirs and hash(labelled(ca).decode()) in theirs.real_roots) and told == serial_of(
            ca.signer.certificate
        )

    def follow_real_names(self, names: RealNames) -> None:
        self._real_names = names
        self.queue.add(self._ramp_namespace)

    @property
    def steering(self) -> Steering:
        """As the ramps know it."""
        copy = self._copies.known.get(self._ramp_namespace)
        return copy.steering if copy else {}

    def propose(self, stored: Steering, steering: Steering) -> None:
        """It lapses if another replica's is stored first."""
        self._proposal = stored, steering
        if steering != stored:
            self.queue.add(self._ramp_namespace)

    def publish(self, authority: Authority) -> None:
        self._contents = lru_cache(KINDS)(partial(_contents, authority))
        for namespace in (self._ramp_namespace, *self._selected.known):
            self.queue.add(namespace)

    def _wanted(self, namespace: str) -> Json:
        steering = self._proposal[1] if self._proposal[0] == self.steering else self.steering
        told = annotations_for(self._real_names, steering) if namespace == self._ramp_namespace else {}
        metadata = {"name": TRUST, "labels": MANAGED} | ({"annotations": told} if told else {})
        return {"metadata": metadata, **self._contents(self.host_cas_for(namespace))}

    @property
    def published_before(self) -> bool:
        copy = self._copies.known.get(self._ramp_namespace)
        return bool(copy and copy.ours)

    async def _publish(self, namespace: str) -> float | None:
        try:
            again = await self._reconcile(namespace)
        except ApiError as error:
            if error.status not in REFUSALS:
                raise
            if not (pause := self._pauses.get(namespace, 0)):
                log.warning("trust ConfigMap not written", object=namespace, cause=str(error))
            self._pauses[namespace] = min(pause * 2 or FIRST_PAUSE, LONGEST_PAUSE)
            return self._pauses[namespace]
        self._pauses.pop(namespace, None)
        return again

    async def _reconcile(self, namespace: str) -> float | None:
        copy, path = self._copies.known.get(namespace), config_maps(namespace)
        if namespace not in self._selected.known and namespace != self._ramp_namespace:
            self._always_immutable.discard(namespace)
            if copy and copy.ours:
                await self._api.call("DELETE", f"{path}/{TRUST}")
        elif not self._selected.known.get(namespace, True):
            pass  # it is being deleted
        elif not copy:
            await self._create(namespace)
        elif copy.immutable and namespace not in self._always_immutable:
            await self._recreate(namespace, copy)  # now, since a kubelet stops following an immutable one
        elif replace(copy, version=None, immutable=False) != (
            wanted := _copy(body := self._wanted(namespace))
        ):
            # If the cluster's roots are right, the other replica probably has another release or list.
            if copy.roots == wanted.roots and (pause := self._deference.wait(namespace, wanted)):
                return pause
            if copy.immutable:
                await self._recreate(namespace, copy)
            else:
                metadata = {**body["metadata"], "resourceVersion": copy.version}
                await self._api.call("PUT", f"{path}/{TRUST}", {**body, "metadata": metadata})
            self._deference.agreed(namespace, wanted)
        return None

    async def _create(self, namespace: str) -> None:
        if (await self._api.call("POST", config_maps(namespace), self._wanted(namespace))).get("immutable"):
            self._always_immutable.add(namespace)
        else:
            self._always_immutable.discard(namespace)

    async def _recreate(self, namespace: str, copy: _Copy) -> None:
        """The dry run keeps the old copy in a namespace that would refuse a new one."""
        path = config_maps(namespace)
        try:
            await self._api.call("POST", path, self._wanted(namespace), dryRun="All")
        except ApiError as error:
            if error.status != 409:  # admission has passed it, and only the name is taken
                raise
        unchanged = {"preconditions": {"resourceVersion": copy.version}}
        try:
            await self._api.call("DELETE", f"{path}/{TRUST}", unchanged)
        except ApiError as error:
            if error.status != 404:  # another replica came first
                raise
        await self._create(namespace)
        log.info("replaced an immutable trust ConfigMap", namespace=namespace)
