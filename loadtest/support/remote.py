"""The stand-in remote: nginx with TLS 1.3, a P-256 certificate and AES-128-GCM."""

import os
import socket
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import trustme

from loadtest.support.lab import Lab, free_port
from loadtest.support.nginx import HTTP_DEFAULTS, serve_tls, start_nginx
from loadtest.support.programs import from_debian
from tests.support.resolver import Resolver

REMOTE_NAME, FALLBACK_NAME = "remote.test", "fallback.remote.test"
ADDRESSES = ["127.0.0.1", "127.0.0.2"]  # Of a remote that has a name, as real ones do.
REPLY_SIZES = {"/small": 1024, "/bulk": 4 * 1024 * 1024}

# The remote records a request only if its path ends in this, so that measured requests cost it no log line.
WITNESS = "?witness=1"


@dataclass(frozen=True)
class Seen:
    """One request, as it reached the remote."""

    host: str
    sni: str
    cipher: str
    resumed: bool
    first_on_connection: bool

    @classmethod
    def parse(cls, line: str) -> "Seen":
        host, sni, cipher, reused, number = line.split()
        return cls(host, sni, cipher, reused == "r", number == "1")


@dataclass(frozen=True)
class Remote:
    port: int
    ca: Path
    witness_log: Path
    resolver: str | None = None  # The DNS server that knows its name, if it is to be dialled by that.

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def host(self) -> str:
        """The `Host` that a rewriting proxy sends."""
        return f"{REMOTE_NAME}:{self.port}"

    def take_seen(self) -> list[Seen]:
        """The witnessed requests since the last call."""
        lines = self.witness_log.read_text().splitlines()
        os.truncate(self.witness_log, 0)
        return [Seen.parse(line) for line in lines]


def start_remote(lab: Lab, *aliases: str, host: str = "127.0.0.1", named: bool = False) -> Remote:
    """Its certificate covers `aliases` too, as passthrough requires."""
    ca = trustme.CA(key_type=trustme.KeyType.ECDSA)
    pem = lab.write("remote.pem", issue(ca, REMOTE_NAME, *aliases))
    remote = Remote(free_port(), lab.write("remote-ca.crt", ca.cert_pem.bytes()), lab.folder / "witness.log")
    if named:
        dns = lab.cleanup.enter_context(closing(Resolver()))
        dns.records = dict.fromkeys([REMOTE_NAME, FALLBACK_NAME], ADDRESSES)
        remote = replace(remote, resolver=dns.address)
    config = _config(ADDRESSES if named else [host], remote, pem, _write_replies(lab))
    process = start_nginx(lab, "remote", from_debian("nginx", "-V").path, lab.load_core, config)
    process.wait_until(lambda: socket.create_connection((host, remote.port)).close())
    return remote


def issue(ca: trustme.CA, *names: str) -> bytes:
    """A P-256 key and its certificate chain, as one PEM file."""
    return ca.issue_cert(*names, key_type=trustme.KeyType.ECDSA).private_key_and_cert_chain_pem.bytes()


def _write_replies(lab: Lab) -> Path:
    root = lab.folder / "replies"
    root.mkdir()
    for path, size in REPLY_SIZES.items():
        lab.write(root.name + path, os.urandom(size))
    return root


def _config(hosts: list[str], remote: Remote, pem: Path, root: Path) -> str:
    listen = " ".join(f"listen {host}:{remote.port} ssl http2 backlog=4096;" for host in hosts)
    return f"""
        http {{
            {HTTP_DEFAULTS}
            log_format seen '$http_host $ssl_server_name $ssl_cipher '
                            '$ssl_session_reused $connection_requests';
            open_file_cache max=16;
            server {{
                {listen}
                {serve_tls(pem)}
                root {root};
                client_max_body_size 0;
                location /small/ {{ rewrite ^ /small break; }}
                error_page 405 =200 $uri?$args;  # So that a POST gets the file too.
                location /token {{ return 200 '{{"access_token": "{"t" * 64}"}}'; }}
                location /upload {{ return 204; }}
                access_log {remote.witness_log} seen if=$arg_witness;
            }}
        }}
    """
