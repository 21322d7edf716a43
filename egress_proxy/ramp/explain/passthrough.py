"""In passthrough the client meets the remote's own certificate. This looks at it as that client would."""

import ssl
from collections.abc import Awaitable, Callable

from cryptography import x509

from egress_proxy.certs.contexts import Trust
from egress_proxy.connection.io.handshake import handshake
from egress_proxy.connection.io.handshake_errors import describe
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.tls import TlsSession
from egress_proxy.model.names import quote
from egress_proxy.model.results import Result
from egress_proxy.model.routing.target import Target
from egress_proxy.model.status.secret_states import out_of_date
from egress_proxy.ramp.explain.handshake import Watcher, client_cert_step, late_refusal
from egress_proxy.ramp.explain.steps import Step, doubt

_STEP = "certificate"
_NOT_TLS = "wrong version number", "record layer failure", "packet length too long"
_EXPIRED, _WRONG_NAME, _WRONG_ADDRESS = 10, 62, 64  # OpenSSL's X509_V_ERR_ codes


async def passthrough_steps(
    remote: Socket, again: Callable[[], Awaitable[Socket]], name: str, target: Target, trust: Trust, web: bool
) -> list[Step]:
    """`name` is the one that the client calls. `web`: it is sure to speak TLS, and to check the name."""
    context, watcher, distrust = trust.presenting(None).legacy_context, Watcher(), None
    watcher.watch(context)
    session, error = await _shake(remote, context, name)
    if isinstance(error, ssl.SSLCertVerificationError):  # once more, to read what could not be verified
        distrust, context.check_hostname, context.verify_mode = error, False, ssl.CERT_NONE
        session, error = await _shake(remote := await again(), context, name)
    if error and not watcher.asked:
        return [_no_handshake(describe(error), name, target, web)]
    leaf = None if error else session.ssl_object.getpeercert(binary_form=True)
    steps = [_judge(leaf, distrust, name, target)]
    if watcher.asked:
        refusal = describe(error) if error else await late_refusal(remote)
        steps.append(client_cert_step(target, watcher, refusal))
    return steps


async def _shake(remote: Socket, context: ssl.SSLContext, name: str) -> tuple[TlsSession, OSError | None]:
    session = TlsSession(context, name)
    try:
        await handshake(remote, session, remote.early)
    except OSError as error:
        return session, error
    return session, None


def _cure(name: str, target: Target) -> str:
    if name == target.host:
        return "call a name that is on the remote's certificate"
    return f"set egress-proxy/mode: reencrypt, or call the real name, {target.host}"


def _no_handshake(cause: str, name: str, target: Target, web: bool) -> Step:
    if cause in _NOT_TLS:
        cure = "check the targetPort, or give --http if the client speaks plain HTTP"
        return Step(
            _STEP, False if web else None, "the remote does not speak TLS", Result.CONNECT_FAILED, cure
        )
    text = f"TLS with the remote as {name} failed: {cause}"
    if cause == "alert unrecognized name":
        return Step(_STEP, False, text, Result.CONNECT_FAILED, _cure(name, target))
    return doubt(_STEP, f"{text}; the client's own TLS may fare better", _cure(name, target))


def _judge(der: bytes | None, error: ssl.SSLCertVerificationError | None, name: str, target: Target) -> Step:
    if not error:
        return Step(_STEP, True, f"passthrough: the remote's own certificate verifies as {name}")
    try:
        leaf = x509.load_der_x509_certificate(der or b"")
        found = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names, stale = [str(each.value).lower() for each in found], out_of_date(leaf)
    except (ValueError, x509.InvalidVersion, x509.ExtensionNotFound, x509.DuplicateExtension):
        names, stale = [], None
    covered = name in names or f"*.{name.partition('.')[2]}" in names
    if error.verify_code in (_WRONG_NAME, _WRONG_ADDRESS) or (names and not covered):
        only = f", only {', '.join(map(quote, names[:3]))}{' and more' * (len(names) > 3)}" * bool(names)
        text = f"the remote's certificate does not cover {name}{only}"
        return Step(_STEP, False, text, Result.REMOTE_UNTRUSTED, _cure(name, target))
    if stale or error.verify_code == _EXPIRED:
        text = f"the remote's certificate {stale or 'has expired'}"
        return Step(_STEP, False, text, Result.REMOTE_UNTRUSTED, "have the remote's owner renew it")
    text = (
        f"the remote's CA is not one that the ramp trusts ({error.verify_message}); the client must trust it"
    )
    if not names:
        return doubt(_STEP, f"{text}. Its names could not be read", _cure(name, target))
    return doubt(_STEP, text, "give the client the remote's CA, or have the remote send its whole chain")
