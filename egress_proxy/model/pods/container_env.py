"""A container's variables, as far as admission can see and change them.

The kubelet starts from the image's, then takes `envFrom`, then `env` from first to last. An optional key that
is missing changes nothing, and `$(NAME)` stays as it is unless an earlier entry has defined NAME.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Entry = Mapping[str, Any]
Env = Sequence[Entry]

_KEY_REFS = {"configMapRef": "configMapKeyRef", "secretRef": "secretKeyRef"}


def names_in(env: Env) -> set[str]:
    return {entry.get("name", "") for entry in env}


def value_of(env: Env, name: str) -> str:
    """Empty if it is not set, or only the kubelet can read it."""
    return str(next((entry for entry in reversed(env) if entry.get("name") == name), {}).get("value", ""))


def inherited(container: Mapping[str, Any], name: str, into: str) -> list[Entry]:
    """Entries that set `into` to what `envFrom` gives for `name`, and do nothing if it gives nothing."""
    return [
        {"name": into, "valueFrom": {key_ref: {"name": source[ref]["name"], "key": key, "optional": True}}}
        for source in container.get("envFrom") or ()
        for ref, key_ref in _KEY_REFS.items()
        if source.get(ref) and name.startswith(prefix := source.get("prefix", ""))
        if (key := name.removeprefix(prefix))
    ]


def as_default(container: Mapping[str, Any], name: str, ours: str) -> list[Entry]:
    """Entries that give way to `envFrom`."""
    return [{"name": name, "value": ours}, *inherited(container, name, name)]


def joined_to_inherited(container: Mapping[str, Any], name: str, ours: str, separator: str) -> list[Entry]:
    """Entries for a list: ours, and then whatever `envFrom` gives."""
    own = _own(name)
    if not (theirs := inherited(container, name, own)):
        return [{"name": name, "value": ours}]
    return [{"name": own, "value": ""}, *theirs, {"name": name, "value": f"{ours}{separator}$({own})"}]


def edited(env: Env, name: str, edit: Callable[[str], str]) -> Env:
    """`env`, with the entry in force for `name` changed. A `valueFrom` moves to a variable of its own."""
    at = max(at for at, entry in enumerate(env) if entry.get("name") == name)
    kept: list[Entry] = []
    value = env[at].get("value", "")
    if source := env[at].get("valueFrom"):
        if any(each.get("optional") for each in source.values()):
            kept.append({"name": _own(name), "value": ""})
        kept.append({**env[at], "name": _own(name)})
        value = f"$({_own(name)})"
    return [*env[:at], *kept, {"name": name, "value": edit(value)}, *env[at + 1 :]]


def _own(name: str) -> str:
    return f"OWN_{name}"
