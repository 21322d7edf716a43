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
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.configmaps import data_of, watch_config_maps
from egress_proxy.sources.cluster.csr import CsrIssuer
from egress_proxy.sources.feeds import Source
from egress_proxy.sources.files import Followed
from egress_proxy.sources.mirror import Mirror

RootChanged = Callable[[x509.Certificate], None]


def embedded(
    ca_dir: Path, domains: Sequence[str], lifetime: float, expiry: Expiry, changed: RootChanged
) -> tuple[Issuer, Source]:
    issuer = EmbeddedIssuer(folder.open_or_create(ca_dir, domains), domains, timedelta(seconds=lifetime))

    async def apply(authority: Authority) -> None:
        issuer.authority = authority
        expiry.follow(authority, domains)
        changed(authority.root)

    return issuer, Followed("ca", ca_dir / CERTIFICATE, lambda _: folder.load(ca_dir), apply)


def by_signer(api: Api, namespace: str, changed: RootChanged) -> tuple[Issuer, Source]:
    def published(_: str, roots: str | None) -> None:
        with suppress(ValueError):  # the controller mends a damaged copy
            changed(x509.load_pem_x509_certificates((roots or "").encode())[0])

    mirror = Mirror[str, str](published)
    return CsrIssuer(api), watch_config_maps(
        api, TRUST, lambda it: data_of(it).get(ROOTS, ""), mirror, namespace
    )
