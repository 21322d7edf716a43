"""Measure the CPU per request with each kind of key, and what a key adds to a download.

The ramps take turns on one core; wrk and the remote share another. Everything stays on loopback.
Exits with 1 if the target is missed, and with 2 if the run is void.
"""

import json
from collections.abc import Iterator, Mapping
from statistics import median

import click
import trustme

from loadtest.support.figure import HEADER, Figure, report
from loadtest.support.lab import Lab
from loadtest.support.load import WORKLOADS, Target
from loadtest.support.measure import measure
from loadtest.support.proxies import Proxy
from loadtest.support.ramp import Mode, dns_name, key_secret, service, start_ramp
from loadtest.support.remote import Remote, start_remote

BULK_PERCENT = 120


def _keys(remote: Remote) -> dict[str, dict[str, str]]:
    secret, token_url = "x" * 40, f"https://{remote.host}/token"
    pem = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    account = {"type": "service_account", "client_email": "a@b", "private_key": pem, "token_uri": token_url}
    aws = {"AWS_ACCESS_KEY_ID": "AKID", "AWS_SECRET_ACCESS_KEY": secret}
    return {
        "headers": {"Authorization": f"Bearer {secret}"},
        "query": {"key": secret},
        "oauth2": {"token_url": token_url, "client_id": "load", "client_secret": secret},
        "google": {"key.json": json.dumps(account), "scope": "all"},
        "aws": aws | {"AWS_REGION": "us-east-1", "AWS_SERVICE": "s3"},
    }


def _start(lab: Lab, remote: Remote, auth: str, keys: Mapping[str, str]) -> Proxy:
    mode = Mode.HTTP
    alias = service(mode.value, mode, remote, {"egress-proxy/credentials": "key"} if keys else {})
    ramp = start_ramp(lab, remote, [alias, *([key_secret("key", keys, auth)] if keys else [])], name=auth)
    return Proxy(auth, mode, Target(dns_name(mode), ramp.port), ramp.process.child.pid)


def run(lab: Lab, rounds: int, seconds: int) -> Iterator[Figure]:
    remote = start_remote(lab, named=True)
    proxies = [_start(lab, remote, auth, keys) for auth, keys in ({"none": {}} | _keys(remote)).items()]
    small = measure(lab, remote, proxies, WORKLOADS["small"], rounds, seconds)
    bulk = measure(lab, remote, proxies[:2], WORKLOADS["bulk"], rounds, seconds)
    click.echo(HEADER)
    for proxy in proxies:
        yield Figure(f"CPU per small request, with key: {proxy.name}", small.cost(proxy.name), "µs", None, "")
    pairs = zip(bulk.rounds["none"], bulk.rounds["headers"], strict=True)
    share = median(100 * keyed / plain for plain, keyed in pairs)
    note = f"from {bulk.cost('none'):.0f} to {bulk.cost('headers'):.0f} µs"
    yield Figure("CPU per download with a key, of that without", share, "%", BULK_PERCENT, note)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(min=1), default=5, help="For each ramp.")
@click.option("--seconds", type=click.IntRange(min=1), default=1, help="The length of a round.")
def main(rounds: int, seconds: int) -> None:
    report(lambda lab: run(lab, rounds, seconds))


if __name__ == "__main__":
    main()
