"""Services that need their real names: boto3 against SeaweedFS, and the names of Kafka's brokers."""

import random

import pytest
from botocore.exceptions import ClientError, SSLError

from tests.support.clients import SOURCES, connect_tls, curl, refusal
from tests.support.example_aliases import example_aliases
from tests.support.proxy import write_manifests
from tests.support.remotes import Remote
from tests.support.s3 import KEY, SECRET, Seaweed, s3_client
from tests.support.services import keys, reencrypt, service

REAL, ALIAS = "https://s3.example.com", "https://objects.shop.svc"
BODY = random.Random(0).randbytes(1 << 20)
WAYS = pytest.mark.parametrize(
    ("endpoint", "style", "sni", "alias", "mode"),
    [
        (REAL, "path", "s3.example.com", "shop/s3", "passthrough"),
        (REAL, "virtual", "photos.s3.example.com", "shop/s3", "passthrough"),
        (ALIAS, "path", "objects.shop.svc", "shop/objects", "reencrypt"),
    ],
    ids=["real name", "wildcard", "preserved Host"],
)


@pytest.fixture(scope="module")
def lab(lab):
    lab.dns.records["*.example.com"] = ["127.0.0.1"]
    return lab


@pytest.fixture(scope="module")
def brokers(lab):
    return lab.add(Remote(["*.kafka.example.com"]))


@pytest.fixture(scope="module")
def proxy(lab, brokers):
    store = lab.add(Seaweed(lab.folder / "seaweed", "s3.example.com"))
    policy = {
        "callers": {SOURCES: "shop"},
        "allowHosts": ["s3.example.com", "*.s3.example.com", "*.kafka.example.com"],
    }
    proxy = lab.serve(
        *example_aliases("s3", store.port),
        *example_aliases("kafka", brokers.port),
        keys(
            "shop/key", "aws", {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}, "s3.example.com"
        ),
        reencrypt("shop/keyed", {443: store.port}, "s3.example.com", credentials="key"),
        reencrypt("shop/rewritten", {443: store.port}, "s3.example.com"),
        service("shop/wide", {443: store.port}, "s3.example.com", also_hosts="*.other.example.com"),
        ports=(443, 9093),
        flags=["--policy", write_manifests(lab.folder / "policy.yaml", policy)],
    )
    store.wait()
    # SeaweedFS 4.18 stalls a second upload until it is 15 s old, so only this object has a body.
    # It goes by the one way in which the proxy parses the request.
    with s3_client(proxy, ALIAS) as s3:
        s3.create_bucket(Bucket="photos")
        s3.put_object(Bucket="photos", Key="large", Body=BODY)
    return proxy


@WAYS
def test_signed_requests_store_list_and_fetch_an_object(proxy, endpoint, style, sni, alias, mode):
    key = f"{sni}/a b+é.bin"  # the signature covers the path's exact spelling too
    with s3_client(proxy, endpoint, style) as s3:
        s3.put_object(Bucket="photos", Key=key, Metadata={"way": style})
        listed = s3.list_objects_v2(Bucket="photos", Prefix=sni)["Contents"]
        assert [each["Key"] for each in listed] == [key]
        assert s3.head_object(Bucket="photos", Key=key)["Metadata"] == {"way": style}
        assert s3.get_object(Bucket="photos", Key="large")["Body"].read() == BODY
        url = s3.generate_presigned_url("get_object", {"Bucket": "photos", "Key": "large"})
    fetched = curl(proxy, url, "--fail", "--output", proxy.folder / "fetched")
    assert fetched.returncode == 0, fetched.stderr
    assert (proxy.folder / "fetched").read_bytes() == BODY
    line = proxy.logged(fetched)
    assert (line["result"], line["sni"], line["alias"], line["mode"]) == ("ok", sni, alias, mode)


@pytest.mark.parametrize("endpoint", [REAL, ALIAS])
def test_the_store_refuses_a_wrong_secret(proxy, endpoint):
    with s3_client(proxy, endpoint, secret="wrong") as s3, pytest.raises(ClientError, match="DoesNotMatch"):
        s3.list_objects_v2(Bucket="photos")


def test_a_rewritten_host_spoils_the_signature(proxy):
    with (
        s3_client(proxy, "https://rewritten.shop.svc") as s3,
        pytest.raises(ClientError, match="SignatureDoesNotMatch"),
    ):
        s3.list_objects_v2(Bucket="photos")


def test_a_bucket_cannot_be_a_subdomain_of_the_alias(proxy):
    with s3_client(proxy, ALIAS, "virtual") as s3, pytest.raises(SSLError):
        s3.list_objects_v2(Bucket="photos")
    assert proxy.logged(s3)["result"] == "unknown_alias"


def test_a_wildcard_reaches_no_further_than_the_policy_allows(lab, proxy):
    line = refusal(proxy, "photos.other.example.com")
    assert (line["result"], line["alias"]) == ("denied", "shop/wide")
    assert "allowHosts" in line["detail"]
    assert not [name for name, _ in lab.dns.queries if name.endswith("other.example.com")]


@pytest.mark.parametrize("name", ["bootstrap.kafka.example.com", "b-2.kafka.example.com"])
def test_each_kafka_broker_is_dialled_by_its_own_name(lab, proxy, brokers, name):
    with connect_tls(proxy, name, 9093) as client, brokers.accept() as broker:
        assert broker.sni == name
    assert proxy.logged(client)["alias"] == "shop/kafka"
    assert (name, "A") in lab.dns.queries


def test_a_key_with_two_slashes_is_stored_under_the_ramps_signature(proxy):
    """MinIO, in tests/keys, refuses such a name."""
    with s3_client(proxy, "https://keyed.shop.svc", key="dummy", secret="dummy") as s3:
        s3.put_object(Bucket="photos", Key="a//b c+é", Metadata={"note": "kept"})
        assert s3.get_object(Bucket="photos", Key="a//b c+é")["Metadata"] == {"note": "kept"}
