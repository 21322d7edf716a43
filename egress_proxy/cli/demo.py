import json
import signal
import socket
import ssl
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import click

from egress_proxy.cli.options import flag, need_linux
from egress_proxy.ramp.demo import PASSED, REENCRYPTED, Stage, stage


@click.command()
@flag("--once", is_flag=True, help="Exit after the requests instead of staying up.")
def demo(once: bool) -> None:
    """Show each mode, on loopback, with no cluster."""
    need_linux()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with stage() as scene:
        shows = [
            ("reencrypt: our certificate for the alias, the remote's own Host", REENCRYPTED, scene.our_ca),
            ("passthrough: the remote's certificate, every byte untouched", PASSED, scene.remote_ca),
            ("plain HTTP, sent on over verified TLS", REENCRYPTED, None),
        ]
        for title, name, trust in shows:
            click.secho(title, bold=True)
            _show(scene, name, trust)
        if not once:
            click.echo(f"Try those commands in another terminal, or edit {scene.aliases}.")
            click.echo("The access log follows. Ctrl-C stops.")
            for line in scene.access_log:
                click.echo(line, nl=False)


def _show(scene: Stage, name: str, trust: Path | None) -> None:
    port = scene.ports[443 if trust else 80]
    how = f"--cacert {trust} https" if trust else "http"
    click.echo(f"  $ curl --connect-to ::127.0.0.1:{port} {how}://{name}/")
    with closing(HTTPConnection(name)) as client:
        client.sock = socket.create_connection(("127.0.0.1", port), timeout=10)
        if trust:
            client.sock = ssl.create_default_context(cafile=trust).wrap_socket(
                client.sock, server_hostname=name
            )
        client.request("GET", "/")
        response = client.getresponse()
        click.echo(f"  {response.status} {response.read().decode().strip()}")
    line = json.loads(scene.access_log.readline())
    click.echo(
        "  log: " + " ".join(f"{key}={line[key]}" for key in ("result", "alias", "mode", "remote")) + "\n"
    )
    if response.status != 200 or line["result"] != "ok":
        raise click.ClickException(f"the request failed: {line['detail']}")
