import subprocess
import sys
from pathlib import Path

import pytest

from egress_proxy.cli import cli
from tests.support.proxy import environment, run

EXAMPLES = Path(__file__).parents[2] / "manifests/examples"
SERVERS = {"trio", "hypercorn", "kubernetes", "dns", "prometheus_client"}


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        (["--help"], SERVERS | {"pydantic", "cryptography", "yaml"}),
        (["--version"], SERVERS | {"pydantic", "cryptography", "yaml"}),
        (["check", EXAMPLES], SERVERS),
    ],
)
def test_a_quick_command_imports_no_library_that_it_does_not_need(arguments, unneeded):
    command = [sys.executable, "-X", "importtime", "-m", "egress_proxy", *arguments]
    listed = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in listed.splitlines()}
    assert ("click" in imported, imported & unneeded) == (True, set())


def test_each_listed_command_is_found_and_no_other():
    assert [command.name for command in cli.commands.values()] == list(cli.commands)
    refused = run("options")  # a module beside the commands
    assert (refused.returncode, "No such command 'options'" in refused.stderr) == (2, True)
