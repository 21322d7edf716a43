"""The webhook for Services: says what `check` would, as one is written.

It cannot tell who is asking, so it says nothing that depends on another Service or on the policy.
"""

from pathlib import Path

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.misplaced import misplaced
from egress_proxy.model.aliases.service import our_annotations, parse_alias
from egress_proxy.model.facts import Facts, Inside
from egress_proxy.model.parsers import PREFIX
from egress_proxy.model.pods.injection import Json
from egress_proxy.model.ramps import DEFAULT_RAMP
from egress_proxy.model.results import BadInput
from egress_proxy.model.status.preview import problem_alone
from egress_proxy.model.status.steering import names_a_service
from egress_proxy.sources.manifests import aliases_in
from egress_proxy.webhook.admission import allowed, refused

_SOUND_SPEC = {"externalName": "remote.invalid", "ports": [{"port": 443}]}


class ServiceWebhook:
    def __init__(self, facts: Facts, refuses: bool) -> None:
        self._facts = facts
        self._refuses = refuses

    async def admit(self, request: Json) -> Json:
        """Only what is wrong in the Service itself is refused: a later apply may mend the rest."""
        if request["operation"] == "DELETE":
            return allowed([])
        service, old = request["object"], request.get("oldObject")
        name = f"{request['namespace']}/{service['metadata']['name']}"
        alias = self._alias(service)
        own = self._problem_alone(alias) if alias else None
        problems = list(dict.fromkeys([*misplaced(service)[:5], *filter(None, [own])]))
        if self._refuses and problems and not (old and self._faults(service) <= self._faults(old)):
            return refused(f"{name}: {'; '.join(problems)}")
        if own and old and self._is_good(old):
            return refused(f"{name}: this edit would take a good alias down: {'; '.join(problems)}")
        if alias and not own:
            ramp = self._facts.service_of(DEFAULT_RAMP)  # all have the same ports
            problems += filter(None, [self._problem_alone(alias, ramp)])
        return allowed([f"{name}: {problem}" for problem in problems])

    def _alias(self, service: Json) -> Alias | None:
        try:
            found = next(aliases_in(Path(), [service]), None)
        except BadInput as error:  # the API server sends no such Service
            raise ValueError(error) from None
        if not found or _annotations(service):
            return found.alias if found else None
        nobody = Facts(self._facts.table.domains, ramps=self._facts.ramps)
        return None if names_a_service(nobody, found.alias) else found.alias

    def _problem_alone(self, alias: Alias, ramp: Inside | None = None) -> str | None:
        return problem_alone(alias, self._facts.table.domains, self._facts.ramps, ramp)

    def _is_good(self, service: Json) -> bool:
        alias = self._alias(service)
        return alias is not None and not self._problem_alone(alias)

    def _faults(self, service: Json) -> set[str]:
        """Where it is wrong. Messages would not do for a comparison: mending one fault uncovers the next."""
        faults = set(misplaced(service))
        if (alias := self._alias(service)) and self._problem_alone(alias):
            faults.add("the alias")
            for key, value in _annotations(service).items():
                if parse_alias(alias.id, {PREFIX + key: value}, _SOUND_SPEC).problem:
                    faults.add(PREFIX + key)
        return faults


def _annotations(service: Json) -> Json:
    return our_annotations(service["metadata"].get("annotations") or {})
