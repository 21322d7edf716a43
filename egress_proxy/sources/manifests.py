"""Aliases from Kubernetes manifests on disk, and the policy file."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.aliases.misplaced import misplaced, read_alias
from egress_proxy.model.aliases.service import is_alias, our_annotations
from egress_proxy.model.facts import REMOTE_CA
from egress_proxy.model.mistakes import describe
from egress_proxy.model.names import LABEL, AliasId, quote
from egress_proxy.model.policy.policy import Policy, parse_policy
from egress_proxy.model.results import BadInput
from egress_proxy.model.secrets.secret import Secret, SecretId
from egress_proxy.sources.documents import MAX_FILE_BYTES, parse_documents, refuse_repeats
from egress_proxy.sources.secrets import digest_secret

_SUFFIXES = (".yaml", ".yml", ".json")
# They need no kind.
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "kustomization", "kustomizeconfig.yaml")

Stamp = tuple[int, int, int, int]  # changes whenever the file does


class Unreadable(BadInput):
    """Unlike a mistake in a file, this may pass by itself."""


class Inaccessible(Unreadable):
    """A file or a folder that the system would not show."""

    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(f"{path}: {error.strerror}")
        self.path = path


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Inaccessible(path, error) from None
    if len(content) > MAX_FILE_BYTES:
        raise BadInput(f"{path}: larger than {MAX_FILE_BYTES >> 20} MiB")
    return content


def read_documents(path: Path) -> list[dict[str, Any]]:
    return parse_documents(path, read_file(path))


def _raise(error: Inaccessible) -> None:
    raise error


def find_files(path: Path, unreadable: Callable[[Inaccessible], None] = _raise) -> list[Path]:
    """`path` itself, or the manifests below it. Hidden entries hold editors' and kubelets' copies."""
    if not os.path.isdir(path):
        return [path]
    found = []
    walk = os.walk(path, onerror=lambda error: unreadable(Inaccessible(Path(error.filename), error)))
    for folder, folders, names in walk:
        folders[:] = (name for name in folders if not name.startswith("."))
        found += [Path(folder, n) for n in names if n.lower().endswith(_SUFFIXES) and not n.startswith(".")]
    return sorted(file for file in found if not is_kustomization(file))


def stamps(path: Path) -> tuple[dict[Path, Stamp], list[Inaccessible]]:
    """Returns a stamp for each manifest below `path`, and an error for each inaccessible path."""
    found: dict[Path, Stamp] = {}
    errors: list[Inaccessible] = []
    for file in find_files(path, errors.append):
        try:
            status = file.stat()
            found[file] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError as error:
            errors.append(Inaccessible(file, error))
    return found, errors


def is_kustomization(file: Path) -> bool:
    return file.name.lower() in _KUSTOMIZATIONS


class _Metadata(BaseModel):
    name: str
    namespace: str | None = None
    annotations: dict[str, Any] | None = None


class Found(NamedTuple):
    file: Path
    alias: Alias


class Mistakes(NamedTuple):
    """The misplaced keys of one Service."""

    file: Path
    service: AliasId
    findings: list[str]

    def __str__(self) -> str:
        return f"{self.file}: {self.service}: {'; '.join(self.findings)}"


class Contents(NamedTuple):
    aliases: list[Found]
    remote_cas: list[tuple[str, dict[str, str]]]
    mistakes: list[Mistakes]  # these leave an alias in service
    secrets: list[tuple[SecretId, Secret]]


def contents_of(file: Path, documents: list[dict[str, Any]]) -> Contents:
    return Contents(
        list(aliases_in(file, documents)),
        list(_remote_cas_in(file, documents)),
        list(_mistakes_in(file, documents)),
        list(_secrets_in(file, documents)),
    )


def _identify(file: Path, service: dict[str, Any]) -> tuple[AliasId, dict[str, Any]]:
    """A Service's name and its annotations."""
    try:
        metadata = _Metadata.model_validate(service.get("metadata") or {})
    except ValidationError as error:
        cause = "; ".join([describe(error), *misplaced(service)[:3]])
        raise BadInput(f"{file}: a Service's metadata: {cause}") from None
    namespace = (metadata.namespace or "default").strip().lower()
    return AliasId(namespace, metadata.name.strip().lower()), metadata.annotations or {}


def _mistakes_in(file: Path, documents: list[dict[str, Any]]) -> Iterator[Mistakes]:
    for service in _objects(file, documents, "service"):
        if mistakes := misplaced(service):
            alias_id, _ = _identify(file, service)
            yield Mistakes(file, alias_id, mistakes[:10])


