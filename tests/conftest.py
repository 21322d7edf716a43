import gc
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# Each file goes to one process, and so does each of these sets, whose members share an API server. A member
# is the start of a test's id.
TOGETHER = {
    "api_server": (
        "controller/test_cluster_dns.py",
        "controller/test_several_ramps.py",
        "monitoring/test_queries.py",
        "scenarios/test_api_server.py",
        "scenarios/test_check.py::test_kubectl",
        "scenarios/test_suggest.py::test_kubectl",
        "scenarios/test_workers.py::test_one_watch",
        "sources/test_mending_commands.py",
        "sources/test_secrets.py",
        "test_loadtest.py::test_a_soak_whose_ramp",
    ),
    "pod_settings": ("controller/test_pod_settings.py",),  # it has its own
    "signing": tuple(
        f"controller/test_{each}" for each in ("agreement", "backlog", "ca_", "leaves", "signer")
    ),
    "controller": ("controller/",),
}
# The longest start first, so that no process is left working alone at the end.
FIRST = [
    "api_server",
    "controller",
    "signing",
    "scenarios/test_workers.py",
    "scenarios/test_dns_faults.py",
    "scenarios/test_overload.py",
    "test_chart.py",
    "sources/test_restore.py",
    "scenarios/test_fallbacks.py",
    "scenarios/test_pool.py",
    "pod_settings",
]


def pytest_configure(config):
    import tests.support.programs  # noqa: F401 (it puts the fetched programs on PATH)

    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


def unit_of(nodeid):
    """What one process runs from start to end."""
    test = nodeid.removeprefix("tests/")
    sets = (name for name, members in TOGETHER.items() if test.startswith(members))
    return next(sets, test.partition("::")[0])


def pytest_collection_modifyitems(items):
    def place(item):
        unit = unit_of(item.nodeid)
        return FIRST.index(unit) if unit in FIRST else len(FIRST)

    items.sort(key=place)
    gc.freeze()  # or each full collection would walk every test and library


def pytest_terminal_summary(terminalreporter):
    from tests.support.programs import summarize_skips

    for line in summarize_skips(report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])):
        terminalreporter.write_line(line, yellow=True)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return unit_of(nodeid)

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    from tests.support.lab import Lab  # not above: its asserts are rewritten only once that is registered

    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="session")
def _api_server(tmp_path_factory):
    from tests.support.control_plane import ControlPlane

    with closing(ControlPlane(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster.start(), cluster.contents()


@pytest.fixture(scope="module")
def api_server(_api_server):
    """A ControlPlane with nothing of an earlier file's in it. List each file that uses it in TOGETHER."""
    cluster, contents = _api_server
    cluster.keep_only(contents)
    return cluster
