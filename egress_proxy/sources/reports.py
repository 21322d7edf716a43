"""What a command cannot see for itself: the controller's conditions, and Secrets as the ramp sees them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from egress_proxy.certs.bundle import TRUST
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import BadInput
from egress_proxy.model.secrets.credentials import Auth
from egress_proxy.model.secrets.secret import Absence, SecretId, not_granted
from egress_proxy.model.status.condition import Condition
from egress_proxy.model.status.readiness import Readiness
from egress_proxy.sources.cluster.api import Api, ApiError, Json
from egress_proxy.sources.cluster.configmaps import real_names_in, steering_in, watch_config_maps
from egress_proxy.sources.cluster.grants import is_granted, own_username
from egress_proxy.sources.cluster.services import SERVICES, Seen, digest_with_status
from egress_proxy.sources.cluster.watch import Watch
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


def read_reports(api: Api, facts: Facts) -> Reports:
    """Reads the conditions and the real names, and corrects the Secrets in `facts` to their ramps' rights."""
    services = Mirror[AliasId, Seen](lambda *_: None)
    try:
        trio.run(Watch(api, SERVICES, digest_with_status, services).relist)
    except ApiError as error:
        raise BadInput(f"cannot list services: {error}") from None
    with suppress(ApiError):  # the conditions then say whether a host is listed
        told = Mirror[str, Json](lambda *_: None)
        trio.run(watch_config_maps(api, TRUST, dict, told, facts.ramps.namespace).relist)
        for config_map in told.known.values():
            facts.put(Kind.REAL_NAMES, None, real_names_in(config_map))
            facts.put(Kind.STEERING, None, steering_in(config_map))
    ours, unchecked = facts.ramps.with_user(own_username(api)) if facts.secrets else None, set()
    for secret_id, secret in list(facts.secrets.items()):
        if (ramp := facts.policy.of(secret_id.namespace).ramp) != ours:
            facts.reads_secrets, account = False, facts.ramps.account_of(ramp)
            granted = is_granted(api, account, secret_id)
            if granted is False:
                facts.put(Kind.SECRET, secret_id, not_granted(secret_id, account))
            elif secret.absence in (Absence.NOT_GRANTED, Absence.ELSEWHERE):
                facts.put(Kind.SECRET, secret_id, None)
                unchecked.add(secret_id)
            elif granted is None:
                unchecked.add(secret_id)
    return Reports(services.known, frozenset(unchecked))
