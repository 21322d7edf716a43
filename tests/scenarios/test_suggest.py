"""`suggest` turns the lines of hosts that had no alias into Services."""

import json
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from egress_proxy.model.names import LABEL, is_host_name
from egress_proxy.report.suggestions import service_name
from tests.support.both_ways import run as run_program
from tests.support.clients import connect_tls
from tests.support.launcher import COMMAND
from tests.support.messages import get
from tests.support.programs import need
from tests.support.proxy import environment, run, write_manifests
from tests.support.remotes import HttpRemote
from tests.support.tenants import CALLERS


def line(remote, namespace="shop", **fields):
    record = {
        "result": "ok",
        "alias": None,
        "remote": remote,
        "caller_namespace": namespace,
    }
    return json.dumps(record | fields) + "\n"


def suggested(tmp_path, text, encoding="utf-8"):
    (log := tmp_path / "access.log").write_text(text, encoding)
    result = run("suggest", log)
    (file := tmp_path / "services.yaml").write_text(result.stdout)
    assert (result.returncode, run("check", file).returncode) == (0, 0)
    return list(yaml.safe_load_all(result.stdout)), result.stderr


def test_what_it_prints_serves_the_same_calls_under_refuse(lab):
    remote = lab.add(HttpRemote())

    def call(proxy):
        with connect_tls(proxy, "files.remote.test", remote.port) as client:
            assert get(client, "files.remote.test").body == b"hello"
        return proxy.logged(client)["alias"]

    policy = write_manifests(lab.folder / "policy.yaml", CALLERS | {"otherHosts": "report"})
    with lab.serve(ports=[remote.port], flags=["--policy", policy]) as proxy:
        assert call(proxy) is None
    services = yaml.safe_load_all(run("suggest", proxy.folder / "stdout").stdout)
    write_manifests(policy, CALLERS)
    with lab.serve(*services, ports=[remote.port], flags=["--policy", policy]) as proxy:
        assert call(proxy) == "shop/files-remote-test"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_one_service_for_each_namespace_and_host(tmp_path, encoding):
    text = [
        line("a.test:443").replace("\n", "\r\n"),
        "[pod/egress-proxy-1/ramp] 2026-01-01T00:00:00Z " + line("a.test:22", result="reset"),
        line("a.test:443", "123"),
        line("[2001:db8::1]:443"),
        line("_x.a.test:443"),
        line("b.test:443", alias="shop/b"),
        line("c.test:443", result="address_denied"),
        line(None, result="unknown_alias", detail="no alias is named 'd.test'"),
        '"remote" {\n',
        '"remote" ' + '{"a":' * 100_000 + "\n",
        line("e.test:443")[:-9],
    ]
    services, _ = suggested(tmp_path, "".join(text), encoding)
    assert [
        (
            each["metadata"]["namespace"],
            each["metadata"]["annotations"].get("egress-proxy/target", each["spec"]["externalName"]),
            [port["port"] for port in each["spec"]["ports"]],
        )
        for each in services
    ] == [
        ("123", "a.test", [443]),
        ("shop", "2001:db8::1", [443]),
        ("shop", "_x.a.test", [443]),
        ("shop", "a.test", [22, 443]),
    ]


def test_hostile_text_makes_no_yaml(tmp_path):
    hostile = "x.test\n---\nkind: Pod\n#"
    text = line(f"{hostile}:443") + line("a.test:443", hostile) + line("b.test:443", sni=hostile)
    [service], _ = suggested(tmp_path, text + line("kubernetes.default.svc:443") + line("a.test:443\n- x"))
    assert service["spec"]["externalName"] == "b.test"


def test_it_says_why_it_printed_nothing(tmp_path):
    assert "UTF-8" in suggested(tmp_path, line("a.test:443"), "utf-16")[1]
    assert "otherHosts" in suggested(tmp_path, line("a.test:443", alias="shop/a"))[1]
    assert "No such file" in run("suggest", tmp_path / "missing").stderr


_HOSTS = st.text("ab1-._", min_size=1, max_size=80).filter(is_host_name)


@given(_HOSTS, _HOSTS)
def test_each_host_gets_a_valid_name_of_its_own(one, other):
    assert LABEL.fullmatch(name := service_name(one))
    assert name[0].isalpha()
    assert (name == service_name(other)) == (one == other)
    assert service_name("a-b.test") != service_name("a.b.test")


def test_many_lines_take_no_more_memory_than_a_few():
    def peak(thousands):
        block = "".join(line(f"h{n % 50}.test:443", alias="shop/h" if n % 10 else None) for n in range(1000))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*COMMAND, "suggest"], env=environment(), **pipes) as process:
            for _ in range(thousands):
                process.stdin.write(block.encode())
            process.stdin.flush()
            with open(f"/proc/{process.pid}/status") as status:
                [kibibytes] = [each.split()[1] for each in status if each.startswith("VmHWM")]
            assert process.communicate()[0].count(b"kind: Service") == 5
        return int(kibibytes)

    assert peak(250) < peak(5) + 1024  # a pointer for each line would be twice that


def test_kubectl_and_the_api_server_take_all_that_it_prints(api_server, tmp_path):
    namespaces = "n", "y", "no", "1e3", "0o7", "089"
    hosts = "10.1.2.3", "[2001:db8::1]", "_x.a.test", "1password.test", "xn--a.test", ".".join(["a" * 62] * 4)
    suggested(
        tmp_path, "".join(line(f"{host}:65535", ns) for ns, host in zip(namespaces, hosts, strict=True))
    )
    for namespace in namespaces:
        api_server.namespace(namespace)
    command = [need("kubectl"), "--kubeconfig", api_server.kubeconfig, "--cache-dir", tmp_path]
    ran = run_program(*command, "create", "--validate=false", "-f", tmp_path / "services.yaml")
    assert (ran.stderr, ran.stdout.count("created")) == ("", len(hosts))
