"""`--workers 2`: processes that share ports, tables, limits and metrics, under a supervisor."""

import os
import signal
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from egress_proxy.ramp.supervisor import NO_WORKER_GRACE
from tests.support.api_relay import ApiRelay
from tests.support.clients import SOURCES, connect, connect_tls, new_source
from tests.support.messages import get, read_message, request, response
from tests.support.proxy import run, write_manifests
from tests.support.remotes import HttpRemote, Remote
from tests.support.services import reencrypt
from tests.support.waiting import PATIENCE, wait_for

BANK = "127.2.0.0/16"
POLICY = {"callers": {SOURCES: "shop", BANK: "bank"}, "namespaces": {"bank": {"maxConnections": 2}}}
TRIES = 40  # the kernel picks a worker by a hash of the client's address; all miss one time in 2**40


@pytest.fixture(scope="module")
def alias(lab):
    remote = lab.add(HttpRemote())
    return lambda name: reencrypt(name, {443: remote.port, 80: remote.port})


@pytest.fixture(scope="module")
def aliases(alias):
    return [alias("shop/site"), alias("bank/site")]


@pytest.fixture(scope="module")
def shared(lab, aliases):
    policy = write_manifests(lab.folder / "policy.yaml", POLICY)
    flags = ["--workers=2", "--max-connections=4", f"--policy={policy}"]
    return lab.serve(*aliases, flags=flags, constants={"ramp.supervisor.HUNG": PATIENCE})


@pytest.fixture
def proxy(shared):
    wait_for(lambda: shared.metric("open_connections") == 0, "the last test's connections to end")
    return shared


def workers(proxy):
    """The latest process in each place."""
    proxy.wait_for_event("worker started", 2)
    return list({event["worker"]: event["pid"] for event in proxy.events("worker started")}.values())


def sockets(pid):
    found = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(os.readlink(descriptor))
    return {link for link in found if link.startswith("socket:")}


def served_by(proxy, pid, host="site.shop.svc", within=SOURCES):
    """A connection that this worker holds, after one request."""
    for _ in range(TRIES):
        before = sockets(pid)
        client = connect_tls(proxy, host, source=new_source(within))
        assert get(client, host).body == b"hello"
        if sockets(pid) - before:
            return client
        client.close()
        proxy.logged(client)
    pytest.fail(f"worker {pid} served none of {TRIES} connections")


@contextmanager
def one_on_each(proxy, **options):
    with ExitStack() as stack:
        clients = [stack.enter_context(served_by(proxy, pid, **options)) for pid in workers(proxy)]
        assert len(clients) == 2
        yield clients
    for client in clients:
        proxy.logged(client)


def statuses(proxy, host="site.shop", within=SOURCES, count=8):
    """What new connections are told, one after another."""
    seen = set()
    for _ in range(count):
        with connect(proxy, source=new_source(within)) as client:
            seen.add(get(client, host).status)
        proxy.logged(client)
    return seen


def replace_worker(proxy, pid):
    started = len(proxy.events("worker started"))
    os.kill(pid, signal.SIGKILL)
    proxy.wait_for_event("worker died", pid=pid)
    return lambda: proxy.wait_for_event("worker started", started + 1)["pid"]


def test_both_workers_serve_and_the_metrics_are_their_sum(proxy):
    with one_on_each(proxy):
        assert (proxy.metric("workers"), proxy.metric("open_connections")) == (2, 2)
    lines = proxy.access_log(result="ok")
    wait_for(lambda: proxy.metric("connections_total", result="ok") == len(lines), "both workers' counts")
    assert proxy.metric("max_connections") == 4
    assert proxy.metric("workers_cpu_seconds_total") > 0
    assert proxy.metric("workers_resident_memory_bytes") > 0


def test_the_ramps_limit_counts_all_workers(proxy):
    with one_on_each(proxy):
        with one_on_each(proxy):
            assert statuses(proxy) == {503}
        assert statuses(proxy) == {200}


def test_a_namespaces_limit_counts_all_workers(proxy):
    with one_on_each(proxy, host="site.bank.svc", within=BANK):
        assert statuses(proxy, "site.bank", BANK) == {503}
        assert statuses(proxy, count=2) == {200}
    assert statuses(proxy, "site.bank", BANK) == {200}


def test_a_killed_worker_is_replaced_and_only_its_connections_are_lost(proxy, aliases, alias):
    def counters():
        names = "connections_total", "bytes_total", "workers_cpu_seconds_total", "worker_restarts_total"
        return [proxy.metric(name) for name in names]

    write_manifests(proxy.folder / "aliases.yaml", *aliases, alias("shop/late"))
    wait_for(lambda: statuses(proxy, "late.shop", count=1) == {200}, "the new alias")
    victim, survivor = workers(proxy)
    with served_by(proxy, victim, "late.shop.svc") as ended:
        pass
    proxy.logged(ended)
    with (
        served_by(proxy, victim, "site.bank.svc", BANK) as lost,
        served_by(proxy, survivor, "site.bank.svc", BANK) as kept,
    ):
        readings = [counters()]
        replacement = replace_worker(proxy, victim)
        readings.append(counters())
        with pytest.raises(ConnectionError):
            get(lost, "site.bank.svc")
        assert get(kept, "site.bank.svc").status == 200
        # The lost connection's place is free again, and a client of the dead worker waits for the next.
        assert statuses(proxy, "site.bank", BANK) == {200}
        served_by(proxy, replacement(), "late.shop.svc").close()
        readings.append(counters())
    for values in zip(*readings, strict=True):
        assert list(values) == sorted(values), readings
    assert (proxy.metric("workers"), proxy.metric("worker_restarts_total")) == (2, 1)
    assert survivor in workers(proxy)


