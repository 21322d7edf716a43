"""`auth: aws`: the request is signed anew, in place of the client's signature with a dummy key."""

import re
import time
from collections.abc import Callable
from functools import lru_cache, partial
from hashlib import sha256
from urllib.parse import unquote_to_bytes

from egress_proxy.connection.http.codec.message import FieldNames, FixedFields, Request
from egress_proxy.connection.http.codec.syntax import bad_request
from egress_proxy.connection.http.exchange import Exchange, Wait
from egress_proxy.connection.http.filters.keys import sigv4
from egress_proxy.connection.http.filters.keys.base import Hosts, KeyFilter, set_fields
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.secrets.credentials import Credentials

_HASH, _DATE, _TOKEN = b"x-amz-content-sha256", b"x-amz-date", b"x-amz-security-token"
_CLIENTS_TOKEN, _EXPECT = FieldNames([_TOKEN]), FieldNames([b"expect"])
_OF_NOTHING = sha256().hexdigest().encode()
_STATED = re.compile(rb"[0-9a-fA-F]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER").fullmatch
_SCOPE = re.compile(rb"Credential=[^/,\s]*+/[0-9]{8}/([-\w]{0,64})/([-\w.]{1,64})/aws4_request").search
_PRESIGNING = re.compile(
    rb"X-Amz-(?:Algorithm|Credential|Date|Expires|SignedHeaders|Signature|Security-Token)=", re.I
).match
_MAKES_KEYS = b"sts", b"iam", b"s3express"
_SIGNED_CHUNKS = (
    "the ramp cannot sign a body chunk by chunk; use an https endpoint, or turn chunked encoding off "
    "(chunkedEncodingEnabled in Java, UseChunkEncoding in .NET, DisableContentSha256 in minio-go)"
)


class AwsSignature(KeyFilter):
    def __init__(self, credentials: Credentials, hosts: Hosts) -> None:
        super().__init__(credentials, hosts)
        get = credentials.get
        self._key_id, self._region, self._service = (
            get("AWS_ACCESS_KEY_ID"),
            get("AWS_REGION"),
            get("AWS_SERVICE"),
        )
        self._session = [(_TOKEN, token)] if (token := get("AWS_SESSION_TOKEN")) else []
        self._signing_key = lru_cache(8)(partial(sigv4.signing_key, get("AWS_SECRET_ACCESS_KEY")))

    def on_request(self, exchange: Exchange) -> Wait | None:
        self.admit(exchange)
        request = exchange.request
        named, presigned = dict(request.fields()), _take_presigning(request)
        found = _SCOPE(presigned or named.get(b"authorization", b""))
        region, service = self._region or (found and found[1]), self._service or (found and found[2])
        if not (region and service):
            raise bad_request(
                "sign the request with any dummy key, or give the Secret AWS_REGION and AWS_SERVICE"
            )
        if service.lower() in _MAKES_KEYS:
            cause = f"{service.decode()} would hand the caller a key of its own"
            raise Refusal(Result.DENIED, cause, "call it with credentials of the Pod's", status=403)
        sign = partial(self._sign, exchange, region, service)
        if stated := named.get(_HASH) or (b"UNSIGNED-PAYLOAD" if presigned and service in sigv4.S3 else b""):
            if not _STATED(stated):
                raise bad_request(
                    _SIGNED_CHUNKS if stated.startswith(b"STREAMING-") else f"{_HASH.decode()} is no hash"
                )
            return sign(stated, True)
        if request.has_body:
            return Wait(partial(_hash_and_sign, exchange, partial(sign, in_head=service in sigv4.S3)))
        return sign(_OF_NOTHING, service in sigv4.S3)

    def _sign(self, exchange: Exchange, region: bytes, service: bytes, payload: bytes, in_head: bool) -> None:
        request, moment = exchange.request, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()).encode()
        request.edit(_CLIENTS_TOKEN, lambda *_: None)
        ours = [(_DATE, moment), *self._session, *[(_HASH, payload)] * in_head]
        theirs = [
            field
            for field in request.fields()
            if (field[0].startswith(b"x-amz-") and field[0] not in (_DATE, _HASH))
            or field[0] == b"content-type"
        ]
        scope, signed = (
            sigv4.Scope(moment[:8], region, service),
            [(b"host", request.host or b""), *ours, *theirs],
        )
        signature = sigv4.authorization(
            self._key_id,
            self._signing_key(scope),
            scope,
            moment,
            request.method,
            request.path,
            signed,
            payload,
        )
        set_fields(exchange, FixedFields([(b"authorization", signature), *ours]))


async def _hash_and_sign(exchange: Exchange, sign: Callable[[bytes], None]) -> None:
    if not exchange.ended:
        digest = await (exchange.body or exchange.client.hold_body(exchange)).hash()
        exchange.request.edit(_EXPECT, lambda *_: None)  # the client has had its 100
        sign(digest)


def _take_presigning(request: Request) -> bytes:
    """Takes the dummy key's signature out of a presigned URL, and returns it."""
    path, _, query = request.path.partition(b"?")
    parameters = query.split(b"&")
    if not (taken := list(filter(_PRESIGNING, parameters))):
        return b""
    others = b"&".join([each for each in parameters if not _PRESIGNING(each)])
    request.set_path(path + b"?" + others if others else path)
    return unquote_to_bytes(b"&".join(taken))
