"""What a Secret of each kind must hold, and what `new` prints for it."""

import json

import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import rsa

from egress_proxy.certs.profiles import key_pem
from egress_proxy.model.names import AliasId
from egress_proxy.model.secrets.credentials import Auth
from egress_proxy.sources.secrets import digest_secret
from tests.support.proxy import run, write_manifests
from tests.support.services import MARKER, keys, reencrypt, secret

OAUTH = {"token_url": "https://auth.remote.test/token", "client_id": "shop", "client_secret": MARKER}
AWS = {"AWS_ACCESS_KEY_ID": "AKIA", "AWS_SECRET_ACCESS_KEY": MARKER}


@pytest.mark.parametrize(
    ("auth", "data", "words"),
    [
        ("headers", AWS, "annotate it egress-proxy/auth=aws"),
        ("headers", {"aws_secret_access_key": MARKER}, "egress-proxy/auth=aws"),
        (
            "headers",
            {"client_secret": MARKER},
            "'client_secret', of another kind; annotate it egress-proxy/auth=oauth2",
        ),
        ("query", OAUTH, "egress-proxy/auth=oauth2"),
        ("aws", {"key.json": MARKER}, "egress-proxy/auth=google"),
        ("aws", {"AWS_SECRET_ACCESS_KEY": MARKER}, "lacks the key 'AWS_ACCESS_KEY_ID'"),
        ("aws", AWS | {"AWS_PROFILE": "x"}, "'AWS_PROFILE', which auth aws does not know"),
        ("aws", AWS | {"AWS_SECRET_ACCESS_KEY": "$AWS_SECRET_ACCESS_KEY"}, "not expanded"),
        ("oauth2", OAUTH | {"token_url": "http://auth.remote.test/"}, "token_url that is not an https URL"),
        ("oauth2", OAUTH | {"token_url": f"https://a:{MARKER}@auth.remote.test/"}, "not an https URL"),
        ("oauth2", OAUTH | {"token_url": "https://auth.remote.test:99999/"}, "not an https URL"),
        ("oauth2", OAUTH | {"auth_method": "none"}, "neither client_secret_basic nor"),
        (
            "google",
            {"key.json": json.dumps({"type": "authorized_user", "x": MARKER}), "scope": "s"},
            "no service account",
        ),
        ("postgresql", {"username": "app", "password": ""}, "no value for 'password'"),
        ("query", {"_method": MARKER}, "frames or routes"),
        ("oauth", OAUTH, "oauth2"),
    ],
)
def test_a_mistake_is_named_and_no_value_is(auth, data, words):
    reason = _read(auth, data)
    assert words in reason and MARKER not in reason


def _read(auth, data):
    return str(digest_secret(AliasId("shop", "key"), keys("shop/key", auth, data)).credentials)


def test_a_file_as_an_editor_saves_it_reads_the_same():
    saved = {key: f"\ufeff{value}\r\n" for key, value in OAUTH.items()}
    secrets = (
        digest_secret(AliasId("shop", "key"), keys("shop/key", " OAuth2", data)) for data in (OAUTH, saved)
    )
    first, second = (each.credentials for each in secrets)
    assert first == second and first.token_server == ("auth.remote.test", 443)


def _account(key):
    account = {"client_email": "a@b", "private_key": key_pem(key).decode(), "token_uri": OAUTH["token_url"]}
    return {
        "key.json": "\ufeff" + json.dumps(account, indent=2).replace("\n", "\r\n") + "\r\n",
        "scope": "s\n",
    }


def test_a_google_key_may_come_from_windows_but_must_be_of_a_usual_size():
    key = rsa.generate_private_key(65537, 2048)
    assert _read("google", _account(key)) == "<credentials>"
    assert "2,048 to 4,096 bits" in _read("google", _account(rsa.generate_private_key(65537, 1024)))
    n = key.private_numbers()
    public = rsa.RSAPublicNumbers(1 << 2000 | 1, n.public_numbers.n)
    slow = rsa.RSAPrivateNumbers(n.p, n.q, n.d, n.dmp1, n.dmq1, n.iqmp, public)
    account = _account(slow.private_key(unsafe_skip_rsa_key_validation=True))
    assert "no service account" in _read("google", account)