def aliases_in(file: Path, documents: list[dict[str, Any]]) -> Iterator[Found]:
    for service in _objects(file, documents, "service"):
        alias_id, annotations = _identify(file, service)
        ours = is_alias(service) or bool(our_annotations(annotations))
        refuse_repeats(file, service, deep=ours)
        for part in "metadata", "spec":  # the second `annotations` or `type` may be why it is not ours
            refuse_repeats(file, service.get(part), deep=False)
        if not ours:
            continue
        if not all(map(LABEL.fullmatch, alias_id)):
            raise BadInput(f"{file}: {quote(str(alias_id))} is not a valid namespace and Service name")
        if is_alias(service):
            yield Found(file, read_alias(alias_id, service))
        else:
            problem = "it has egress-proxy/ annotations, but spec.type is not ExternalName"
            yield Found(file, Alias(alias_id, problem=problem))


def _remote_cas_in(file: Path, documents: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, str]]]:
    for config_map in _objects(file, documents, "configmap"):
        match config_map:
            case {"metadata": {"name": name} as metadata} if name == REMOTE_CA:
                refuse_repeats(file, config_map)
                data = config_map.get("data") or {}
                if not isinstance(data, dict) or not all(isinstance(text, str) for text in data.values()):
                    raise BadInput(f"{file}: {REMOTE_CA}: data must map keys to PEM text")
                yield str(metadata.get("namespace") or "default").strip().lower(), data


def _secrets_in(file: Path, documents: list[dict[str, Any]]) -> Iterator[tuple[SecretId, Secret]]:
    for secret in _objects(file, documents, "secret"):
        match secret:
            case {"metadata": {"name": str(name)} as metadata}:
                namespace = str(metadata.get("namespace") or "default")
                secret_id = SecretId(namespace.strip().lower(), name.strip().lower())
                try:
                    refuse_repeats(file, secret)
                    yield secret_id, digest_secret(secret_id, secret)
                except BadInput as error:  # it may be nothing to do with us
                    yield secret_id, Secret.unusable(f"cannot be read: {error}")


def _objects(file: Path, documents: list[dict[str, Any]], wanted: str) -> Iterator[dict[str, Any]]:
    for document in documents:
        kind = str(document.get("kind")).strip().lower()
        items = (document.get("items") or []) if kind in ("list", "servicelist") else [document]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise BadInput(f"{file}: a List's items must be a list of objects")
        for item in items:
            refuse_repeats(file, item, deep=False)
            # The API server leaves the kind off a ServiceList's items.
            item_kind = item.get("kind") or ("Service" if kind == "servicelist" else None)
            if (found := str(item_kind).strip().lower()) == wanted:
                if "/" not in str(item.get("apiVersion")):  # other API groups have a Service too
                    yield item
            elif found != "service" and is_alias(item):
                raise BadInput(f"{file}: an ExternalName object's kind is {quote(item_kind)}, not Service")


def merge(everything: list[Found]) -> dict[AliasId, Found]:
    """Two different definitions of one alias make it bad: neither should win by file order."""
    merged: dict[AliasId, Found] = {}
    for found in everything:
        first = merged.setdefault(found.alias.id, found)
        if first is not found and first.alias != found.alias:
            problem = f"defined twice, in {first.file} and {found.file}"
            merged[found.alias.id] = Found(first.file, replace(first.alias, problem=problem))
    return merged


def merge_secrets(everything: Iterable[tuple[SecretId, Secret]]) -> dict[SecretId, Secret]:
    merged: dict[SecretId, Secret] = {}
    for secret_id, secret in everything:
        if merged.setdefault(secret_id, secret) != secret:
            merged[secret_id] = Secret.unusable("is defined twice", "keep one of the two")
    return merged


def policy_in(file: Path, documents: list[dict[str, Any]]) -> Policy:
    if len(documents) > 1:
        raise BadInput(f"{file}: a policy is one document, and this has {len(documents)}")
    refuse_repeats(file, documents)
    try:
        return parse_policy(documents[0] if documents else {})
    except ValueError as error:
        raise BadInput(f"{file}: {error}") from None


def load_policy(file: Path) -> Policy:
    """A failed `helm template > FILE` must not lift every restriction at the next start."""
    if not (content := read_file(file)) and file.is_file():
        raise BadInput(f"{file} is empty; write {{}} for the default policy")
    return policy_in(file, parse_documents(file, content))
