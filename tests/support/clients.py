"""Clients of a running proxy: Python's `ssl`, curl and Node.

Each connects from a loopback address of its own, its `source`, by which `Proxy.logged` finds its line.
"""

import ipaddress
import itertools
import json
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import pytest

from tests.support.messages import get
from tests.support.programs import need
from tests.support.proxy import environment
from tests.support.remotes import PUBLIC_CA
from tests.support.streams import Stream
from tests.support.waiting import PATIENCE

SOURCES = "127.1.0.0/16"
_numbers = itertools.count()


def new_source(within=SOURCES):
    return str(ipaddress.ip_network(within)[1 + next(_numbers)])


def roots(proxy):
    """A file with the proxy's root and the remotes' root, as a pod would hold them."""
    bundle = proxy.folder / "roots.pem"
    if not bundle.exists():
        bundle.write_bytes((proxy.folder / "ca/ca.crt").read_bytes() + PUBLIC_CA.cert_pem.bytes())
    return bundle


def tls_context(cafile, alpn=(), check_name=True):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cafile)
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13 on
    context.check_hostname = check_name
    context.set_alpn_protocols(alpn)
    return context


def connect(proxy, port=80, source=None):
    return Stream(socket.create_connection(proxy.address(port), PATIENCE, (source or new_source(), 0)))


def connect_tls(proxy, name, port=443, *, alpn=(), check_name=True, context=None, source=None, **options):
    """A verified TLS connection. With None for a name it sends no SNI."""
    context = context or tls_context(roots(proxy), alpn, check_name and name is not None)
    return connect(proxy, port, source).start_tls(context, server_hostname=name, **options)


def refusal(proxy, name, port=443, **options):
    """Expects a handshake to be refused. Returns the access line, with the client's `alert` added."""
    context = tls_context(roots(proxy), check_name=False)
    with connect(proxy, port) as client, pytest.raises(ssl.SSLError) as caught:
        client.start_tls(context, server_hostname=name, **options)
    # OpenSSL spells them TLSV1_ALERT_ACCESS_DENIED and TLSV1_UNRECOGNIZED_NAME.
    alert = caught.value.reason.partition("_")[2].removeprefix("ALERT_").lower()
    return proxy.logged(client) | {"alert": alert}


def bad_gateway(proxy, name, port=443, status=502):
    """Expects an HTTPS request to get the ramp's own answer. Returns the access line."""
    with connect_tls(proxy, name, port) as client:
        reply = get(client, name)
        assert (reply.status, reply.body[:13]) == (status, b"egress-proxy:")
    return proxy.logged(client)


def curl(proxy, url, *arguments, cafile=None):
    """Runs curl as if DNS led every name to the proxy."""
    parts = urlsplit(url)
    host, port = proxy.address(parts.port or {"http": 80, "https": 443}[parts.scheme])
    source = new_source()
    steering = ["--connect-to", f"::{host}:{port}", "--interface", source, "--cacert", cafile or roots(proxy)]
    return _run([need("curl"), "--disable", "--silent", "--show-error", *steering, *arguments, url], source)


def node(proxy, script, port=443):
    """Runs a script in which `via` holds the options that lead a connection to the proxy."""
    host, port = proxy.address(port)
    source = new_source()
    via = json.dumps({"host": host, "port": port, "localAddress": source})
    command = [need("node"), "--eval", f"const via = {via};\n{script}"]
    return _run(command, source, {"NODE_EXTRA_CA_CERTS": str(roots(proxy))})


def _run(command, source, env=None):
    result = subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=PATIENCE)
    result.source = source
    return result
