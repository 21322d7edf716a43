"""The releases' data, and how it is compared with what we offer now."""

import shutil
from pathlib import Path

import yaml

RELEASES = "0.1.0", "0.2.0"
OFFERED, STORED = (Path(__file__).parent / name for name in ("offered", "stored"))


def offered(name):
    return yaml.safe_load((OFFERED / f"{name}.yaml").read_text())


def lost(then, now, path=""):
    """What `then` has and `now` lacks. A mapping may gain keys and a list items; all else must be equal."""
    if isinstance(then, dict) and isinstance(now, dict):
        gone = [f"{path}{key}" for key in then if key not in now]
        return gone + [it for key in then if key in now for it in lost(then[key], now[key], f"{path}{key}: ")]
    if isinstance(then, list) and isinstance(now, list):
        return [f"{path}{item}" for item in then if item not in now]
    return [] if then == now else [f"{path}was {then!r}, is {now!r}"]


def copy_of_ca(release, name, destination):
    """With the modes that the release gave its keys, which git does not keep."""
    shutil.copytree(STORED / release / "test-only-ca" / name, destination)
    for key in destination.rglob("*.key"):
        key.chmod(0o600)
    return destination


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
