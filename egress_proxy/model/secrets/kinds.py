"""Reads a Secret's keys as one kind of key. An error may name a key, but never holds a value."""

import json
import re
from base64 import b64encode
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from egress_proxy.model.names import Endpoint, parse_host, quote
from egress_proxy.model.secrets.credentials import MAX_KEYS, ROOTS, Auth, Credentials, Pair, is_sensitive
from egress_proxy.model.secrets.pem import tidy_roots

BASIC_AUTH = "kubernetes.io/basic-auth"
MAX_CREDENTIALS = 16 << 10  # bytes of names and values; few servers take a larger head
RSA_BITS = range(
    2048, 4097
)  # Google's have 2,048, and a signature with many more would hold other tenants up
MAX_PEM = 4 << 10  # bytes; room for the largest of those
AUTH_METHODS = b"client_secret_basic", b"client_secret_post"

Keys = Mapping[str, bytes]


class Shape(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    telltales: tuple[str, ...] = ()  # keys that no header or parameter is likely to be named


SHAPES = {  # of the kinds whose keys have fixed names
    Auth.OAUTH2: Shape(
        ("token_url", "client_id", "client_secret"),
        ("scope", "audience", "resource", "auth_method"),
        ("token_url", "client_secret"),
    ),
    Auth.GOOGLE: Shape(("key.json", "scope"), telltales=("key.json",)),
    Auth.AWS: Shape(
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_SESSION_TOKEN", "AWS_REGION", "AWS_SERVICE"),
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ),
    Auth.POSTGRESQL: Shape(("username", "password")),
}

# These frame a message, steer it, or would undo `allow-requests`. CGI and its heirs read _ as -.
_NOT_CREDENTIALS = re.compile(
    "host|content-length|transfer-encoding|(proxy-)?connection|keep-alive|te|trailer|upgrade|expect"
    "|http2-settings|max-forwards|forwarded|x-forwarded-host|x-(original|rewrite)-url"
    "|x-http-method(-override)?|x-method-override|accept-encoding|-method|-httpmethod"
).fullmatch
_KEY = re.compile(r"[-._a-zA-Z0-9]{1,253}").fullmatch  # every such key is a header's name too
_CONTROL = re.compile(rb"[\0-\x1f\x7f]").search
_URL = re.compile(rb"(?i:https)://[^\s/?#@]++(?:[/?][!-\"$-~]*+)?").fullmatch
# What a shell leaves of `Bearer $TOKEN` when the variable is unset, or in single quotes.
_UNFILLED = re.compile(
    rb'(?i:bearer|basic|token|api-?key|bot|oauth|key)(?: ++(?:Og==|\w++=(?:"")?))?'
    rb"|(?:[-\w]++ ++)?\$(?:[A-Z_][A-Z0-9_]*+|[{(]\w++[})])"
).fullmatch


def parse_credentials(
    secret_type: str, data: Keys, pass_cookies: bool = False, auth: Auth | None = None
) -> Credentials:
    """`auth` is None where the Secret does not say. Raises ValueError."""
    keys, roots = dict(data), None
    if (pem := keys.pop(ROOTS, None)) and not (roots := tidy_roots(pem)):
        raise ValueError(f"holds no PEM certificate in {ROOTS}, or a damaged one")
    if sum(len(key) + len(value) for key, value in keys.items()) > MAX_CREDENTIALS:
        raise ValueError(f"is larger than {MAX_CREDENTIALS >> 10} KiB")
    if len(keys) > MAX_KEYS:
        raise ValueError(f"has more than {MAX_KEYS} keys")
    if secret_type == BASIC_AUTH and auth in (None, Auth.HEADERS):
        credentials = _basic(keys, may_log_in=auth is None)
    else:
        _check_names(auth := auth or Auth.HEADERS, keys)
        credentials = _READERS[auth](auth, keys)
    return replace(credentials, roots=roots, pass_cookies=pass_cookies)


def _check_names(auth: Auth, keys: Keys) -> None:
    if not all(map(_KEY, keys)):
        raise ValueError("has a key that is not a header's name")  # it may be a value in the wrong place
    shape = SHAPES.get(auth)
    unknown = sorted(keys.keys() - {*shape.required, *shape.optional} if shape else keys)
    for other, (_, _, telltales) in SHAPES.items():
        found = [key for key in unknown if key.lower() in map(str.lower, telltales) and other is not auth]
        # Some APIs do take a client_secret in the query. None takes a token_url there.
        if found and (auth is not Auth.QUERY or found != ["client_secret"]):
            raise ValueError(
                f"has the key {quote(found[0])}, of another kind; annotate it egress-proxy/auth={other}"
            )
    if not shape:
        if not keys:
            raise ValueError(
                f"has no keys; each is a {'header' if auth is Auth.HEADERS else 'parameter'}'s name"
            )
    elif unknown:
        takes = ", ".join(shape.required + shape.optional)
        raise ValueError(
            f"has the key {quote(unknown[0])}, which auth {auth} does not know; it takes {takes}"
        )
    elif lacking := [key for key in shape.required if key not in keys]:
        raise ValueError(f"lacks the key {quote(lacking[0])}, which auth {auth} needs")


def _basic(keys: Keys, may_log_in: bool) -> Credentials:
    user, password = (_one_line(key, keys.get(key, b"")) for key in ("username", "password"))
    if b":" in user or not (user or password):
        raise ValueError("has a colon in its username" if user else "has no username and no password")
    header = b"Authorization", b"Basic " + b64encode(user + b":" + password)
    return Credentials((header,), login=(user, password) if may_log_in and user else None)


def _named_freely(auth: Auth, keys: Keys) -> Credentials:
    if len({key.lower() for key in keys}) < len(keys):
        raise ValueError(
            "has two keys that name one header" if auth is Auth.HEADERS else "has a key in two spellings"
        )
    for key in keys:
        if _NOT_CREDENTIALS(key.lower().replace("_", "-")) and (auth is Auth.HEADERS or key.startswith("_")):
            raise ValueError(f"has the key {quote(key)}, a header that frames or routes a message")
    return Credentials(_values(keys), auth)


def _oauth2(auth: Auth, keys: Keys) -> Credentials:
    credentials = Credentials(_values(keys), auth)
    if credentials.get("auth_method") not in (b"", *AUTH_METHODS):
        raise ValueError("has an auth_method that is neither client_secret_basic nor client_secret_post")
    return replace(credentials, token_server=_server_in("token_url", credentials.get("token_url")))


def _google(auth: Auth, keys: Keys) -> Credentials:
    try:
        account = json.loads(keys["key.json"])
        taken = {name: account[name].encode() for name in ("client_email", "private_key", "token_uri")}
        taken["private_key_id"] = account.get("private_key_id", "").encode()
        load_rsa_key(taken["private_key"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, UnsupportedAlgorithm):
        raise ValueError("holds no service account's RSA key of 2,048 to 4,096 bits in 'key.json'") from None
    scope = re.sub(rb"[\s,]+", b" ", keys["scope"].removeprefix(BOM_UTF8))
    values = (*((name.encode(), value) for name, value in taken.items()), *_values({"scope": scope}))
    return Credentials(values, auth, token_server=_server_in("token_uri", taken["token_uri"]))


def load_rsa_key(pem: bytes) -> RSAPrivateKey:
    """Testing its primes takes 50 ms. With numbers of the right size, the worst is a wrong signature."""
    key = len(pem) <= MAX_PEM and load_pem_private_key(pem, None, unsafe_skip_rsa_key_validation=True)
    if not isinstance(key, RSAPrivateKey) or key.key_size not in RSA_BITS:
        raise ValueError
    parts = key.private_numbers()
    exponent, modulus = parts.public_numbers.e, parts.public_numbers.n
    if parts.p * parts.q != modulus or exponent >> 32 or max(parts.d, parts.dmp1, parts.dmq1) > modulus:
        raise ValueError
    return key


def _aws(auth: Auth, keys: Keys) -> Credentials:
    return Credentials(_values(keys), auth)


def _postgresql(auth: Auth, keys: Keys) -> Credentials:
    user, password = (_one_line(key, keys[key]) for key in ("username", "password"))
    if not (user and password):
        raise ValueError(f"has no value for {quote('password' if user else 'username')}")
    return Credentials((), auth, login=(user, password))


_READERS: dict[Auth, Callable[[Auth, Keys], Credentials]] = {
    Auth.HEADERS: _named_freely,
    Auth.QUERY: _named_freely,
    Auth.OAUTH2: _oauth2,
    Auth.GOOGLE: _google,
    Auth.AWS: _aws,
    Auth.POSTGRESQL: _postgresql,
}


def _server_in(key: str, url: bytes) -> Endpoint:
    try:
        parts = urlsplit(url.decode("ascii"))
        if _URL(url) and parts.hostname and parts.port != 0:
            return Endpoint(parse_host(parts.hostname), parts.port or 443)
    except ValueError:
        pass
    raise ValueError(f"has a {key} that is not an https URL")


def _values(keys: Keys) -> tuple[Pair, ...]:
    return tuple((key.encode(), _value(key, value)) for key, value in sorted(keys.items()))


def _value(key: str, value: bytes) -> bytes:
    if not (value := _one_line(key, value).strip(b" ")):
        raise ValueError(f"has no value for {quote(key)}")
    if is_sensitive(key.encode()) and "type" not in key.lower() and _UNFILLED(value):
        raise ValueError(f"has no token in {quote(key)}, as when a shell variable is unset or not expanded")
    if "\N{NO-BREAK SPACE}".encode() in value:
        raise ValueError(f"has a no-break space in {quote(key)}, as copied from a web page")
    return value


def _one_line(key: str, value: bytes) -> bytes:
    """Less what an editor or `echo` puts round it."""
    value = re.sub(rb"\r?\n\Z", b"", value.removeprefix(BOM_UTF8))
    if _CONTROL(value):
        raise ValueError(f"has a second line or a control character in {quote(key)}")
    return value
