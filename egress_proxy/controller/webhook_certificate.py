"""Makes and renews the webhook's certificate, and has the API server trust it.

The webhook cannot do this itself: the right to edit its configuration would let a thief point it at the
controller's own Pods. The root is not the aliases' CA, and its key is discarded at once.
"""

from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta
from functools import partial

import structlog
import trio
from cryptography import x509

from egress_proxy.certs.authority import CERTIFICATE, KEY, ROOTS, Files, issued_by, key_in
from egress_proxy.certs.profiles import BACKDATE, key_pem, make_leaf, make_root, new_key, pem
from egress_proxy.controller.queue import Queue
from egress_proxy.model.results import BadInput
from egress_proxy.sources.cluster.api import Api, Json
from egress_proxy.sources.cluster.own_secrets import data_for, files_of, secrets_path
from egress_proxy.sources.cluster.private_hooks import CONFIGURATION
from egress_proxy.sources.cluster.watch import Watch
from egress_proxy.sources.feeds import Source, all_listed
from egress_proxy.sources.mirror import Mirror

SERVICE = "egress-proxy-webhook"  # the chart's
LIFETIME = timedelta(days=365)
RENEW_WITH = timedelta(days=120)  # left
OVERLAP = timedelta(hours=1)  # for which earlier roots stay trusted; an upgrade's old Pods serve under one
SPREAD = 2.0  # seconds for every API server to see a new root, before it is used
RECHECK = 600.0  # seconds
MAX_ROOTS = 4  # of the oldest in a bundle, which are in use, and of the newest, which may be about to be

_GROUP = "/apis/admissionregistration.k8s.io/v1"
_KINDS = ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")
_SECRET = "secrets"

log = structlog.get_logger()


class WebhookCertificate:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api, self._name, self._secrets = api, name, secrets_path(namespace)
        self._host = f"{SERVICE}.{namespace}.svc"
        self._queue = Queue("webhook certificate", self._reconcile)
        self._seen: dict[str, Json] = {}
        self.sources: list[Source] = [self._watch(f"{_GROUP}/{kind}", CONFIGURATION, kind) for kind in _KINDS]
        self.sources.append(self._watch(self._secrets, name, "webhook certificate"))

    def _watch(self, path: str, name: str, source: str) -> Source:
        mirror = Mirror[str, Json](partial(self._changed, path.rpartition("/")[2]))
        return Watch(
            self._api, path, lambda it: (name, it), mirror, source, fieldSelector=f"metadata.name={name}"
        )

    def _changed(self, kind: str, _: str, value: Json | None) -> None:
        self._seen.pop(kind, None)
        if value:
            self._seen[kind] = value
        self._queue.add(self._name)

    async def run(self) -> None:
        await all_listed(self.sources)
        self._queue.add(self._name)
        await self._queue.run()

    async def _reconcile(self, _: str) -> float:
        secret = self._seen.get(_SECRET)
        if root := self._sound_root(files_of(secret or {})):
            settled = root.not_valid_before_utc + BACKDATE + OVERLAP < datetime.now(UTC)
            await self._trust(root, alone=settled and await self._is_stored(root))
        else:
            await self._replace(secret)
        return RECHECK

    async def _is_stored(self, root: x509.Certificate) -> bool:
        """Asked of the API server: a replica whose watch is behind would withdraw the root now in use."""
        listed = await self._api.call("GET", self._secrets, fieldSelector=f"metadata.name={self._name}")
        return any(self._sound_root(files_of(secret)) == root for secret in listed["items"])

    def _sound_root(self, files: Files) -> x509.Certificate | None:
        try:
            root, leaf = (x509.load_pem_x509_certificate(files[name]) for name in (ROOTS, CERTIFICATE))
            names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            whole = issued_by(leaf, root) and key_in(files, KEY).public_key() == leaf.public_key()
        except (KeyError, ValueError, BadInput, x509.ExtensionNotFound):
            return None
        fresh = leaf.not_valid_after_utc - RENEW_WITH > datetime.now(UTC)
        return root if whole and fresh and x509.DNSName(self._host) in names else None

    async def _replace(self, old: Json | None) -> None:
        """Of two replicas that do this at once, one is refused with 409, and its root goes unused."""
        root, key = make_root((), LIFETIME, x509.NameConstraints([x509.DNSName(self._host)], None)), new_key()
        leaf = make_leaf(root, key.public_key(), [self._host], LIFETIME)
        data = data_for({ROOTS: pem(root.certificate), CERTIFICATE: pem(leaf), KEY: key_pem(key)})
        if await self._trust(root.certificate, alone=False):
            await trio.sleep(SPREAD)
        if old:
            await self._api.call("PUT", f"{self._secrets}/{self._name}", {**old, "data": data})
        else:
            secret = {"metadata": {"name": self._name}, "type": "kubernetes.io/tls", "data": data}
            await self._api.call("POST", self._secrets, secret)
        log.info("made a certificate for the webhook", until=leaf.not_valid_after_utc.isoformat())

    async def _trust(self, root: x509.Certificate, alone: bool) -> bool:
        """Whether that changed any `caBundle`."""
        changed = False
        for kind in filter(self._seen.__contains__, _KINDS):
            configuration = self._seen[kind]
            hooks = [
                {"name": hook["name"], "clientConfig": {"caBundle": b64encode(wanted).decode()}}
                for hook in configuration.get("webhooks") or ()
                if (wanted := _bundle(b64decode(hook["clientConfig"].get("caBundle", "")), pem(root), alone))
            ]
            if hooks:
                patch = {
                    "metadata": {"resourceVersion": configuration["metadata"]["resourceVersion"]},
                    "webhooks": hooks,
                }
                await self._api.call(
                    "PATCH", f"{_GROUP}/{kind}/{CONFIGURATION}", patch, fieldManager="egress-proxy"
                )
                changed = True
        return changed


def _bundle(present: bytes, root: bytes, alone: bool) -> bytes | None:
    """None if what is `present` will do. A write that keeps failing must not grow it for ever."""
    if alone:
        return None if present == root else root
    if root in present:
        return None
    try:
        others = x509.load_pem_x509_certificates(present)
    except ValueError:
        others = []
    return pem(*others[:MAX_ROOTS], *others[MAX_ROOTS:][-MAX_ROOTS:]) + root
