"""What is sent to a token server, and what is made of its answer. There is no I/O here."""

import json
import re
import time
from base64 import b64encode
from typing import Any, NamedTuple
from urllib.parse import quote_from_bytes, urlencode, urlsplit

import jwt

from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.route import Route
from egress_proxy.model.routing.target import Target
from egress_proxy.model.secrets.credentials import Auth, Credentials
from egress_proxy.model.secrets.kinds import load_rsa_key

UNSTATED, LONGEST = 600.0, 24 * 3600.0  # seconds that a token is taken to last; a 401 corrects either
AHEAD, LEAST_AHEAD = 300.0, 1.5  # seconds before its end; servers count whole ones, so it may end one early
GOOGLE_AUDIENCE = "https://oauth2.googleapis.com/token"  # whatever the key's token_uri is

_TOKEN = re.compile(r"[!-~]{1,16000}").fullmatch
_ERROR = re.compile(r"[A-Za-z][-A-Za-z_. ]{0,63}").fullmatch  # a code; other words could repeat a key


class Grant(NamedTuple):
    """All that makes one token unlike another."""

    credentials: Credentials
    server: Target


class Token(NamedTuple):
    value: bytes
    renew_at: float  # by the monotonic clock, which a Pod's processes share
    expires: float

    def __repr__(self) -> str:
        return "<token>"


class TokenRequest(NamedTuple):
    path: str
    authorization: bytes | None
    form: bytes


def grant_of(route: Route) -> Grant | None:
    if not (route.credentials and (server := route.credentials.token_server)):
        return None
    target = Target(
        route.effective_alias.id, server.host, server.port, server.host, True, route.credentials.roots
    )
    return Grant(route.credentials, target)


def failed(grant: Grant, cause: str, cure: str = "") -> Refusal:
    return Refusal(
        Result.TOKEN_FAILED, f"the token server {grant.server.authority} {cause}", cure, status=502
    )


def request_for(credentials: Credentials) -> TokenRequest:
    get, authorization = credentials.get, None
    if credentials.auth is Auth.GOOGLE:  # RFC 7523, 2.1
        url, form = get("token_uri"), {"assertion": _assertion(credentials)}
        form["grant_type"] = b"urn:ietf:params:oauth:grant-type:jwt-bearer"
    else:  # RFC 6749, 4.4 and 2.3.1
        url, form = get("token_url"), {"grant_type": b"client_credentials"}
        form |= {key: get(key) for key in ("scope", "audience", "resource") if get(key)}
        client = {key: get(key) for key in ("client_id", "client_secret")}
        if get("auth_method") == b"client_secret_post":
            form |= client
        else:
            login = ":".join(quote_from_bytes(each, safe="") for each in client.values())
            authorization = b"Basic " + b64encode(login.encode())
    parts = urlsplit(url.decode())
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return TokenRequest(path, authorization, urlencode(form).encode())


def _assertion(credentials: Credentials) -> bytes:
    email, scope, key_id = (
        credentials.get(key).decode("latin-1") for key in ("client_email", "scope", "private_key_id")
    )
    now = int(time.time())
    claims = {"iat": now, "exp": now + 3600, "iss": email, "aud": GOOGLE_AUDIENCE, "scope": scope}
    key = load_rsa_key(credentials.get("private_key"))
    return jwt.encode(claims, key, "RS256", {"kid": key_id} if key_id else None).encode()


def token_in(grant: Grant, status: int, body: bytes, asked_at: float) -> Token:
    """Real servers answer 201, answer 200 with an `error`, and give `expires_in` as text or not at all."""
    try:
        answer: dict[str, Any] = {**json.loads(body)}
    except (ValueError, TypeError, RecursionError):
        answer = {}
    value, error = answer.get("access_token"), answer.get("error")
    if error or not 200 <= status < 300:
        tellable = (
            isinstance(error, str)
            and _ERROR(error)
            and not any(map(error.encode().count, grant.credentials.watched()))
        )
        cure = (
            "redirects are not followed, so give the final URL" if 300 <= status < 400 else "check the Secret"
        )
        raise failed(
            grant,
            f"answered {status}" + (f", with the error {error}" if tellable else ""),
            cure if status < 500 else "",
        )
    if not (isinstance(value, str) and _TOKEN(value)):
        raise failed(grant, f"answered {status} with no access_token", "check the Secret's URL")
    lifetime = _seconds(answer.get("expires_in"))
    ahead = min(max(min(lifetime / 4, AHEAD), LEAST_AHEAD), lifetime / 2)
    return Token(value.encode(), asked_at + lifetime - ahead, asked_at + lifetime)


def _seconds(stated: Any) -> float:
    try:
        seconds = float(stated)
    except (ValueError, TypeError, OverflowError):
        return UNSTATED
    return min(max(seconds, 2.0), LONGEST) if seconds > 0 else UNSTATED
