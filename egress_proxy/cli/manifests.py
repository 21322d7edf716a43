"""Prints manifests for kubectl."""

import re
from collections.abc import Iterable
from typing import Any

import yaml


class _Dumper(yaml.CSafeDumper):
    """Also quotes what kubectl reads as a boolean or a number and PyYAML does not, such as `n` or `1e3`."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[yn]\Z|[0-9]"), None)
_Dumper.add_representer(type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", ""))


def as_yaml(manifests: Iterable[dict[str, Any]]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, explicit_start=True)
