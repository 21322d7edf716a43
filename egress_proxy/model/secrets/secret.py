"""What a Secret gives an alias, and where the Secret says that it may go."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple, Self, TypeVar

from egress_proxy.model.names import AliasId, Endpoint, covers, join_host_port
from egress_proxy.model.results import Reason, Refusal, Result
from egress_proxy.model.secrets.credentials import ROOTS, Credentials

HOSTS = "egress-proxy/hosts"
ANY_PORT = 0
OTHER_ROOTS = Reason(
    f"does not hold the roots that egress-proxy/remote-ca names, in its key {ROOTS}",
    "put them there; the annotation is then not needed",
)

SecretId = AliasId
T = TypeVar("T")


class ClientCert(bytes):
    """A key and its chain, in PEM."""

    def __repr__(self) -> str:
        return "<client certificate>"

    __str__ = __repr__


class Absence(Enum):
    """Why the ramp does not have a Secret."""

    MISSING = auto()
    NOT_GRANTED = auto()
    ELSEWHERE = auto()  # its namespace is another ramp's


class Secret(NamedTuple):
    """Read both ways, since only an alias says which is meant. A Reason's cause goes on from its name."""

    hosts: tuple[Endpoint, ...] | None  # None: it could not be read as far as that
    credentials: Credentials | Reason
    client_cert: ClientCert | Reason
    absence: Absence | None = None

    @classmethod
    def unusable(cls, cause: str, cure: str = "") -> Self:
        return cls(None, Reason(cause, cure), Reason(cause, cure))

    def patterns(self, port: int = ANY_PORT) -> frozenset[str]:
        return frozenset(each.host for each in self.hosts or () if not port or each.port in (ANY_PORT, port))

    def unlisted(self, hosts: Collection[str], ports: Collection[int]) -> list[Endpoint]:
        """The hosts that it does not list at all, or else those that it lists for other ports only."""
        for port in ANY_PORT, *ports:
            patterns = self.patterns(port)
            if missed := [Endpoint(host, port) for host in hosts if not covers(patterns, host)]:
                return missed
        return []


def _written(entry: Endpoint) -> str:
    return join_host_port(*entry) if entry.port else entry.host


def release(
    setting: str,
    secret_id: SecretId,
    secret: Secret,
    value: T | Reason,
    hosts: Collection[str],
    ports: Collection[int],
) -> T:
    """`value`, if `secret` lets it go to all of those hosts, on all of those ports. Raises Refusal."""
    if secret.hosts is not None and (unlisted := secret.unlisted(hosts, ports)):
        listed = ",".join(dict.fromkeys(map(_written, [*secret.hosts, *unlisted])))
        value = Reason(
            f"does not list {_written(unlisted[0])} in its annotation {HOSTS}",
            f"if it may go there, run: kubectl -n {secret_id.namespace} annotate --overwrite "
            f"secret {secret_id.name} '{HOSTS}={listed}'",
        )
    if isinstance(value, Reason):
        cause = f"egress-proxy/{setting}: the Secret {secret_id} {value.cause}"
        raise Refusal(Result.BAD_ALIAS, cause, value.cure)
    return value


_UNREAD = Reason("has not been read by this ramp")
ELSEWHERE = Secret(None, _UNREAD, _UNREAD, Absence.ELSEWHERE)


def missing(secret_id: SecretId, cause: str) -> Secret:
    kubectl, name = f"kubectl -n {secret_id.namespace}", secret_id.name
    annotate = f"{kubectl} annotate secret {name} {HOSTS}=HOST"
    return Secret(
        None,
        Reason(cause, f"run: {kubectl} create secret generic {name} --from-file=HEADER=FILE && {annotate}"),
        Reason(cause, f"run: {kubectl} create secret tls {name} --cert=FILE --key=FILE && {annotate}"),
        Absence.MISSING,
    )


def not_granted(secret_id: SecretId, account: str) -> Secret:
    """`account` is the ramp's, as NAMESPACE:NAME. The Role may be there already, from an earlier grant."""
    create, role = f"kubectl -n {secret_id.namespace} create", f"egress-proxy-{secret_id.name}"[:253]
    binding = f"{account.partition(':')[2]}-{secret_id.name}"[:253]  # another ramp may have one too
    reason = Reason(
        "is not granted to the ramp",
        f"run: {create} role {role} --verb=get --resource=secrets --resource-name={secret_id.name}; "
        f"{create} rolebinding {binding} --role={role} --serviceaccount={account}",
    )
    return Secret(None, reason, reason, Absence.NOT_GRANTED)
