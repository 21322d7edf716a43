"""A kubeconfig's `as`, which kubectl obeys and the `kubernetes` package does not."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from urllib3 import HTTPHeaderDict


def impersonation(kubeconfig: Path) -> HTTPHeaderDict:
    """The headers that make a request act as that user. Without them it has its credential's own rights."""
    user = _current_user(kubeconfig)
    wanted = {
        "User": user.get("as"),
        "Uid": user.get("as-uid"),
        "Group": user.get("as-groups"),
        **{f"Extra-{quote(key, safe='')}": each for key, each in (user.get("as-user-extra") or {}).items()},
    }
    headers = HTTPHeaderDict()
    for name, values in wanted.items():
        for value in filter(None, values if isinstance(values, list) else [values]):
            headers.add(f"Impersonate-{name}", str(value).encode().decode("latin-1"))  # sent as UTF-8
    if headers and not wanted["User"]:
        raise ValueError("as-uid, as-groups and as-user-extra need `as`")
    return headers


def _current_user(kubeconfig: Path) -> dict[str, Any]:
    from kubernetes.config.kube_config import KubeConfigMerger

    config = KubeConfigMerger(str(kubeconfig)).config
    context = config["contexts"].get_with_name(config["current-context"])["context"]
    entry = config["users"].get_with_name(context.safe_get("user"), safe=True)
    return (entry and entry.safe_get("user")) or {}
