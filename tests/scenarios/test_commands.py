"""The command line: `check`, `aliases`, `ca init`, `demo`, settings, and errors in one line."""

import json
import shutil
import stat
from pathlib import Path

import pytest
from cryptography import x509

from tests.support.clients import curl
from tests.support.proxy import Proxy, run, write_manifests
from tests.support.remotes import PUBLIC_CA, DeadPort, HttpRemote
from tests.support.services import reencrypt, service
from tests.support.waiting import wait_for

GOOD = [reencrypt("shop/pay"), service("shop/db", None, "db.remote.test")]
BAD = [service("shop/typo", mdoe="reencrypt"), service("shop/odd", host_header="preserved")]


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ca") / "made"
    assert run("ca", "init", folder).returncode == 0
    return folder


def assert_one_line_error(result, words):
    assert result.returncode > 0
    lines = [line for line in result.stderr.splitlines() if not line.startswith("{")]
    assert len(lines) == 1, result.stderr
    assert words in lines[0]


def test_check_accepts_good_manifests_and_the_examples(tmp_path):
    examples = Path(__file__).parents[2] / "manifests/examples"
    for path in (write_manifests(tmp_path / "good.yaml", *GOOD), examples):
        result = run("check", path)
        assert result.returncode == 0, result.stdout + result.stderr


def test_check_gives_the_file_object_and_cause_of_every_problem(tmp_path):
    result = run("check", write_manifests(tmp_path / "mixed.yaml", *GOOD, *BAD))
    assert result.returncode == 1
    for alias, hint in [("shop/typo", "egress-proxy/mode"), ("shop/odd", "preserve")]:
        [line] = [line for line in result.stdout.splitlines() if alias in line]
        assert "mixed.yaml" in line
        assert hint in line.lower().partition("did you mean")[2]
    assert "shop/pay" not in result.stdout


@pytest.mark.parametrize(
    "content",
    [b"metadata: [unclosed", b"kind: Service\nkind: Service", b"\xff\xfe\x00\xd8"],
    ids=["syntax", "duplicate key", "binary"],
)
def test_check_reports_a_file_that_cannot_be_read(tmp_path, content):
    (tmp_path / "broken.yaml").write_bytes(content)
    result = run("check", tmp_path)
    assert result.returncode == 1
    assert "broken.yaml" in result.stdout
    assert "Traceback" not in result.stderr


def test_aliases_prints_a_table_or_json(tmp_path):
    path = write_manifests(tmp_path / "mixed.yaml", *GOOD, *BAD)
    rows = {row["alias"]: row for row in json.loads(run("aliases", "--aliases", path, "-o", "json").stdout)}
    assert rows.keys() == {"shop/pay", "shop/db", "shop/typo", "shop/odd"}
    ready = {
        "alias": "shop/pay",
        "remote": "remote.test",
        "mode": "reencrypt",
        "ready": True,
        "problem": None,
        "message": "reencrypt to remote.test",
        "ports": [],
        "callers": ["*"],
        "ramp": "default",
        "allow_namespaces": [],
        "allow_requests": None,
        "rate_limit": None,
        "pool": True,
        "remote_tls": "modern",
        "log_requests": False,
        "credentials": None,
        **dict.fromkeys(["auth", "timeout", "fail_over_on", "split", "import"]),
        "back_off": False,
        "intercept": False,
        "client_cert": None,
        "fallbacks": None,
    }
    assert rows["shop/pay"] == ready
    assert not rows["shop/typo"]["ready"]
    assert "mdoe" in rows["shop/typo"]["problem"]

    [line] = [line for line in run("aliases", "--aliases", path).stdout.splitlines() if "shop/db" in line]
    assert {"db.remote.test", "passthrough"} <= set(line.split())


