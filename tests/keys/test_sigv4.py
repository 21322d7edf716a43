"""The signer, held to botocore's."""

from hashlib import sha256
from urllib.parse import quote

import pytest
from botocore import auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given
from hypothesis import strategies as st

from egress_proxy.connection.http.filters.keys import sigv4

MOMENT, HOST = "20260102T030405Z", "service.example.com"
words = st.text(st.sampled_from("aZ09-_.~ +/%&=?#*é日"), max_size=6)
paths = st.lists(words | st.sampled_from([".", "..", ""]), max_size=4).map(
    lambda parts: "/" + quote("/".join(parts), safe="/~")
)
queries = st.lists(st.tuples(words.filter(bool), words), max_size=4)
values = st.text(st.sampled_from("ab,; \t"), max_size=8)
fields = st.lists(
    st.tuples(st.sampled_from(["x-amz-meta-a", "x-amz-meta-a-b", "x-amz-target", "content-type"]), values)
)


@pytest.mark.parametrize(("service", "signer"), [("s3", auth.S3SigV4Auth), ("dynamodb", auth.SigV4Auth)])
@given(st.sampled_from(["GET", "PUT", "POST"]), paths, queries, fields, st.binary(max_size=9))
def test_it_signs_as_botocore_does(service, signer, method, path, query, fields, body):
    encoded = "&".join(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in query)
    target, payload = path + "?" * bool(query) + encoded, sha256(body).hexdigest()
    fields = [*fields, ("x-amz-date", MOMENT), ("x-amz-content-sha256", payload)]
    request = AWSRequest(method, f"https://{HOST}{target}", data=body)
    for name, value in fields:
        request.headers[name] = value  # which adds one more
    request.context["timestamp"] = MOMENT
    theirs = signer(Credentials("AKID", "secret"), service, "eu-west-1")
    text = theirs.string_to_sign(request, theirs.canonical_request(request))
    theirs._inject_signature_to_request(request, theirs.signature(text, request))

    scope = sigv4.Scope(MOMENT[:8].encode(), b"eu-west-1", service.encode())
    signed = [(name.encode(), value.encode()) for name, value in [("host", HOST), *fields]]
    key = sigv4.signing_key(b"secret", scope)
    ours = sigv4.authorization(
        b"AKID", key, scope, MOMENT.encode(), method.encode(), target.encode(), signed, payload.encode()
    )
    assert ours.decode() == request.headers["Authorization"]
