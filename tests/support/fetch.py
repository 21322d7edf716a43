"""Fetches the programs in `programs.BUNDLES` into the cache. It needs no root, and is safe to repeat."""

import asyncio
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import rattler

from tests.support.programs import BUNDLES, Bundle, cache

CHANNEL = "conda-forge"
# What a network that drops packets costs. Reading an index takes two seconds on a good one.
INDEX_SECONDS = 120
HURRIED_INDEX_SECONDS = 10  # when the tests are waiting, and can do without
# The largest bundle is 100 MB, and shares the line with the others.
DOWNLOAD_SECONDS = 1800

# apt works in a folder of ours. The system's hooks would reach outside it.
APT_CONFIG = """
Dir::State::Lists "{folder}/lists";
Dir::Cache "{folder}";
Dir::Cache::Archives "{folder}/archives";
Debug::NoLocking "true";
Acquire::Languages "none";
Acquire::Retries "0";
Acquire::http::Timeout "5";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


async def from_conda(bundle, root, gateway, seconds):
    solving = rattler.solve(
        [CHANNEL], bundle.packages.split(), gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    records = await asyncio.wait_for(solving, seconds)
    announce(bundle)
    installing = rattler.install(records, root, cache() / "downloads", show_progress=False)
    await asyncio.wait_for(installing, DOWNLOAD_SECONDS)
    for program in bundle.programs.split():
        (root.parent / "bin.new" / program).symlink_to(locate(program, root / "bin"))


def from_apt(bundle, root, seconds):
    """Unpacks the packages, and those of their dependencies that the system lacks."""
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        os.chmod(folder, 0o755)  # under root, apt downloads as a user of its own
        for name in "lists", "archives":
            Path(folder, name, "partial").mkdir(parents=True)
        Path(folder, "apt.conf").write_text(APT_CONFIG.format(folder=folder))
        apt = "apt-get", "--config-file", f"{folder}/apt.conf", "--yes"
        run(*apt, "update", "--error-on=any", timeout=seconds)
        announce(bundle)
        options = "--download-only", "--reinstall", "--no-install-recommends"
        run(*apt, "install", *options, *bundle.packages.split())
        for archive in Path(folder, "archives").glob("*.deb"):
            run("dpkg-deb", "--extract", archive, root)
    # A script sets the libraries' path, because tests start programs with an empty environment.
    libraries = ":".join(map(str, [*root.glob("lib/*-linux-*"), *root.glob("usr/lib/*-linux-*")]))
    for program in bundle.programs.split():
        path = locate(program, root / "usr/bin", root / "usr/sbin")
        command = f'LD_LIBRARY_PATH={shlex.quote(libraries)} exec {shlex.quote(path)} "$@"'
        script = root.parent / "bin.new" / program
        script.write_text(f"#!/bin/sh\n{command}\n")
        script.chmod(0o755)


def run(*command, timeout=DOWNLOAD_SECONDS):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        raise OSError(f"{command[0]}: {done.stderr}")


def locate(program, *folders):
    if path := shutil.which(program, path=os.pathsep.join(map(str, folders))):
        return path
    raise FileNotFoundError(f"there is no {program} in the packages")


def announce(bundle):
    click.echo(f"Fetching {bundle.packages} into {cache()}", err=True)


async def fetch(bundle, gateway, seconds):
    """`bin` appears last and whole, so a fetch that was interrupted starts again."""
    shutil.rmtree(bundle.bin, ignore_errors=True)
    shutil.rmtree(bundle.folder, ignore_errors=True)
    (bundle.folder / "bin.new").mkdir(parents=True)
    if bundle.source == "conda":
        await from_conda(bundle, bundle.folder / "root", gateway, seconds)
    else:
        await asyncio.to_thread(from_apt, bundle, bundle.folder / "root", seconds)
    (bundle.folder / "bin.new").rename(bundle.bin)


async def fetch_all(bundles, seconds):
    """Returns the error of each bundle that could not be fetched."""
    cache().mkdir(parents=True, exist_ok=True)
    with open(cache() / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        bundles = [bundle for bundle in bundles if bundle.wanted]  # another run may have fetched them
        gateway = rattler.Gateway(cache() / "index")
        fetches = (fetch(bundle, gateway, seconds) for bundle in bundles)
        errors = await asyncio.gather(*fetches, return_exceptions=True)
    return {bundle: error for bundle, error in zip(bundles, errors, strict=True) if error}


@click.command(help=__doc__)
@click.option("--keep-going", is_flag=True, help="Ignore failures: the tests will say what they lack.")
@click.option("--python", metavar="X.Y", help="Fetch this Python instead, and print its path.")
def main(keep_going, python):
    bundles = [Bundle("conda", f"python={python}", "python")] if python else BUNDLES
    wanted = [bundle for bundle in bundles if bundle.wanted]
    os.umask(0o022)  # under root, the databases run as nobody
    seconds = HURRIED_INDEX_SECONDS if keep_going else INDEX_SECONDS
    try:
        errors = asyncio.run(fetch_all(wanted, seconds)) if wanted else {}
    except OSError as error:  # the cache cannot be written
        errors = dict.fromkeys(wanted, error)
    if errors and keep_going:
        names = ", ".join(program for bundle in errors for program in bundle.programs.split())
        click.echo(f"Going on without fetching {names}. `make programs` says why.", err=True)
    elif errors:
        for bundle, error in errors.items():
            reason = " ".join(str(error).split()) or type(error).__name__
            click.echo(f"Cannot fetch {bundle.packages}: {reason}", err=True)
        sys.exit(1)
    if python:
        click.echo((bundles[0].bin / "python").resolve())


if __name__ == "__main__":
    main()