def test_ca_init_makes_a_constrained_two_tier_ca(ca):
    root, intermediate = (
        x509.load_pem_x509_certificates((ca / name).read_bytes()) for name in ("ca.crt", "tls.crt")
    )
    assert len(root) == 1
    intermediate[0].verify_directly_issued_by(root[0])
    assert intermediate[0].extensions.get_extension_for_class(x509.BasicConstraints).value.path_length == 0
    for certificate in (root[0], intermediate[0]):
        constraints = certificate.extensions.get_extension_for_class(x509.NameConstraints)
        assert constraints.critical
        assert "svc" in {name.value for name in constraints.value.permitted_subtrees}
    for key in ("tls.key", "offline/root.key"):
        assert stat.S_IMODE((ca / key).stat().st_mode) == 0o600


def test_ca_init_never_overwrites_a_ca(ca):
    before = (ca / "tls.key").read_bytes()
    assert_one_line_error(run("ca", "init", ca), str(ca))
    assert (ca / "tls.key").read_bytes() == before


def test_demo_shows_each_mode_and_exits():
    result = run("demo", "--once")
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("passthrough", "reencrypt", "curl"))


def test_help_names_the_commands_and_their_flags():
    assert {"serve", "check", "aliases", "ca", "demo"} <= set(run("--help").stdout.split())
    flags = run("serve", "--help").stdout
    assert all(flag in flags for flag in ("--aliases", "--listen", "--allow-range", "--drain-timeout"))


def test_every_flag_is_also_a_variable_and_a_flag_wins(lab, ca, tmp_path):
    remote = lab.add(HttpRemote())
    env = {
        "ALIASES": write_manifests(tmp_path / "aliases.yaml", reencrypt("shop/pay", {443: remote.port})),
        "LISTEN": "127.0.0.1:0=443",
        "ADMIN": "127.0.0.1:0",
        "CA_DIR": ca,
        "UPSTREAM_CA": lab.public_ca,
        "ALLOW_RANGE": "127.0.0.1/32",
        "CONNECT_TIMEOUT": "not a duration",
    }
    env = {f"EGRESS_PROXY_{name}": str(value) for name, value in env.items()}
    with Proxy(tmp_path, ["--resolver", lab.dns.address, "--connect-timeout=5s"], env=env) as proxy:
        wait_for(proxy.ready)
        assert curl(proxy, "https://pay.shop.svc/", cafile=ca / "ca.crt").stdout == "hello"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--no-such-flag", "--no-such-flag"),
        ("--listen=nonsense", "nonsense"),
        ("--listen=127.0.0.1:{taken}", "{taken}"),
        ("--admin=127.0.0.1:{taken}", "{taken}"),
        ("--idle-timeout=soon", "soon"),
        ("--allow-range=127.0.0.0/40", "127.0.0.0/40"),
        ("--aliases={tmp}/missing.yaml", "missing.yaml"),
        ("--aliases={tmp}/junk", "junk"),
        ("--kubeconfig={tmp}/junk", "junk"),
        ("--upstream-ca={tmp}/junk", "junk"),
        ("--ca-dir={tmp}/bad-key", "tls.key"),
        ("--ca-dir={tmp}/unconstrained", "constrain"),
    ],
)
def test_a_bad_setting_is_one_line_and_a_failure(lab, ca, tmp_path, flags, words):
    (tmp_path / "junk").write_text("{ not: [anything")
    shutil.copytree(ca, tmp_path / "bad-key")
    shutil.copy(tmp_path / "junk", tmp_path / "bad-key/tls.key")
    (unconstrained := tmp_path / "unconstrained").mkdir()
    intermediate = PUBLIC_CA.create_child_ca()
    PUBLIC_CA.cert_pem.write_to_path(unconstrained / "ca.crt")
    intermediate.cert_pem.write_to_path(unconstrained / "tls.crt")
    intermediate.private_key_pem.write_to_path(unconstrained / "tls.key")

    values = {"tmp": tmp_path, "taken": lab.add(DeadPort(silent=True)).port}
    sound = ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0", f"--resolver={lab.dns.address}", f"--ca-dir={ca}"]
    if "kubeconfig" not in flags:
        sound.append(f"--aliases={write_manifests(tmp_path / 'good.yaml', *GOOD)}")
    assert_one_line_error(run("serve", *sound, flags.format(**values)), words.format(**values))
