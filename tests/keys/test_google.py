"""`auth: google`, held to what google-auth sends for the same key, and used by a gRPC client."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import parse_qsl

import grpc
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from google.oauth2 import service_account

from egress_proxy.certs.profiles import key_pem
from tests.support.clients import roots
from tests.support.oauth import TokenServer
from tests.support.remotes import PUBLIC_CA
from tests.support.services import keys, reencrypt
from tests.support.waiting import PATIENCE

KEY = rsa.generate_private_key(65537, 2048)
SCOPES = ["https://www.googleapis.com/auth/pubsub", "openid"]


@pytest.fixture(scope="module")
def server(lab):
    server = lab.add(TokenServer())
    server.fault = lambda: {"access_token": server.new_token(), "expires_in": 3599, "token_type": "Bearer"}
    return server


@pytest.fixture(scope="module")
def account(server):
    names = {"client_email": "app@shop.iam.gserviceaccount.com", "private_key_id": "4f2a"}
    return {"type": "service_account", **names, "private_key": key_pem(KEY).decode(), "token_uri": server.url}


@pytest.fixture(scope="module")
def call(lab, server, account):
    def publish(message, context):
        [token] = [value for name, value in context.invocation_metadata() if name == "authorization"]
        return (
            message.upper() if server.accepts(token) else context.abort(grpc.StatusCode.UNAUTHENTICATED, "")
        )

    handler = grpc.method_handlers_generic_handler(
        "P", {"Publish": grpc.unary_unary_rpc_method_handler(publish)}
    )
    remote, leaf = grpc.server(ThreadPoolExecutor(2), [handler]), PUBLIC_CA.issue_cert("remote.test")
    pair = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    port = remote.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    remote.start()
    lab.callback(remote.stop, None)
    proxy = lab.serve(
        keys("shop/key", "google", {"key.json": json.dumps(account, indent=2), "scope": ",\n".join(SCOPES)}),
        reencrypt("shop/pubsub", {443: port}, credentials="key"),
    )
    options = [("grpc.default_authority", "pubsub.shop.svc"), ("grpc.enable_http_proxy", 0)]
    trust = grpc.ssl_channel_credentials(roots(proxy).read_bytes())
    with grpc.secure_channel("{}:{}".format(*proxy.address()), trust, options) as channel:
        yield channel.unary_unary("/P/Publish")


def test_a_grpc_client_needs_no_key_and_its_first_calls_wait_for_one_token(call, server):
    calls = [call.future(b"x" * 100_000, PATIENCE, [("authorization", "Bearer dummy")]) for _ in range(20)]
    assert {each.result() for each in calls} == {b"X" * 100_000}
    assert len(server.asked) == 1


def test_the_grant_is_the_one_that_google_auth_sends(call, server, account):
    def record(url, method, headers, body, **_):
        theirs.update(url=url, type=headers["Content-Type"], form=dict(parse_qsl(body.decode())))
        return SimpleNamespace(status=200, data=b'{"access_token": "t"}', headers={})

    def read(form):
        claims = jwt.decode(form["assertion"], KEY.public_key(), ["RS256"], options={"verify_aud": False})
        claims["exp"] -= claims.pop("iat")
        return form | {"assertion": (jwt.get_unverified_header(form["assertion"]), claims)}

    theirs = {}
    service_account.Credentials.from_service_account_info(account, scopes=SCOPES)._perform_refresh_token(
        record
    )
    call(b"", PATIENCE)
    ours = server.asked[-1]
    assert (server.url, ours.headers["Content-Type"], read(ours.form)) == (
        theirs["url"],
        theirs["type"],
        read(theirs["form"]),
    )
