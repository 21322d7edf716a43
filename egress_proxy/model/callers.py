"""Who is calling: the Pod that has the source address, and the links that it declared."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from egress_proxy.model.names import LABEL, AliasId, quote
from egress_proxy.model.parsers import PREFIX, split_list

EVERYTHING = "*"  # as a link's name: every alias of the Pod's own namespace

MAX_LINKS = 256

Links = tuple[AliasId, ...]
PodId = tuple[str, str]  # namespace, name


class Scope(NamedTuple):
    """All of a caller that decides where it may go, so that a Deployment's Pods share their decisions."""

    namespace: str
    links: Links | None  # None for an address range, which has nowhere to declare any
    blocked: bool = False
    unconfirmed: bool = False  # the address may have passed to another Pod, unseen


class Caller(NamedTuple):
    scope: Scope
    pod: str | None = None


class Pod(Struct, frozen=True, gc=False):
    """There may be 150,000, and each that the garbage collector knew of would lengthen its pauses."""

    addresses: tuple[str, ...]
    links: Links
    created: int  # Unix time
    gone_at: float | None  # if it is terminating: when its grace runs out
    account: str  # its ServiceAccount's name
    blocked: bool = False


def parse_links(text: str, namespace: str) -> tuple[Links, list[str]]:
    """The links, and what was wrong with the rest."""
    links, problems = [], []
    items = split_list(text.lower())
    if len(items) > MAX_LINKS:
        problems.append(f"{PREFIX}links: only the first {MAX_LINKS} count; * declares a whole namespace")
    for item in items[:MAX_LINKS]:
        owner, _, name = (part.strip() for part in item.rpartition("/"))
        link = AliasId(owner or namespace, name)
        if item == EVERYTHING or all(map(LABEL.fullmatch, link)):
            links.append(link)
        else:
            problems.append(f"{PREFIX}links: {quote(item)} is not NAME, NAMESPACE/NAME or *")
    return tuple(dict.fromkeys(links)), problems


class Pods:
    def __init__(self) -> None:
        self._pods: dict[PodId, Pod] = {}
        self._at: dict[str, PodId] = {}  # who has each address
        self._rivals: dict[str, list[PodId]] = {}  # of the few that several Pods show
        self.addresses = self._at.keys()

    def __contains__(self, address: str) -> bool:
        return address in self._at

    def __iter__(self) -> Iterator[PodId]:
        return iter(self._pods)

    def get(self, pod_id: PodId) -> Pod | None:
        return self._pods.get(pod_id)

    def put(self, pod_id: PodId, pod: Pod | None) -> None:
        old = self._pods.pop(pod_id, None)
        for address in old.addresses if old else ():
            self._settle(address, [other for other in self._holders(address) if other != pod_id])
        if pod:
            self._pods[pod_id] = pod
            for address in pod.addresses:
                self._settle(address, [*self._holders(address), pod_id])

    def _holders(self, address: str) -> list[PodId]:
        return self._rivals.get(address) or ([self._at[address]] if address in self._at else [])

    def _settle(self, address: str, holders: list[PodId]) -> None:
        """An address is reused before its last Pod's record goes. A live Pod wins, then the newer one."""
        self._at.pop(address, None)
        self._rivals.pop(address, None)
        if holders:
            self._at[address] = max(holders, key=self._claim)
        if len(holders) > 1:
            self._rivals[address] = holders

    def at(self, address: str) -> Caller | None:
        if not (pod_id := self._at.get(address)):
            return None
        pod = self._pods[pod_id]
        if pod.gone_at and pod.gone_at < time.time():
            return None
        return Caller(Scope(pod_id[0], pod.links, pod.blocked), pod_id[1])

    def account_at(self, address: str) -> str | None:
        """The ServiceAccount of the Pod that has the address, as NAMESPACE:NAME."""
        if not (caller := self.at(address)):
            return None
        namespace = caller.scope.namespace
        return f"{namespace}:{self._pods[namespace, caller.pod or ''].account}"

    def _claim(self, pod_id: PodId) -> tuple[bool, int]:
        pod = self._pods[pod_id]
        return pod.gone_at is None, pod.created
