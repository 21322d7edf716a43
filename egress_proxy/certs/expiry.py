"""Says that a CA is running out, long before it does, and which clients or names it fails already."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import structlog
import trio
from cryptography import x509

from egress_proxy.certs.authority import REISSUE, Authority
from egress_proxy.certs.real_names import HostCas
from egress_proxy.certs.strict import STRICT_CLIENTS
from egress_proxy.report.metrics import Metric, Samples

NOTICE = timedelta(days=365)  # a new root needs every Pod to restart, which can take a fleet months
REMIND = 6 * 3600.0
_CURES = {
    "root": "ca rotate",
    "intermediate": "ca renew, or ca rotate",
    "real-name": "take its host off the list, and list it again",
}

log = structlog.get_logger()


class Expiry:
    def __init__(self) -> None:
        self._tiers: dict[str, x509.Certificate] = {}
        self._flaws = ""

    def follow(self, authority: Authority, domains: Sequence[str] = ()) -> None:
        for domain in domains:
            if not authority.permits(f"alias.namespace.svc.{domain}"):
                log.warning("the CA cannot sign for this cluster domain", domain=domain, cure="ca rotate")
        soonest = min(authority.chain, key=lambda certificate: certificate.not_valid_after_utc)
        self._tiers |= {"root": authority.root, "intermediate": soonest}
        self._flaws = "; ".join(flaw.cause for flaw in authority.flaws())
        self._warn()

    def follow_real_names(self, cas: HostCas) -> None:
        """The first of their roots to expire stands for all."""
        self._tiers.pop("real-name", None)
        if cas:
            self._tiers["real-name"] = min(
                (ca.root for ca in cas.values()), key=lambda it: it.not_valid_after_utc
            )

    async def run(self) -> None:
        while True:
            await trio.sleep(REMIND)
            self._warn()

    def _warn(self) -> None:
        if self._flaws:
            log.warning(
                "strict clients will reject this CA", cause=self._flaws, clients=STRICT_CLIENTS, cure=REISSUE
            )
        for tier, certificate in self._tiers.items():
            start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
            if end - datetime.now(UTC) < min(NOTICE, (end - start) / 4):  # cert-manager renews at a third
                log.warning("the CA expires soon", tier=tier, expires=end.isoformat(), cure=_CURES[tier])

    def samples(self) -> Samples:
        return {
            (Metric.CA_EXPIRY, (tier,)): c.not_valid_after_utc.timestamp() for tier, c in self._tiers.items()
        }
