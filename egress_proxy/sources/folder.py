"""Reads the manifests below a path again and again, and parses only what has changed."""

import re
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import BadInput
from egress_proxy.model.secrets.secret import Secret, SecretId
from egress_proxy.sources.documents import parse_documents
from egress_proxy.sources.files import PartlyRead
from egress_proxy.sources.manifests import (
    Contents,
    Stamp,
    Unreadable,
    contents_of,
    merge,
    merge_secrets,
    read_file,
    stamps,
)

# YAML allows this line nowhere but between documents, and no anchor reaches across it.
_BETWEEN_DOCUMENTS = re.compile(rb"(?m)^(?=---\s)")


class Manifests(NamedTuple):
    aliases: dict[AliasId, Alias]
    remote_cas: dict[str, dict[str, str]]
    mistakes: dict[AliasId, str]
    secrets: dict[SecretId, Secret]


class _File(NamedTuple):
    stamp: Stamp | None
    parts: dict[bytes, Contents]  # by the digest of their text
    error: BadInput | None = None  # if so, `parts` are from when it was last good


class ManifestReader:
    def __init__(self) -> None:
        self._files: dict[Path, _File] = {}

    def load(self, path: Path) -> Manifests:
        """Raises PartlyRead, so that one broken file holds up no edit to another."""
        found, unseen = stamps(path)
        hidden = {error.path for error in unseen}
        kept = {file: last for file, last in self._files.items() if hidden and hidden & {file, *file.parents}}
        self._files = kept | {file: self._read(file, stamp) for file, stamp in found.items()}
        if errors := [*unseen, *(file.error for file in self._files.values() if file.error)]:
            raise PartlyRead(errors, self._merged())
        return self._merged()

    def _read(self, file: Path, stamp: Stamp) -> _File:
        before = self._files.get(file, _File(None, {}))
        try:
            return (
                before if stamp == before.stamp else _File(stamp, _parse(file, read_file(file), before.parts))
            )
        except Unreadable as error:
            return _File(None, before.parts, error)
        except BadInput as error:
            return _File(stamp, before.parts, BadInput(str(error)))  # its traceback holds the whole file

    def _merged(self) -> Manifests:
        parts = [part for file in self._files.values() for part in file.parts.values()]
        merged = merge([found for part in parts for found in part.aliases])
        return Manifests(
            {alias_id: found.alias for alias_id, found in merged.items()},
            dict(entry for part in parts for entry in part.remote_cas),
            {each.service: str(each) for part in parts for each in part.mistakes},
            merge_secrets(entry for part in parts for entry in part.secrets),
        )


def _parse(file: Path, content: bytes, known: dict[bytes, Contents]) -> dict[bytes, Contents]:
    def parts(texts: list[bytes]) -> dict[bytes, Contents]:
        by_digest = {sha256(text).digest(): text for text in texts}
        return {
            digest: known.get(digest) or contents_of(file, parse_documents(file, text))
            for digest, text in by_digest.items()
        }

    try:
        return parts(_BETWEEN_DOCUMENTS.split(content))
    except BadInput:  # only the whole file gives true line numbers, and keeps a %YAML with its document
        return parts([content])
