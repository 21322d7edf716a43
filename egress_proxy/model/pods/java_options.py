"""Gives Java our trust store, and keeps the options that a container has already.

An image's JAVA_TOOL_OPTIONS cannot be seen, and any entry of that name would replace them. So ours go in
JDK_JAVA_OPTIONS, unless the container has such an entry itself.
"""

from collections.abc import Mapping
from typing import Any

from egress_proxy.model.pods.container_env import Env, edited, joined_to_inherited, names_in, value_of

TOOL_OPTIONS, LAUNCHER_OPTIONS, LAST_OPTIONS = "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"
# As Java reads them. The last of two options wins, and the command line comes before LAST_OPTIONS.
JAVA_VARIABLES = TOOL_OPTIONS, LAUNCHER_OPTIONS, LAST_OPTIONS
TRUST_STORE = "-Djavax.net.ssl.trustStore="


def with_options(container: Mapping[str, Any], env: Env, ours: str, editable: bool) -> Env:
    """Ours go first in their variable, so a trust store after them wins. Own entries change if `editable`."""
    own = names_in(env)
    if trust_store(env):
        return env
    for name in JAVA_VARIABLES:
        if name in own and editable:
            return edited(env, name, lambda theirs: f"{ours} {theirs}".rstrip())
        if name not in own and name != TOOL_OPTIONS:
            return [*joined_to_inherited(container, name, ours, " "), *env]
    return env


def trust_store(env: Env) -> str | None:
    """The one that the container's options name, as far as they can be read here."""
    _, found, rest = " ".join(value_of(env, name) for name in JAVA_VARIABLES).rpartition(TRUST_STORE)
    return rest.partition(" ")[0] if found else None