@pytest.mark.parametrize(
    ("auth", "protocol", "more", "words"),
    [
        (None, "postgresql", {}, "auth: postgresql"),
        (None, "postgresql", {"allow_requests": "GET /"}, "its bounds refuse all but HTTP"),
        ("postgresql", "https", {}, "give a port the appProtocol postgresql"),
        ("headers", "postgresql", {}, "cannot read as HTTP"),
    ],
)
def test_a_login_is_ready_only_where_it_can_be_used(tmp_path, auth, protocol, more, words):
    login = secret("shop/key", kind="kubernetes.io/basic-auth", username="app", password=MARKER)
    login["metadata"]["annotations"] |= {"egress-proxy/auth": auth} if auth else {}
    alias = reencrypt("shop/db", {5432: 5432}, credentials="key", **more)
    alias["spec"]["ports"][0]["appProtocol"] = protocol
    [row] = json.loads(
        run("aliases", "--aliases", write_manifests(tmp_path / "a.yaml", login, alias), "-ojson").stdout
    )
    assert words in row["message"] and row["ready"] == words.startswith("auth")


def test_new_knows_postgresql_by_its_port():
    [port] = yaml.safe_load(run("new", "db", "remote.test:5432").stdout)["spec"]["ports"]
    assert (port["port"], port["appProtocol"]) == (5432, "postgresql")


def test_new_grants_the_charts_account_whatever_the_ramps_service_is_called():
    *_, binding = yaml.safe_load_all(
        run("new", "a", "remote.test", "--auth=aws", "--ramp-service=out").stdout
    )
    assert binding["subjects"][0]["name"] == "egress-proxy"


def test_an_address_beside_a_key_may_come_back():
    data = {"X-Auth-Email": "someone@example.com", "X-Auth-Key": MARKER}
    assert [
        *digest_secret(AliasId("shop", "key"), keys("shop/key", "headers", data)).credentials.watched()
    ] == [MARKER.encode()]


@pytest.mark.parametrize(
    ("hosts", "policy", "words"),
    [
        ("remote.test", {}, "does not list auth.remote.test"),
        ("remote.test, auth.remote.test:8443", {}, "does not list auth.remote.test:443"),
        ("*.test", {"allowHosts": ["remote.test"]}, "auth.remote.test"),
    ],
)
def test_the_token_server_is_held_to_the_hosts_and_the_policy(tmp_path, hosts, policy, words):
    write_manifests(
        tmp_path / "a.yaml",
        keys("shop/key", "oauth2", OAUTH, hosts),
        reencrypt("shop/pay", credentials="key"),
    )
    write_manifests(tmp_path / "policy.yaml", policy or {"logRequests": False})
    ran = run("check", tmp_path)
    assert ran.returncode == 1 and words in ran.stdout + ran.stderr


def test_new_prints_a_good_alias(tmp_path):
    (tmp_path / "pay.yaml").write_text(
        run("new", "pay", "https://API.example.com:8443/", "-n", "shop").stdout
    )
    [row] = json.loads(run("aliases", "--aliases", tmp_path, "-o", "json").stdout)
    assert (row["alias"], row["remote"], row["ready"], row["ports"][0]) == (
        "shop/pay",
        "api.example.com",
        True,
        {"port": 443, "target_port": 8443},
    )


@pytest.mark.parametrize("auth", [auth for auth in Auth if auth is not Auth.GOOGLE])
def test_its_secret_is_bad_until_it_is_filled_in_and_then_shows_its_kind(tmp_path, auth):
    path = tmp_path / "pay.yaml"
    path.write_text(run("new", "pay", "auth.remote.test", "-n", "shop", "--auth", auth).stdout)
    assert "has no value for" in (blank := run("check", path)).stdout + blank.stderr and blank.returncode == 1
    service, secret, *grant = yaml.safe_load_all(path.read_text())
    secret["stringData"] = {key: OAUTH.get(key, MARKER) for key in secret["stringData"]}
    write_manifests(path, service, secret, *grant)
    assert f"auth: {auth}" in (checked := run("check", "--strict", path)).stdout and checked.returncode == 0
    assert f"auth: {auth}" in run("aliases", "--aliases", path).stdout
