"""The real programs that tests drive, where they come from, and what to do when one is missing.

Importing this puts those that `fetch.py` has fetched first on PATH.
"""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

MISSING = "missing program: "


def cache():
    if chosen := os.environ.get("EGRESS_TEST_PROGRAMS"):
        return Path(chosen).absolute()
    if os.geteuid() == 0:  # the databases then run as nobody, who cannot enter root's home
        return Path("/var/cache/egress-proxy/programs")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "egress-proxy/programs")


@dataclass(frozen=True)
class Bundle:
    """Packages that are unpacked together, and the programs that we take from them."""

    source: str
    packages: str
    programs: str

    @property
    def folder(self):
        return cache() / re.sub(r"[^\w.]+", "-", f"{self.source} {self.packages}")

    @property
    def bin(self):
        """Holds only `programs`, so that nothing else in the packages hides the system's own."""
        return self.folder / "bin"

    @property
    def wanted(self):
        """A bundle pinned with `=` is always fetched. For the others, the system's own will do."""
        if all((self.bin / program).exists() for program in self.programs.split()):
            return False
        return "=" in self.packages or not all(map(shutil.which, self.programs.split()))


BUNDLES = [
    Bundle("conda", "etcd=3.4.16", "etcd"),
    Bundle("conda", "kubernetes-server=1.34.3", "kube-apiserver"),
    Bundle("conda", "kubernetes-client=1.34.3", "kubectl"),
    Bundle("conda", "kubernetes-helm=3.19.0", "helm"),
    Bundle("conda", "coredns=1.8.4", "coredns"),
    Bundle("conda", "seaweedfs=4.18", "weed"),
    Bundle("conda", "minio-server=2025.01.20.14.49.07", "minio"),
    Bundle("conda", "postgresql=17.10", "postgres"),
    Bundle("conda", "redis-server", "redis-server redis-cli"),
    Bundle("conda", "curl<8.15", "curl"),  # with 8.23, its rejection of our certificate is logged as a reset
    Bundle("conda", "openssl", "openssl"),
    Bundle("conda", "nodejs", "node"),
    # conda-forge has only the libraries of these.
    Bundle("apt", "nghttp2-client nghttp2-server", "h2load nghttpd"),
    Bundle("apt", "mariadb-client-core mariadb-server-core", "mariadb mariadbd"),
    # conda-forge's does not start as root where there is no group named nobody.
    Bundle("apt", "nginx nginx-light", "nginx"),
    Bundle("apt", "tinyproxy-bin", "tinyproxy"),
    # conda-forge's has no promtool.
    Bundle("apt", "prometheus", "prometheus promtool"),
]

os.environ["PATH"] = os.pathsep.join(
    dict.fromkeys([*(str(bundle.bin) for bundle in BUNDLES if bundle.bin.is_dir()), *os.get_exec_path()])
)


def need(program):
    """The program's path."""
    return shutil.which(program) or missing(program)


def missing(program):
    """Skips the test, except in CI, where it fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(MISSING + program, pytrace=False)
    pytest.skip(MISSING + program)


def summarize_skips(reasons):
    """A line for each reason, except that all the missing programs share one."""
    reasons = [reason.removeprefix("Skipped: ") for reason in reasons]
    lacking = [reason.removeprefix(MISSING) for reason in reasons if reason.startswith(MISSING)]
    others = sorted({reason for reason in reasons if not reason.startswith(MISSING)})
    lines = [f"{reasons.count(reason)} skipped: {reason}" for reason in others]
    if lacking:
        names = ", ".join(sorted(set(lacking)))
        lines.append(f"{len(lacking)} skipped for lack of {names}. Try `make programs`.")
    return lines
