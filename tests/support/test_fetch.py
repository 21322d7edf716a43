"""The cache of programs, with a stand-in for the download."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support import fetch, programs
from tests.support.programs import Bundle
from tests.support.proxy import environment
from tests.support.remotes import Remote
from tests.support.waiting import PATIENCE, background

ONE, TWO = Bundle("conda", "one=1", "one"), Bundle("conda", "two=2", "two")
GOING_ON = "Going on without fetching one, two. `make programs` says why.\n"


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The packages asked for so far. The first download of TWO breaks off half way."""
    asked = []

    async def download(bundle, root, *_):
        asked.append(bundle.packages)
        root.mkdir()
        (root.parent / "bin.new" / bundle.programs).touch()
        if bundle == TWO and asked.count(TWO.packages) == 1:
            raise ConnectionError("the line\nbroke")

    monkeypatch.setenv("EGRESS_TEST_PROGRAMS", str(tmp_path / "cache"))
    monkeypatch.setattr(fetch, "BUNDLES", [ONE, TWO])
    monkeypatch.setattr(fetch, "from_conda", download)
    monkeypatch.setattr(os, "umask", lambda _: None)
    return asked


def run(*flags):
    result = CliRunner().invoke(fetch.main, flags, catch_exceptions=False)
    return result.exit_code, result.output


def test_only_what_broke_off_is_fetched_again(downloads):
    assert run() == (1, "Cannot fetch two=2: the line broke\n")
    assert (ONE.bin.exists(), TWO.bin.exists()) == (True, False)
    assert run() == run() == (0, "")
    assert downloads == ["one=1", "two=2", "two=2"]


def test_a_cache_that_cannot_be_written_does_not_stop_the_tests(downloads):
    programs.cache().touch()
    assert run("--keep-going") == (0, GOING_ON)
    assert run()[1].count("File exists") == 2


def test_servers_that_never_answer_do_not_hold_up_the_tests(lab, tmp_path, monkeypatch):
    (tmp_path / "apt-get").write_text("#!/bin/sh\nexec sleep 600\n")
    (tmp_path / "apt-get").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("EGRESS_TEST_PROGRAMS", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(os, "umask", lambda _: None)
    monkeypatch.setattr(fetch, "CHANNEL", f"http://127.0.0.1:{lab.add(Remote(names=())).port}/mute")
    monkeypatch.setattr(fetch, "BUNDLES", [ONE, Bundle("apt", "two=2", "two")])
    monkeypatch.setattr(fetch, "HURRIED_INDEX_SECONDS", 0.5)
    assert background(run, "--keep-going").result(2 * PATIENCE) == (0, GOING_ON)


def test_a_run_without_the_programs_passes_and_names_them(tmp_path):
    """With several processes, as `make test` has it."""
    env = environment({"PATH": str(tmp_path), "EGRESS_TEST_PROGRAMS": str(tmp_path), "CI": ""})
    tests = "tests/sources/test_restore.py", "tests/report/test_metrics.py"
    command = [sys.executable, "-m", "pytest", "-n1", "--dist=loadfile", "-pno:cacheprovider", *tests]
    printed = subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2], text=True)
    assert re.search(r"\d+ skipped for lack of etcd. Try `make programs`.\n.* passed", printed)


def test_the_systems_program_will_do_unless_the_version_is_pinned(downloads):
    assert not Bundle("conda", "shell", "sh").wanted
    assert Bundle("conda", "shell=1", "sh").wanted
    assert Bundle("conda", "shell", "sh no-such-program").wanted


@pytest.mark.parametrize(("user", "folder"), [(1000, "/home/me/cache"), (0, "/var/cache")])
def test_the_cache_is_the_users_but_not_under_roots_home(monkeypatch, user, folder):
    monkeypatch.delenv("EGRESS_TEST_PROGRAMS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/home/me/cache")
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert programs.cache() == Path(folder, "egress-proxy/programs")


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_program_fails_only_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no-such-program") as caught:
        programs.need("no-such-program")
    assert caught.type is outcome.Exception


def test_missing_programs_share_one_line():
    reasons = [*(programs.MISSING + name for name in ("helm", "etcd", "helm")), "needs two cores"]
    assert programs.summarize_skips(f"Skipped: {reason}" for reason in reasons) == [
        "1 skipped: needs two cores",
        "3 skipped for lack of etcd, helm. Try `make programs`.",
    ]
