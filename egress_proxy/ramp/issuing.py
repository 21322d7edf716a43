"""Where a ramp's leaves come from: a CA folder, or the cluster's signer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from cryptography import x509

from egress_proxy.certs import folder
from egress_proxy.certs.authority import CERTIFICATE, ROOTS, Authority
from egress_proxy.certs.bundle import TRUST
from egress_proxy.certs.expiry import Expiry
from egress_proxy.certs.leaves import EmbeddedIssuer, Issuer
from egress_proxy.certs.real_names import described
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.table import Table
from egress_proxy.model.facts import Kind
from egress_proxy.model.ramps import Steering
from egress_proxy.model.real_names import RealNames
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.configmaps import data_of, real_names_in, steering_in, watch_config_maps
from egress_proxy.sources.cluster.csr import CsrIssuer
from egress_proxy.sources.feeds import Put, Source
from egress_proxy.sources.files import Followed
from egress_proxy.sources.mirror import Mirror

RootChanged = Callable[[x509.Certificate], None]


def embedded(
    ca_dir: Path, domains: Sequence[str], lifetime: float, expiry: Expiry, changed: RootChanged
) -> tuple[EmbeddedIssuer, Source]:
    issuer = EmbeddedIssuer(folder.open_or_create(ca_dir, domains), domains, timedelta(seconds=lifetime))

    async def apply(authority: Authority) -> None:
        issuer.authority = authority
        expiry.follow(authority, domains)
        changed(authority.root)

    return issuer, Followed("ca", ca_dir / CERTIFICATE, lambda _: folder.load(ca_dir), apply)


def by_signer(api: Api, namespace: str, changed: RootChanged, put: Put) -> tuple[Issuer, Source]:
    def published(_: str, copy: tuple[str, RealNames | None, Steering] | None) -> None:
        """What was last known holds while the controller mends a damaged or deleted copy."""
        if not copy:
            return
        roots, names, steering = copy
        put(Kind.STEERING, None, steering)
        if names:
            put(Kind.REAL_NAMES, None, names)
        with suppress(ValueError):
            changed(x509.load_pem_x509_certificates(roots.encode())[0])

    mirror = Mirror[str, tuple[str, RealNames | None, Steering]](published)
    return CsrIssuer(api), watch_config_maps(
        api,
        TRUST,
        lambda it: (data_of(it).get(ROOTS, ""), real_names_in(it), steering_in(it)),
        mirror,
        namespace,
    )


class RealNamesInFolder:
    """Makes the intercepted hosts' CAs for a ramp that signs for itself."""

    def __init__(self, ca_dir: Path, names: RealNames, issuer: EmbeddedIssuer, expiry: Expiry) -> None:
        self._ca_dir, self._names, self._issuer, self._expiry = ca_dir, names, issuer, expiry

    def lacks_root(self, service: object, table: Table) -> bool:
        if not (isinstance(service, Alias) and service.intercept):
            return False
        return (
            self._names.lists(service.real_name, table.domains)
            and service.real_name not in self._issuer.host_cas
        )

    def refresh(self, table: Table) -> RealNames:
        """Raises BadInput."""
        self._issuer.host_cas = cas = folder.keep_real_names(self._ca_dir, self._names, table)
        self._expiry.follow_real_names(cas)
        return described(self._names, cas)
