"""Programs that call a remote by its own name, through a ramp that signs for itself."""

import json
import ssl
import subprocess

import pytest
from cryptography import x509

from egress_proxy.certs import real_names
from egress_proxy.model.aliases.alias import Alias, Mode
from egress_proxy.model.aliases.table import Table
from egress_proxy.model.names import AliasId
from egress_proxy.model.real_names import MAX_FOR_A_NAMESPACE, MAX_HOSTS, RealNames
from tests.support.authorities import forge, trusting
from tests.support.clients import connect, connect_tls, curl
from tests.support.messages import get
from tests.support.programs import need
from tests.support.proxy import run, write_manifests
from tests.support.remotes import PUBLIC_CA, HttpRemote
from tests.support.services import MARKER, reencrypt, secret, service
from tests.support.tenants import CALLERS, within
from tests.support.waiting import PATIENCE, wait_for

HOST, KEY = "api.remote.test", f"Bearer {MARKER}"
PUBLIC = PUBLIC_CA.cert_pem.bytes()
TOKEN = secret("shop/key", "*.remote.test", Authorization=KEY)


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote())


def vendor(remote, name="shop/vendor", host=HOST, **more):
    settings = {"intercept": "true", "credentials": "key", "allow_namespaces": "*"} | more
    return reencrypt(name, {443: remote.port}, host, **settings)


def serve(lab, *manifests, listed=HOST, flags=()):
    policy = write_manifests(lab.folder / "policy.yaml", CALLERS)
    return lab.serve(TOKEN, *manifests, flags=["--policy", policy, f"--intercept-hosts={listed}", *flags])


@pytest.fixture(scope="module")
def proxy(lab, remote):
    return serve(
        lab,
        vendor(remote, allow_requests="GET /"),
        vendor(remote, "shop/late", "eu.cdn.remote.test"),
        vendor(remote, "shop/unlisted", "other.remote.test"),
        service("ops/vendor", None, "vendor.shop.svc.cluster.local", intercept="true"),
        service("bank/vendor", None, "vendor.shop.svc.cluster.local"),
        service("bank/direct", {443: remote.port}, HOST),
        listed=f"{HOST}, *.cdn.remote.test",
        flags=["--connect-listen=127.0.0.1:0", "--workers=2"],
    )


def roots(proxy):
    return proxy.folder / "ca/real-names.crt"


def call(proxy, namespace="shop", trusted=None, name=HOST):
    context = trusting(trusted or roots(proxy).read_bytes())
    return connect_tls(proxy, name, context=context, source=within(namespace))


@pytest.mark.parametrize("namespace", ["shop", "ops"])
def test_the_owner_and_an_import_that_asks_get_the_key(proxy, remote, namespace):
    with call(proxy, namespace) as client:
        assert get(client, HOST).status == 200
    assert remote.requests[-1]["authorization"] == KEY
    line = proxy.logged(client)
    assert (line["alias"], line["mode"], line["sni"]) == (f"{namespace}/vendor", "reencrypt", HOST)


def test_any_other_namespace_sees_the_remotes_own_certificate(proxy, remote):
    with call(proxy, "bank", PUBLIC) as client:
        assert get(client, HOST).status == 200
    assert not remote.requests[-1].all("authorization")


def test_the_rules_hold_and_host_must_be_that_name(proxy):
    def status(*arguments):
        done = curl(
            proxy, f"https://{HOST}/", "-o/dev/null", "-w%{http_code}", *arguments, cafile=roots(proxy)
        )
        return int(done.stdout)

    hosts = [f"-HHost: {name}" for name in (f"{HOST}:443", "other.remote.test", "vendor.shop.svc")]
    assert [status(each) for each in ("-XDELETE", *hosts)] == [403, 200, 421, 421]


def test_https_proxy_leads_there_too(proxy, remote):
    via = proxy.wait_for_event("connect listening")["address"]
    command = [need("curl"), "-qsS", "--noproxy", "", "-x", via, "--interface", within("shop")]
    command += ["--cacert", roots(proxy), f"https://{HOST}/"]
    assert subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout == b"hello"
    assert remote.requests[-1]["authorization"] == KEY


