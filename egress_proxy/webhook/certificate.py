"""The certificate that the webhook serves with, replaced as its Secret changes."""

import ssl

import structlog
import trio

from egress_proxy.certs.authority import CERTIFICATE, KEY, Files
from egress_proxy.certs.contexts import load_identity, server_context
from egress_proxy.sources.cluster.api import Api
from egress_proxy.sources.cluster.own_secrets import watch_secret

_NOT_A_PAIR = f"{CERTIFICATE} and {KEY} are not a PEM certificate and its key"

log = structlog.get_logger()


class ServingCertificate:
    """Through the API server, since a kubelet can take minutes to mount a Secret that came late."""

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self.context = server_context(None, "http/1.1")
        self.loaded = trio.Event()
        self.watch = watch_secret(api, namespace, name, self._changed, "webhook certificate")
        self.title = f"Secret {namespace}/{name}"

    def _changed(self, files: Files | None) -> None:
        """A bad or deleted Secret leaves the last good certificate in use."""
        identity = b"\n".join((files or {}).get(name, b"") for name in (KEY, CERTIFICATE))
        try:
            server_context(identity)
        except ssl.SSLError:
            cause = _NOT_A_PAIR if files else "it was deleted"
            log.error("webhook certificate not reloaded", source=self.title, cause=cause)
            return
        load_identity(self.context, identity)
        self.loaded.set()
        log.info("webhook certificate loaded", source=self.title)
