"""A measurement that could not be made is void, which a script can tell from a missed target."""

import os

import pytest
from click.testing import CliRunner

from loadtest.soak import __main__ as soak
from loadtest.soak import stage
from tests.support.programs import need

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a measurement needs two cores")


@pytest.fixture(autouse=True)
def programs():
    need("etcd")
    need("kube-apiserver")


def test_a_soak_whose_cluster_does_not_start_is_void(tmp_path, monkeypatch):
    (tmp_path / "etcd").symlink_to(need("false"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    result = CliRunner().invoke(soak.main)
    assert (result.exit_code, "the run is void" in result.output) == (2, True)


def test_a_soak_whose_ramp_does_not_start_is_void(monkeypatch):
    monkeypatch.setattr(stage, "FLAGS", ["--no-such-flag"])
    result = CliRunner().invoke(soak.main)
    assert (result.exit_code, "--no-such-flag" in result.output) == (2, True)


def test_a_soak_whose_ramp_dies_on_the_way_fails(monkeypatch):
    def crash(stage, _):
        stage.ramp.process.kill()
        stage.ramp.wait_for_event("none such")

    monkeypatch.setattr(soak, "soak", crash)
    result = CliRunner().invoke(soak.main)
    assert (result.exit_code, type(result.exception)) == (1, AssertionError)
