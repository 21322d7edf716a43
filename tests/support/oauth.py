"""A real OAuth 2 server, made with Authlib, and an API that takes only its live tokens."""

import json
import logging
import secrets
import time
from types import SimpleNamespace

import flask
from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2.rfc6749 import ClientMixin, grants
from werkzeug.serving import make_server

from tests.support.messages import read_message, response
from tests.support.remotes import PUBLIC_CA, Remote, server_context
from tests.support.services import MARKER, keys
from tests.support.waiting import background

CLIENT_ID, CLIENT_SECRET = "shop:app", f"s3cret+/={MARKER}"


class _Client(ClientMixin):
    def get_client_id(self):
        return CLIENT_ID

    def check_client_secret(self, given):
        return given == CLIENT_SECRET

    def check_endpoint_auth_method(self, method, endpoint):
        return True

    def check_grant_type(self, kind):
        return kind == "client_credentials"

    def get_allowed_scope(self, scope):
        return scope or ""


class _Grant(grants.ClientCredentialsGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = ("client_secret_basic", "client_secret_post")


class TokenServer:
    """`fault`, if set, is called in place of Authlib, and returns what Flask takes for a response."""

    def __init__(self, lifetime=3600):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.lifetime, self.fault = lifetime, None
        self.ends = {}  # of each token
        self.asked = []
        app = flask.Flask(__name__)
        app.config["OAUTH2_TOKEN_EXPIRES_IN"] = {"client_credentials": lifetime}
        app.config["OAUTH2_ACCESS_TOKEN_GENERATOR"] = lambda *_, **__: self.new_token()
        self._oauth = AuthorizationServer(
            app, lambda name: _Client() if name == CLIENT_ID else None, lambda *_: None
        )
        self._oauth.register_grant(_Grant)
        app.post("/token")(self._token)
        context = server_context(PUBLIC_CA.issue_cert("auth.remote.test"))
        self._server = make_server("127.0.0.1", 0, app, threaded=True, ssl_context=context)
        self.url = f"https://auth.remote.test:{self._server.port}/token"
        background(self._server.serve_forever, 0.02)

    def new_token(self):
        self.ends[token := f"{secrets.token_hex(8)}-{MARKER}"] = int(time.time()) + self.lifetime
        return token

    def _token(self):
        request = flask.request
        self.asked.append(SimpleNamespace(form=request.form.to_dict(), headers=dict(request.headers)))
        return self.fault() if self.fault else self._oauth.create_token_response()

    def accepts(self, authorization):
        return time.time() <= self.ends.get(authorization.removeprefix("Bearer "), 0)

    def secret(self, name, **more):
        return keys(
            name,
            "oauth2",
            {"token_url": self.url, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET} | more,
        )

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Api(Remote):
    """Answers 200 to a live token and 401 to any other. /echo repeats the token."""

    def __init__(self, server):
        self.server, self.requests = server, []
        super().__init__()

    def handle(self, stream):
        while True:
            self.requests.append(message := read_message(stream))
            token = "".join(message.all("authorization"))
            body = json.dumps({"token": token}).encode() if " /echo " in message.line else b"{}"
            stream.send(response(body, status="200 OK" if self.server.accepts(token) else "401 Unauthorized"))
