"""Real S3 servers on loopback, which check signatures, and boto3 clients that reach them by a proxy."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.clients import new_source, roots
from tests.support.control_plane import _free_ports
from tests.support.programs import need
from tests.support.proxy import environment
from tests.support.remotes import PUBLIC_CA
from tests.support.waiting import PATIENCE, wait_for

KEY, SECRET = "shop", "not-a-real-secret"


class Seaweed:
    """Speaks TLS on `port`, as `domain` and as BUCKET.`domain`."""

    def __init__(self, folder, domain):
        weed = need("weed")
        folder.mkdir()
        PUBLIC_CA.issue_cert(domain, f"*.{domain}").private_key_and_cert_chain_pem.write_to_path(
            folder / "tls.pem"
        )
        user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        # No flag moves these, and a killed server leaves them behind.
        self._sockets = [
            Path(f"/tmp/seaweedfs-{each}-grpc-{ports[f'{each}.port.grpc']}.sock") for each in parts
        ]
        self._log = folder / "log"
        flags = [
            *(f"-{name}={port}" for name, port in ports.items()),
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-dir=.",
            "-master.telemetry=false",
            "-master.electionTimeout=100ms",
            "-master.heartbeatInterval=20ms",
            "-master.volumeSizeLimitMB=64",
            "-volume.minFreeSpace=0",
            "-filer.localSocket=filer.sock",
            "-s3",
            "-s3.localSocket=s3.sock",
            "-s3.port.iceberg=0",
            "-s3.config=users.json",
            "-s3.cert.file=tls.pem",
            "-s3.key.file=tls.pem",
            f"-s3.domainName={domain}",
        ]
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [weed, "-logtostderr", "server", *flags],
                cwd=folder,
                env=environment({"HOME": str(folder)}),
                stdout=log,
                stderr=log,
            )

    def wait(self):
        wait_for(self._listening, "SeaweedFS", timeout=4 * PATIENCE)

    def close(self):
        self._process.kill()
        self._process.wait()
        for path in self._sockets:
            path.unlink(missing_ok=True)

    def _listening(self):
        assert self._process.poll() is None, self._log.read_text()[-2000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Minio:
    """Speaks TLS on `port`, as remote.test."""

    def __init__(self, folder, secret):
        (certs := folder / "certs").mkdir(parents=True)
        leaf = PUBLIC_CA.issue_cert("remote.test")
        leaf.cert_chain_pems[0].write_to_path(certs / "public.crt")
        leaf.private_key_pem.write_to_path(certs / "private.key")
        [self.port] = _free_ports(1)
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": secret, "BROWSER": "off", "UPDATE": "off"}
        self._process = subprocess.Popen(
            [
                need("minio"),
                "server",
                "--quiet",
                f"--address=127.0.0.1:{self.port}",
                "--certs-dir=certs",
                "data",
            ],
            cwd=folder,
            env=environment(
                {"HOME": str(folder)} | {f"MINIO_{name}": each for name, each in settings.items()}
            ),
        )

    def close(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def s3_client(proxy, endpoint, style="path", secret=SECRET, service="s3", key=KEY):
    """boto3, as if DNS led every name to the proxy. It sees none of this user's AWS settings."""
    import boto3
    from botocore.config import Config

    source = new_source()

    def to_the_proxy(address, *_, **__):
        return socket.create_connection(proxy.address(address[1]), PATIENCE, (source, 0))

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setattr("urllib3.util.connection.create_connection", to_the_proxy)
        config = Config(
            signature_version="s3v4" if service == "s3" else "v4",
            s3={"addressing_style": style},
            retries={"total_max_attempts": 1},
            read_timeout=PATIENCE,
            proxies={},
        )
        session = boto3.Session(key, secret, region_name="us-east-1")
        client = session.client(service, endpoint_url=endpoint, verify=str(roots(proxy)), config=config)
        client.source = source
        try:
            yield client
        finally:
            client.close()
