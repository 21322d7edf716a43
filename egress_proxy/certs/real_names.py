"""A CA for each intercepted host. Its root's key is discarded, and it can vouch for that host alone.

They are stored apart from the cluster's CA, as one file for each host, named after it: the intermediate's
key, the intermediate, and the root.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from ipaddress import ip_network

import structlog
from cryptography import x509

from egress_proxy.certs import profiles
from egress_proxy.certs.authority import Files, certificates_in, issued_by, key_in
from egress_proxy.certs.profiles import PublicKey, Signer, key_pem, pem
from egress_proxy.model.aliases.table import Table
from egress_proxy.model.real_names import MAX_FOR_A_NAMESPACE, MAX_HOSTS, RealNames
from egress_proxy.model.results import BadInput, Refusal, Result

log = structlog.get_logger()


@dataclass(frozen=True, eq=False)
class HostCa:
    host: str
    root: x509.Certificate
    signer: Signer

    def issue(self, key: PublicKey, lifetime: timedelta) -> bytes:
        if (expires := self.root.not_valid_after_utc) < datetime.now(UTC):
            raise Refusal(Result.NO_CERTIFICATE, f"the root of {self.host} expired on {expires:%Y-%m-%d}")
        return pem(profiles.make_leaf(self.signer, key, [self.host], lifetime), self.signer.certificate)


HostCas = Mapping[str, HostCa]


def serial_of(certificate: x509.Certificate) -> str:
    return f"{certificate.serial_number:x}"


def new_file(host: str) -> bytes:
    """A permitted name takes in all below it, so those are excluded again."""
    everywhere = [x509.IPAddress(ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
    constraints = x509.NameConstraints([x509.DNSName(host)], [x509.DNSName(f".{host}"), *everywhere])
    root = profiles.make_root((), constraints=constraints)
    intermediate, key = profiles.make_intermediate(root)
    return key_pem(key) + pem(intermediate, root.certificate)


def load(stored: Files, names: RealNames, table: Table) -> HostCas:
    """Of the hosts that are listed. A damaged file is reported, and left for someone to restore."""
    found = {}
    for host in sorted(host for host in stored if names.lists(host, table.domains)):
        try:
            found[host] = _open(host, stored[host])
        except BadInput as error:
            log.error("a real name's root is damaged", cause=str(error), cure="restore it, or delete it")
    return found


@lru_cache(MAX_HOSTS)
def _open(host: str, content: bytes) -> HostCa:
    """The same object while the file is the same, so that nothing made from it is made again."""
    *below, root = certificates_in({host: content}, host)
    key = key_in({host: content}, host)
    if len(below) != 1 or not issued_by(below[0], root) or below[0].public_key() != key.public_key():
        raise BadInput(f"{host} is not a key, its intermediate and their root")
    return HostCa(host, root, Signer(below[0], key))


def described(names: RealNames, cas: HostCas) -> RealNames:
    return names._replace(issuers={host: serial_of(ca.signer.certificate) for host, ca in cas.items()})


def to_store(stored: Files, names: RealNames, table: Table, spared: Collection[str] = ()) -> Files:
    """With a root for each host that needs one, and none for a host that is neither listed nor `spared`.

    A root outlasts its aliases, so that one which is made again needs no Pod to restart, until room is short.
    """
    files = {host: it for host, it in stored.items() if names.lists(host, table.domains) or host in spared}
    needed = dict.fromkeys(_needed(stored, names, table))
    unused = [host for host in files if host not in needed and host not in spared]
    for host in needed:
        if host not in files:
            if len(files) >= MAX_HOSTS and unused:
                del files[unused.pop()]
            if len(files) < MAX_HOSTS:
                files[host] = new_file(host)
    return files


def _needed(stored: Files, names: RealNames, table: Table) -> Iterator[str]:
    """Those that are listed by name, and then those under a pattern that an alias intercepts."""
    yield from (entry for entry in names.listed if not entry.startswith("*"))
    asked = {
        (alias.real_name, alias.id.namespace) for alias in table.interceptors() if table.reencrypts(alias.id)
    }
    held = Counter[str]()
    for host, namespace in sorted(asked, key=lambda each: (each[0] not in stored, each)):
        if host not in names.listed and names.lists(host, table.domains):
            held[namespace] += 1
            if held[namespace] <= MAX_FOR_A_NAMESPACE:
                yield host