def test_a_host_under_a_pattern_gets_a_root_of_its_own(proxy):
    ours, theirs = x509.load_pem_x509_certificates(roots(proxy).read_bytes())
    permitted = [
        root.extensions.get_extension_for_class(x509.NameConstraints).value.permitted_subtrees
        for root in (ours, theirs)
    ]
    assert permitted == [[x509.DNSName(HOST)], [x509.DNSName("eu.cdn.remote.test")]]
    call(proxy, name="eu.cdn.remote.test").close()
    assert proxy.metric("ca_expiry_timestamp_seconds", tier="real-name")


@pytest.mark.parametrize("name", ["other.remote.test", "unlisted.shop.svc"])
def test_a_host_that_is_not_listed_makes_its_alias_bad(proxy, name):
    with connect(proxy, 443) as client, pytest.raises(ssl.SSLError):
        client.start_tls(trusting(PUBLIC), server_hostname=name)
    line = proxy.logged(client)
    assert (line["result"], "intercept.hosts" in line["detail"]) == ("bad_alias", True)


def test_a_client_with_its_own_roots_gets_a_line_with_the_cure(proxy):
    by_curl = curl(proxy, f"https://{HOST}/")
    host, port = proxy.address(443)
    options = {"host": host, "port": port, "servername": HOST, "localAddress": (source := within("shop"))}
    subprocess.run([need("node"), "-e", f"require('https').get({json.dumps(options)})"], capture_output=True)
    for line in proxy.logged(by_curl), proxy.wait_for_line(1, caller_address=source):
        assert (line["result"], "egress-proxy/inject" in (line["detail"] or "")) == ("client_rejected", True)


def test_turning_it_off_by_the_alias_puts_things_back(lab, remote):
    direct = service("shop/direct", {443: remote.port}, HOST)
    with serve(lab, vendor(remote), direct) as proxy, call(proxy) as client:
        assert get(client, HOST).status == 200
        write_manifests(proxy.folder / "aliases.yaml", TOKEN, vendor(remote, intercept="false"), direct)
        with pytest.raises((ConnectionResetError, ssl.SSLEOFError)):
            client.receive()
        call(proxy, trusted=PUBLIC).close()


def test_a_root_outlasts_a_restart_and_not_its_listing(lab, remote, tmp_path):
    def stored(listed):
        with serve(lab, listed=listed, flags=[f"--ca-dir={tmp_path}"]):
            return (tmp_path / "real-names.crt").read_bytes()

    first = stored(HOST)
    assert (tmp_path / "real-names" / HOST).stat().st_mode & 0o777 == 0o600
    assert stored(HOST) == first
    assert (stored(""), list((tmp_path / "real-names").iterdir())) == (b"", [])
    assert stored(HOST) not in (first, b"")


