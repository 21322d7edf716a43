"""The condition on an alias's Service, as a value.

Kubernetes gives a condition no field for the caveats of a Ready alias, so they are stored in its message.
Only this file knows their words. They must stay the same, to be read from conditions already stored.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from egress_proxy.model.secrets.credentials import Auth
from egress_proxy.model.status.readiness import Readiness

NOT_CHECKED = "its Secret was not checked"
_AUTH = re.compile(rf"; auth: ({'|'.join(Auth)})(?:;|\Z)")
_NOT_STEERED = re.compile(r"DNS does not lead (\S+) (?:to the ramp|there)")


def alias_not_steered(name: str) -> str:
    return f"DNS does not lead {name} to the ramp"


def real_name_not_steered(name: str) -> str:
    return f"its own name leads to the ramp, but DNS does not lead {name} there"


class Condition(NamedTuple):
    verdict: Readiness
    ready: bool
    since: str  # when `ready` last changed
    secret_unchecked: bool  # no ramp had said whether it can use the alias's Secrets
    unsteered_names: frozenset[str]  # DNS did not lead these to the ramp
    auth: Auth | None  # the kind of its key

    @classmethod
    def parse(cls, stored: Mapping[str, str]) -> Self:
        message = stored.get("message", "")
        return cls(
            Readiness(stored.get("reason", ""), message),
            ready=stored.get("status") == "True",
            since=stored.get("lastTransitionTime", ""),
            secret_unchecked=NOT_CHECKED in message,
            unsteered_names=frozenset(_NOT_STEERED.findall(message)),
            auth=Auth(found[1]) if (found := _AUTH.search(message)) else None,
        )

    def was_steered(self, name: str) -> bool:
        """Whether the alias was ready, with no caveat about DNS for `name`."""
        return self.ready and name not in self.unsteered_names
