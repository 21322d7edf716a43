"""The leaves that a ramp serves: asked for on first use, kept within a bound, renewed early."""

import random
import ssl
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import lru_cache, partial
from typing import Protocol

import structlog
import trio
from cryptography import x509

from egress_proxy.certs.authority import Authority, issued_by
from egress_proxy.certs.contexts import server_context
from egress_proxy.certs.profiles import BACKDATE, PrivateKey, key_pem, new_key
from egress_proxy.certs.real_names import HostCas, serial_of
from egress_proxy.model.real_names import RealName, Subject
from egress_proxy.model.results import Refusal, Result
from egress_proxy.single_flight import SingleFlight
from egress_proxy.ticks import tick

MAX_LEAVES = 4096  # whatever the memory, since each is a request to the signer twice a day
RENEWING = 8  # at a time, which matters after a rotation
RETRY = 10.0  # seconds between attempts to renew; there are some twelve hours to succeed in

log = structlog.get_logger()


class Issuer(Protocol):
    async def issue(self, subject: Subject, key: PrivateKey) -> bytes:
        """Returns the PEM chain, leaf first, that certifies `key` for `subject`. Raises Refusal."""


class EmbeddedIssuer:
    """Signs in this process."""

    def __init__(self, authority: Authority, domains: Sequence[str], lifetime: timedelta) -> None:
        self.authority = authority
        self.host_cas: HostCas = {}
        self._domains = domains
        self._lifetime = lifetime

    async def issue(self, subject: Subject, key: PrivateKey) -> bytes:
        if not isinstance(subject, RealName):
            return self.authority.issue(subject, self._domains, key.public_key(), self._lifetime)
        if subject.host not in self.host_cas:
            raise Refusal(Result.NO_CERTIFICATE, f"{subject.host} has no root")
        return self.host_cas[subject.host].issue(key.public_key(), self._lifetime)


class Leaf:
    def __init__(self, key: PrivateKey, chain: bytes, now: float) -> None:
        certificates = x509.load_pem_x509_certificates(chain)
        certificate, self.top = certificates[0], certificates[-1]
        self.stale = False  # it leads to a root that no longer signs
        self.expires = certificate.not_valid_after_utc.timestamp()
        issued = min(now, (certificate.not_valid_before_utc + BACKDATE).timestamp())
        self.renew_at = now + (self.expires - issued) * random.uniform(0.45, 0.5)
        # A context for each ALPN choice: OpenSSL reads that during the handshake, so it cannot be
        # changed on a shared one. Session tickets are the context's too, so they stay with one alias.
        self.context: Callable[[str | None], ssl.SSLContext] = lru_cache(maxsize=4)(
            partial(server_context, key_pem(key) + chain)
        )


class Leaves:
    def __init__(
        self,
        nursery: trio.Nursery,
        issuer: Issuer,
        limit: int = MAX_LEAVES,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._issuer = issuer
        self._limit = limit
        self._clock = clock
        self._held: OrderedDict[Subject, Leaf] = OrderedDict()
        self._issuing = SingleFlight(nursery, self._issue)
        self._root: x509.Certificate | None = None

    def __len__(self) -> int:
        return len(self._held)

    def __iter__(self) -> Iterator[Subject]:
        """The least recently used comes first."""
        return iter(self._held)

    def drop(self, subject: Subject) -> None:
        self._held.pop(subject, None)

    @property
    def stale(self) -> int:
        return sum(leaf.stale for leaf in self._held.values())

    def expect(self, root: x509.Certificate) -> None:
        """Leaves under any other root are replaced now, and served until they have been."""
        self._root = root
        current = lru_cache(partial(issued_by, issuer=root))
        for leaf in (leaf for subject, leaf in self._held.items() if not isinstance(subject, RealName)):
            leaf.stale = not current(leaf.top)
            if leaf.stale:
                leaf.renew_at = 0

    def held(self, subject: Subject) -> Leaf | None:
        leaf = self._held.get(subject)
        if leaf and self._clock() < leaf.expires:
            self._held.move_to_end(subject)
            return leaf
        return None

    async def get(self, subject: Subject) -> Leaf:
        return self.held(subject) or await self._issuing.get(subject)

    async def _issue(self, subject: Subject) -> Leaf:
        key = new_key()
        leaf = self._held[subject] = Leaf(key, await self._issuer.issue(subject, key), self._clock())
        if isinstance(subject, RealName):
            is_current = serial_of(leaf.top) == subject.issuer
        else:
            is_current = not self._root or issued_by(leaf.top, self._root)
        if not is_current:  # one of the two is behind, for a moment
            leaf.stale, leaf.renew_at = True, self._clock() + RETRY / 5
        if len(self._held) > self._limit:
            [(largest, _)] = Counter(each.namespace for each in self._held).most_common(1)
            self.drop(next(each for each in self._held if each.namespace == largest))
        return leaf

    async def keep_fresh(self, wanted: Callable[[Subject], bool]) -> None:
        """Renews idle aliases too, so that a signer's outage always finds half a lifetime in hand."""
        while True:
            await tick(1)
            now = self._clock()
            due = iter([subject for subject, leaf in self._held.items() if leaf.renew_at <= now])
            async with trio.open_nursery() as nursery:
                for _ in range(RENEWING):
                    nursery.start_soon(self._renew_each, due, wanted)

    async def _renew_each(self, due: Iterator[Subject], wanted: Callable[[Subject], bool]) -> None:
        for subject in due:
            if subject in self._held and wanted(subject):
                await self._renew(subject)
            else:
                self.drop(subject)

    async def _renew(self, subject: Subject) -> None:
        try:
            await self._issuing.get(subject)
        except Exception as error:
            log.warning("leaf not renewed", alias=str(subject), cause=str(error))
            if leaf := self._held.get(subject):
                leaf.renew_at = self._clock() + RETRY