def test_of_two_aliases_for_one_host_neither_is_guessed(lab, remote):
    with serve(lab, vendor(remote), vendor(remote, "shop/second")) as proxy:
        done = curl(proxy, f"https://{HOST}/", cafile=roots(proxy))
        assert "shop/second, shop/vendor" in proxy.logged(done)["detail"]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("*", "too wide"),
        ("*.com", "too wide"),
        ("*.co.uk", "too wide"),
        ("192.0.2.1", "an address"),
        ("pay.shop.svc", "inside the cluster"),
        ("*.svc.cluster.local", "inside the cluster"),
        ("localhost", "inside the cluster"),
        ("https://api.example.com", "leave out the scheme"),
        (",".join(f"h{n}.example.com" for n in range(MAX_HOSTS + 1)), "256 at most"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_listed(tmp_path, entry, words):
    ran = run(
        "serve", f"--aliases={tmp_path}", "--cluster-domain=cluster.local", f"--intercept-hosts={entry}"
    )
    assert (ran.returncode, words in ran.stderr) == (2, True), ran


def test_no_namespace_takes_all_the_room_and_the_longest_hosts_fit_a_secret():
    zone, table = ".".join(["z" * 60] * 4), Table(["cluster.local"])
    names = RealNames((f"*.{zone}",))

    def ask(namespace):
        for number in range(MAX_FOR_A_NAMESPACE + 1):
            key = AliasId(f"team-{namespace}", f"a{number}")
            table.put(
                key, Alias(key, target=f"{namespace}-{number}.{zone}", mode=Mode.REENCRYPT, intercept=True)
            )

    ask(0)
    first = real_names.to_store({}, names, table)
    for namespace in range(1, 10):
        ask(namespace)
    files = real_names.to_store(first, names, table)
    assert (len(first), len(files), first.items() <= files.items()) == (MAX_FOR_A_NAMESPACE, MAX_HOSTS, True)
    assert sum(map(len, files.values())) < 1 << 20


def test_a_namespace_cannot_hold_all_the_room_by_gathering_roots_in_turns():
    names, table = RealNames(("*.remote.test",)), Table(["cluster.local"])
    gathered = {f"h{number}.remote.test": b"stored" for number in range(MAX_HOSTS)}
    for namespace, host in [*(("greedy", host) for host in gathered), ("shop", HOST)]:
        key = AliasId(namespace, host.partition(".")[0])
        table.put(key, Alias(key, target=host, mode=Mode.REENCRYPT, intercept=True))
    files = real_names.to_store(gathered, names, table)
    assert (HOST in files, len(files)) == (True, MAX_HOSTS)


@pytest.mark.parametrize("name", [HOST, "other.remote.test", f"below.{HOST}", "pay.shop.svc"])
def test_a_hosts_key_vouches_for_that_host_alone(lab, tmp_path, name):
    stored = real_names.new_file(HOST)
    (tmp_path / "forged").write_text(forge(name, {"tls.crt": stored, "tls.key": stored}))
    (root := tmp_path / "root").write_bytes(stored[stored.rindex(b"-----BEGIN") :])
    impostor = lab.add(HttpRemote())
    impostor.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    impostor.context.load_cert_chain(tmp_path / "forged")
    options = {"host": "127.0.0.1", "port": impostor.port, "servername": name, "ca": root.read_text()}
    commands = [
        [need("curl"), "-qsS", "--noproxy", "*", "--cacert", root, f"https://{name}/"],
        [need("node"), "-e", f"require('https').get({json.dumps(options)}, it => process.exit(0))"],
    ]
    commands[0] += ["--connect-to", f"::127.0.0.1:{impostor.port}"]
    for command in commands:
        ran = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert (ran.returncode == 0) if name == HOST else ("subtree violation" in ran.stderr), ran


def test_the_commands_know_of_it(lab, remote, tmp_path):
    printed = run("new", "vendor", HOST, "-n", "shop", "--intercept").stdout
    (path := tmp_path / "new.yaml").write_text(printed)
    assert "intercept: true" in run("check", "--strict", f"--intercept-hosts={HOST}", path).stdout
    assert "unless api.remote.test is listed" in run("check", path).stderr
    assert "is not listed" in run("check", "--intercept-hosts=other.remote.test", path).stdout
    assert "is not listed" in run("aliases", f"--aliases={path}").stdout

    flags = [f"--aliases={write_manifests(path, TOKEN, vendor(remote))}", f"--intercept-hosts={HOST}"]
    assert "must restart" in run("aliases", *flags, "-o", "json").stdout
    flags += [f"--resolver={lab.dns.address}", f"--upstream-ca={lab.public_ca}", "--allow-range=127.0.0.0/8"]
    explained = run("explain", HOST, "--from=shop/web", *flags).stdout
    assert all(words in explained for words in ("intercepted", "credentials: key", "result: ok")), explained

    line = {"result": "ok", "remote": f"{HOST}:443", "caller_namespace": "shop", "alias": None}
    (log := tmp_path / "log").write_text(json.dumps(line))
    assert "egress-proxy/intercept" in run("suggest", log, "--intercept-hosts=*.remote.test").stdout
    assert "egress-proxy/intercept" not in run("suggest", log).stdout


def test_a_leaf_is_for_the_real_name_alone(proxy):
    with call(proxy) as client:
        assert client.tls.getpeercert()["subjectAltName"] == (("DNS", HOST),)
    wait_for(lambda: proxy.metric("stale_leaves") == 0, "no leaf to be taken for stale")
