"""A CA kept in a folder."""

import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from egress_proxy.certs import real_names
from egress_proxy.certs.authority import CERTIFICATE, KEY, ROOTS, Authority, Files, new_files
from egress_proxy.certs.bundle import labelled
from egress_proxy.certs.profiles import key_pem, make_root
from egress_proxy.certs.real_names import HostCas
from egress_proxy.certs.rotation import NEXT_CERTIFICATE, NEXT_KEY
from egress_proxy.model.aliases.table import Table
from egress_proxy.model.names import is_host_name
from egress_proxy.model.real_names import RealNames
from egress_proxy.model.results import BadInput

# In a subfolder, which `kubectl create secret --from-file=DIR` does not read.
ROOT_KEY = "offline/root.key"
REAL_NAMES, REAL_ROOTS = "real-names", "real-names.crt"  # a subfolder likewise, and what clients trust
_NAMES = (ROOTS, KEY, CERTIFICATE, NEXT_KEY, NEXT_CERTIFICATE)


def create(folder: Path, domains: Sequence[str]) -> None:
    """Makes a CA and leaves the root's key with the operator."""
    with _locked(folder, make=True):
        if _read(folder) or (folder / ROOT_KEY).exists():
            raise BadInput("it already holds a CA, which is left as it is")
        root = make_root(domains)
        _write(folder, {ROOT_KEY: key_pem(root.key), **new_files(root)})


def open_or_create(folder: Path, domains: Sequence[str]) -> Authority:
    """A CA that is made here, on first use, discards its root's key."""
    with _locked(folder, make=True):
        if not _read(folder):
            _write(folder, new_files(make_root(domains)))
        return Authority.load(_read(folder))


def load(folder: Path) -> Authority:
    with _locked(folder):
        return Authority.load(_read(folder))


def edit(folder: Path, change: Callable[[Files], Files]) -> None:
    """Files go only after all are written, so a step that was interrupted can be run again."""
    with _locked(folder):
        before = _read(folder)
        after = change(before)
        _write(folder, {name: content for name, content in after.items() if before.get(name) != content})
        for name in sorted(before.keys() - after.keys()):
            (folder / name).unlink()


def keep_real_names(folder: Path, names: RealNames, table: Table) -> HostCas:
    """Makes and withdraws the intercepted hosts' CAs. With no change, nothing is written."""
    with _locked(folder):
        paths = [path for path in (folder / REAL_NAMES).glob("*") if is_host_name(path.name)]
        stored = {path.name: path.read_bytes() for path in paths}
        files = real_names.to_store(stored, names, table)
        _write(folder, {f"{REAL_NAMES}/{host}": files[host] for host in files.keys() - stored})
        for host in stored.keys() - files:
            (folder / REAL_NAMES / host).unlink()
        cas = real_names.load(files, names, table)
        roots, path = b"".join(map(labelled, cas.values())), folder / REAL_ROOTS
        if roots != (path.read_bytes() if path.exists() else b""):
            _write(folder, {REAL_ROOTS: roots})
        return cas


@contextmanager
def _locked(folder: Path, make: bool = False) -> Iterator[None]:
    """Keeps two processes from making two CAs, and names the folder in any error."""
    try:
        if make:
            folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadInput(f"CA folder {error.filename or folder}: {error.strerror}") from None
    except BadInput as error:
        raise BadInput(f"CA folder {folder}: {error}") from None


def _read(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in _NAMES if (folder / name).exists()}


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(mode=0o700, exist_ok=True)
        draft = path.with_name(f".{path.name[:200]}.new")
        mode = 0o600 if b"PRIVATE KEY" in content else 0o644
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
