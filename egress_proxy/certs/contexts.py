"""The standard library's TLS contexts, made from keys that never touch a disk."""

import ctypes
import os
import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from threading import Thread
from typing import BinaryIO

# The standard library's suites, then those with CBC and SHA-1, then those with RSA key exchange.
LEGACY_SUITES = (
    "@SECLEVEL=2:ECDH+AESGCM:ECDH+CHACHA20:DHE+AESGCM:ECDH+AES:DHE+AES:"
    "RSA+AESGCM:RSA+AES:!aNULL:!aDSS:!PSK:!AESCCM"
)
CONTEXT, ROOT = 48 << 10, 6 << 10  # bytes of a client's context, and of each root that it has parsed

_PEM_BODY = re.compile(rb"-----BEGIN [A-Z ]*CERTIFICATE-----([^-]*)")

_libc = ctypes.CDLL(None, use_errno=True)  # portable builds of Python lack os.memfd_create
_HAS_MEMORY_FILES = hasattr(_libc, "memfd_create")


def server_context(key_and_chain: bytes | None, protocol: str | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 1  # OpenSSL's second ticket adds to each handshake and is rarely used
    if protocol:
        context.set_alpn_protocols([protocol])
    if key_and_chain is not None:
        load_identity(context, key_and_chain)
    return context


def memory_file() -> BinaryIO:
    if (descriptor := _libc.memfd_create(b"egress-proxy", 1)) < 0:  # 1: close on exec
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "wb", buffering=0)


def load_identity(context: ssl.SSLContext, key_and_chain: bytes) -> None:
    """`ssl` reads keys only from a path, so it is given a path to something that exists only in memory."""
    if _HAS_MEMORY_FILES:
        with memory_file() as file:
            file.write(key_and_chain)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=b"")  # or it would prompt
    else:
        with _piped(key_and_chain) as chain, _piped(key_and_chain) as key:
            context.load_cert_chain(chain, key, password=b"")


@contextmanager
def _piped(data: bytes) -> Iterator[str]:
    """A path that gives `data` once. A thread writes it, since it may be more than a pipe holds."""

    def write() -> None:
        with suppress(BrokenPipeError), open(writer, "wb") as file:
            file.write(data)

    reader, writer = os.pipe()
    Thread(target=write).start()
    with open(reader, "rb"):
        yield f"/dev/fd/{reader}"


class ClientContext(ssl.SSLContext):
    _offered: Sequence[str] = ()

    def offer(self, protocols: Sequence[str]) -> None:
        """By ALPN, in the next handshake. A client copies the list as it is made, so this cannot race."""
        if protocols != self._offered:
            self.set_alpn_protocols(protocols)
            self._offered = protocols


class Trust:
    """The roots that a remote must lead to, and what is presented to it. Raises ValueError for bad roots."""

    def __init__(self, roots: bytes | None, system_roots: bool, identity: bytes | None = None) -> None:
        self._settings = roots, system_roots, identity
        self.context = _client_context(*self._settings)

    def presenting(self, identity: bytes | None) -> "Trust":
        return Trust(*self._settings[:2], identity)

    def size(self) -> int:
        """Bytes, roughly. One that presents nothing usually gets a second context."""
        contexts = 1 if self._settings[2] else 2
        return contexts * (CONTEXT + ROOT * self.context.cert_store_stats()["x509"])

    @cached_property
    def x25519_context(self) -> ClientContext:
        """Offers no other key exchange, which saves making a post-quantum key that would go unused."""
        context = _client_context(*self._settings)
        context.set_ecdh_curve("X25519")
        return context

    @cached_property
    def legacy_context(self) -> ClientContext:
        context = _client_context(*self._settings)
        context.set_ciphers(LEGACY_SUITES)
        context.options &= ~ssl.OP_NO_RENEGOTIATION
        return context


def is_legacy_suite(name: str) -> bool:
    return name.startswith("AES") or name.endswith("-SHA")


@cache
def _folder_of_system_roots() -> str | None:
    """OpenSSL's hashed folder, if it has every root that its bundle has.

    From there a context parses only the roots that it needs. The whole bundle costs each 800 KiB and 26 ms.
    """
    paths = ssl.get_default_verify_paths()
    if not (paths.cafile and paths.capath):
        return None
    try:
        hashed = {root for file in Path(paths.capath).glob("????????.[0-9]") for root in _roots_in(file)}
        return paths.capath if _roots_in(Path(paths.cafile)) <= hashed else None
    except OSError:
        return None


def _roots_in(file: Path) -> set[bytes]:
    return {b"".join(body.split()) for body in _PEM_BODY.findall(file.read_bytes())}


def _client_context(roots: bytes | None, system_roots: bool, identity: bytes | None) -> ClientContext:
    """Verifies chain and name. The flags are set here because Python's defaults vary by version."""
    context = ClientContext(ssl.PROTOCOL_TLS_CLIENT)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if identity:
        load_identity(context, identity)
        context.post_handshake_auth = True  # Apache asks only then, for a path that needs it
    if system_roots and identity and (folder := _folder_of_system_roots()):
        context.load_verify_locations(capath=folder)
    elif system_roots:
        context.load_default_certs()
    if roots is not None:
        try:
            context.load_verify_locations(cadata=roots.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise ValueError("it holds no PEM certificate, or a damaged one") from None
    return context
