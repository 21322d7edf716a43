"""What a command cannot see for itself: the controller's conditions, and Secrets as the ramp sees them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from egress_proxy.certs.bundle import TRUST
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.real_names import RealNames
from egress_proxy.model.results import BadInput
from egress_proxy.model.secrets.credentials import Auth
from egress_proxy.model.secrets.secret import Absence, SecretId, not_granted
from egress_proxy.model.status.condition import Condition
from egress_proxy.model.status.readiness import Readiness
from egress_proxy.sources.cluster.api import Api, ApiError
from egress_proxy.sources.cluster.configmaps import real_names_in, watch_config_maps
from egress_proxy.sources.cluster.grants import is_account, is_granted
from egress_proxy.sources.cluster.services import SERVICES, Seen, digest_with_status
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.feeds import RAMP_ACCOUNT
from egress_proxy.sources.mirror import Mirror


@dataclass(frozen=True)
class Reports:
    services: Mapping[AliasId, Seen] = field(default_factory=dict)
    unchecked: frozenset[SecretId] = frozenset()  # we cannot tell whether the ramp can use these

    def condition(self, alias: AliasId) -> Readiness | None:
        stored = self._stored(alias)
        return stored.verdict if stored else None

    def auth(self, alias: AliasId) -> Auth | None:
        stored = self._stored(alias)
        return stored.auth if stored else None

    def doubts_secrets(self, effective: Alias) -> bool:
        """Whether the alias has a Secret that neither this command nor the controller could check."""
        stored = self._stored(effective.id)
        vouched = stored and stored.ready and not stored.secret_unchecked
        return bool(effective.secrets & self.unchecked) and not vouched

    def _stored(self, alias: AliasId) -> Condition | None:
        return self.services[alias].condition if alias in self.services else None


def read_reports(api: Api, facts: Facts, ramp_namespace: str) -> Reports:
    """Reads the conditions and the real names, and corrects the Secrets in `facts` to the ramp's rights."""
    services = Mirror[AliasId, Seen](lambda *_: None)
    try:
        trio.run(Watch(api, SERVICES, digest_with_status, services).relist)
    except ApiError as error:
        raise BadInput(f"cannot list services: {error}") from None
    with suppress(ApiError):  # the conditions then say whether a host is listed
        told = Mirror[str, RealNames | None](lambda _, names: facts.put(Kind.REAL_NAMES, None, names))
        trio.run(watch_config_maps(api, TRUST, real_names_in, told, ramp_namespace).relist)
    account, unchecked = f"{ramp_namespace}:{RAMP_ACCOUNT}", set()
    if facts.secrets and not is_account(api, account):
        facts.reads_secrets = False
        for secret_id, secret in list(facts.secrets.items()):
            granted = is_granted(api, account, secret_id)
            if granted is False:
                facts.put(Kind.SECRET, secret_id, not_granted(secret_id, account))
            elif secret.absence is Absence.NOT_GRANTED:
                facts.put(Kind.SECRET, secret_id, None)
                unchecked.add(secret_id)
            elif granted is None:
                unchecked.add(secret_id)
    return Reports(services.known, frozenset(unchecked))
