"""How an alias's Secrets are doing, as a ramp tells the controller, which may not read them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum, auto
from hashlib import sha256

from cryptography import x509

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.annotations import NAME_SECRETS
from egress_proxy.model.facts import Facts
from egress_proxy.model.results import Reason, Refusal
from egress_proxy.model.secrets.credentials import Credentials
from egress_proxy.model.secrets.secret import HOSTS, OTHER_ROOTS, Absence, ClientCert, SecretId, not_granted

KIND = "/auth"  # after a question's token, this asks for the kind of key, which is a closed list too


class SecretState(StrEnum):
    """A closed list, so that no text of a ramp's reaches a status."""

    OK = auto()
    UNKNOWN = auto()
    NOT_GRANTED = auto()
    MISSING = auto()
    HOST_UNLISTED = auto()
    UNUSABLE = auto()
    OTHER_ROOTS = auto()
    OUT_OF_DATE = auto()
    TOKEN_SERVER_DENIED = auto()


def settings_of(effective: Alias) -> Iterator[tuple[str, SecretId]]:
    for row in NAME_SECRETS:
        if name := row.value(effective):
            yield row.name, SecretId(effective.id.namespace, name)


def token(uid: str, effective: Alias, setting: str) -> str:
    """Names a question. Only one who can read the Service can make it, and an edit makes a new one."""
    asked = (
        uid,
        setting,
        effective.credentials,
        effective.client_cert,
        effective.remote_names,
        effective.preserve_host,
    )
    return sha256(repr((asked, effective.remote_ports, effective.remote_ca)).encode()).hexdigest()


def state_of(facts: Facts, effective: Alias, setting: str) -> SecretState:
    secret_id = dict(settings_of(effective))[setting]
    if not (secret := facts.secrets.get(secret_id)) or secret.absence is Absence.ELSEWHERE:
        return SecretState.UNKNOWN
    if secret.absence is Absence.NOT_GRANTED:
        return SecretState.NOT_GRANTED
    if secret.absence is Absence.MISSING:
        return SecretState.MISSING
    is_cert = setting == "client-cert"
    try:
        value = (facts.client_cert if is_cert else facts.credentials)(effective)
    except Refusal:
        damaged = isinstance(secret.client_cert if is_cert else secret.credentials, Reason)
        return SecretState.UNUSABLE if damaged and secret.hosts != () else SecretState.HOST_UNLISTED
    if isinstance(value, Credentials):
        try:
            facts.roots(effective)
        except Refusal:
            return SecretState.OTHER_ROOTS
        if value.token_server and facts.policy.forbids(effective.id.namespace, value.token_server.host):
            return SecretState.TOKEN_SERVER_DENIED
    stale = isinstance(value, ClientCert) and out_of_date(x509.load_pem_x509_certificate(value))
    return SecretState.OUT_OF_DATE if stale else SecretState.OK


def describe(state: SecretState, setting: str, secret_id: SecretId, account: str) -> str:
    details = "`egress-proxy explain`, run in a ramp, gives the particulars"
    cause = {
        SecretState.NOT_GRANTED: not_granted(secret_id, account).credentials,
        SecretState.MISSING: "does not exist",
        SecretState.HOST_UNLISTED: (
            f"does not list each of the alias's hosts and ports in {HOSTS}, or its own token server"
        ),
        SecretState.UNUSABLE: f"has a key or a value that cannot be used; {details}",
        SecretState.OTHER_ROOTS: OTHER_ROOTS,
        SecretState.OUT_OF_DATE: "holds a certificate that has expired, or is not valid yet",
        SecretState.TOKEN_SERVER_DENIED: "names a token server that the policy's allowHosts does not cover",
    }[state]
    return f"egress-proxy/{setting}: the Secret {secret_id} {cause}"


def out_of_date(certificate: x509.Certificate) -> str | None:
    now, start, end = datetime.now(UTC), certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now < start:
        return f"is not valid before {start:%Y-%m-%d %H:%M} UTC"
    return f"expired on {end:%Y-%m-%d %H:%M} UTC" if now > end else None


def stale_client_cert(facts: Facts, effective: Alias) -> Reason | None:
    """Says why a valid alias's client certificate is out of date. The ramp still presents it."""
    chain = facts.client_cert(effective)
    if not (when := chain and out_of_date(x509.load_pem_x509_certificate(chain))):
        return None
    secret_id = SecretId(effective.id.namespace, effective.client_cert or "")
    return Reason(
        f"egress-proxy/client-cert: the certificate in the Secret {secret_id} {when}",
        "put a current certificate in that Secret",
    )