@contextmanager
def in_flight_on_each(lab):
    """A new proxy, with unanswered requests on both workers. Leaving checks that both have exited."""
    remote = lab.add(Remote())
    slow = reencrypt("shop/slow", {443: remote.port}, pool="false")
    with lab.serve(slow, flags=["--workers=2", "--drain-timeout=10m"]) as proxy, ExitStack() as stack:
        flights, pids = {}, workers(proxy)
        for _ in range(TRIES):
            before = {pid: sockets(pid) for pid in pids}
            client = stack.enter_context(connect_tls(proxy, "slow.shop.svc"))
            client.send(request("slow.shop.svc"))
            server = stack.enter_context(remote.accept())
            server.read_head()
            [holder] = [pid for pid in pids if sockets(pid) - before[pid]]
            flights.setdefault(holder, []).append((client, server))
            if len(flights) == 2:
                break
        assert len(flights) == 2
        yield proxy, [flight for held in flights.values() for flight in held]
        wait_for(lambda: all(map(has_exited, pids)), "both workers to exit")


def has_exited(pid):
    """An orphan stays a zombie until the machine's init gets round to it."""
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def finish(flights):
    for client, server in flights:
        server.send(response(b"finished"))
        assert read_message(client).body == b"finished"


def refuses(address):
    try:
        socket.create_connection(address, PATIENCE).close()
    except ConnectionError:
        return True
    return False


def test_sigterm_drains_every_worker(lab):
    with in_flight_on_each(lab) as (proxy, flights):
        address = proxy.address()
        proxy.terminate()
        wait_for(lambda: refuses(address), "the port to close")
        assert not proxy.ready()
        finish(flights)
        assert proxy.exit_code() == 0
        assert {proxy.logged(client)["result"] for client, _ in flights} == {"ok"}
        assert not proxy.events("worker died")


def test_workers_drain_and_exit_if_the_supervisor_is_killed(lab):
    with in_flight_on_each(lab) as (proxy, flights):
        address = proxy.address()
        proxy.__exit__()  # kills the supervisor alone
        wait_for(lambda: refuses(address), "the port to close")
        finish(flights)


def test_a_ramp_is_ready_while_a_worker_serves_or_is_about_to(lab, aliases, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nif os.path.exists({str(broken := tmp_path / 'broken')!r}): os._exit(1)"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with lab.serve(*aliases, flags=["--workers=2"], env={"PYTHONPATH": path}) as proxy:
        first, second = workers(proxy)
        broken.touch()  # from now on, every new Python process exits as it starts
        replace_worker(proxy, first)
        proxy.wait_for_event("worker died", status=1)
        assert proxy.ready(), "one still serves"
        replace_worker(proxy, second)
        assert proxy.ready(), "a successor may be on its way"
        wait_for(lambda: not proxy.ready(), "/readyz to fail", timeout=NO_WORKER_GRACE + PATIENCE)
        assert proxy.admin("/livez")[0] == 200
        broken.unlink()
        wait_for(proxy.ready, "/readyz to recover")
        assert statuses(proxy) == {200}
        proxy.terminate()
        assert proxy.exit_code() == 0


def test_a_port_that_another_ramps_workers_share_is_taken(proxy):
    host, port = proxy.address()
    flags = f"--aliases={proxy.folder / 'aliases.yaml'}", f"--ca-dir={proxy.folder / 'ca'}"
    second = run("serve", *flags, "--workers=2", f"--listen={host}:{port}=443", "--admin=127.0.0.1:0")
    assert second.returncode == 1
    assert f"{host}:{port}" in second.stderr
    assert "in use" in second.stderr
    assert "Traceback" not in second.stderr


def test_one_watch_feeds_all_workers(lab, alias, api_server, tmp_path):
    relay = lab.add(ApiRelay(api_server, tmp_path))
    with lab.serve_cluster(relay.kubeconfig, flags=["--workers=2"]) as proxy:
        api_server.create(alias("shop/site"))
        wait_for(lambda: statuses(proxy) == {200}, "the new alias")
        with one_on_each(proxy):
            assert (len(relay.lists), len(relay.watches)) == (1, 1)


def test_a_hung_worker_is_replaced(proxy):
    victim, _ = workers(proxy)
    started = len(proxy.events("worker started"))
    os.kill(victim, signal.SIGSTOP)
    proxy.wait_for_event("worker died", pid=victim, timeout=60)
    proxy.wait_for_event("worker started", started + 1)
    assert statuses(proxy, "site.shop") == {200}
