"""`auth: aws`: boto3 and curl with a dummy key, against MinIO, which checks signatures."""

import hashlib
import io
import random
from contextlib import suppress

import pytest
from botocore import auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from tests.support.clients import connect, curl
from tests.support.messages import read_message, request, response
from tests.support.remotes import Remote
from tests.support.s3 import KEY, Minio, s3_client
from tests.support.servers import free_port, start_nginx
from tests.support.services import MARKER, keys, reencrypt
from tests.support.waiting import FULL_SIZE, PATIENCE, wait_for

SECRET = f"secret/{MARKER}"
PAIR = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
BODY = random.Random(0).randbytes(1 << 20)
# MinIO offers no HTTP/2, so nginx does for it.
FRONT = """
server {
  listen 127.0.0.1:%d ssl http2; client_max_body_size 0; client_body_buffer_size 32m;
  location / { proxy_pass https://127.0.0.1:%d; proxy_set_header Host $http_host; proxy_buffering off; }
}"""
both_versions = pytest.mark.parametrize("version", ["--http1.1", "--http2"])


class Recorder(Remote):
    def __init__(self):
        self.requests = []
        super().__init__()

    def handle(self, stream):
        while True:
            self.requests.append(read_message(stream))
            stream.send(response(b"{}"))


@pytest.fixture(scope="module")
def recorder(lab):
    return lab.add(Recorder())


@pytest.fixture(scope="module")
def proxy(lab, recorder):
    store = lab.add(Minio(lab.folder / "minio", SECRET))
    start_nginx(lab, front := free_port(), FRONT % (front, store.port))
    proxy = lab.serve(
        keys("shop/key", "aws", PAIR),
        keys("shop/fixed", "aws", PAIR | {"AWS_REGION": "us-east-1", "AWS_SERVICE": "s3"}),
        keys("shop/session", "aws", PAIR | {"AWS_SESSION_TOKEN": f"session-{MARKER}"}),
        reencrypt("shop/s3", {443: store.port, 80: store.port}, credentials="key"),
        reencrypt("shop/front", {443: front, 80: front}, credentials="fixed"),
        reencrypt("shop/api", {443: recorder.port, 80: recorder.port}, credentials="session"),
    )

    def made_bucket():
        with suppress(ClientError), client(proxy) as s3:
            return s3.create_bucket(Bucket="photos")

    wait_for(made_bucket, "MinIO", timeout=4 * PATIENCE)
    return proxy


def client(proxy, endpoint="https://s3.shop.svc", **options):
    return s3_client(proxy, endpoint, key="dummy", secret="dummy", **options)


@pytest.mark.parametrize("endpoint", ["https://s3.shop.svc", "http://s3.shop"])
@pytest.mark.parametrize("key", ["plain", "a b+c", "né/日本", "100%/a=b&c?d#e~*"])
def test_an_object_is_put_listed_and_got(proxy, endpoint, key):
    with client(proxy, endpoint) as s3:
        s3.put_object(Bucket="photos", Key=key, Body=BODY, Metadata={"note": "two  spaces"})
        assert [each["Key"] for each in s3.list_objects_v2(Bucket="photos", Prefix=key)["Contents"]] == [key]
        assert s3.get_object(Bucket="photos", Key=key)["Body"].read() == BODY
        s3.delete_object(Bucket="photos", Key=key)


def test_a_path_with_two_slashes_is_signed_as_sent(proxy):
    """MinIO stores no such key, so its verdict on the name shows that the signature has passed."""
    with client(proxy) as s3, pytest.raises(ClientError, match="InvalidObjectName"):
        s3.put_object(Bucket="photos", Key="a//b", Body=b"x")


def test_a_multipart_upload_is_whole(proxy):
    with client(proxy) as s3:
        s3.upload_fileobj(io.BytesIO(BODY * 9), "photos", "parts")
        got = s3.get_object(Bucket="photos", Key="parts")
        assert (got["ETag"][-3:], got["Body"].read()) == ('-2"', BODY * 9)


def test_a_large_object_streams_both_ways(proxy, tmp_path):
    megabytes, peak = 1024 if FULL_SIZE else 48, proxy.peak_bytes()
    with open(tmp_path / "large", "wb+") as file, client(proxy) as s3:
        file.writelines([BODY] * megabytes)
        file.seek(0)
        s3.put_object(Bucket="photos", Key="large", Body=file)
        got = s3.get_object(Bucket="photos", Key="large")["Body"]
        assert all(got.read(len(BODY)) == BODY for _ in range(megabytes)) and not got.read()
        s3.delete_object(Bucket="photos", Key="large")
    print(f"{megabytes} MiB each way raised the peak by {(proxy.peak_bytes() - peak) >> 10} KiB")
    assert proxy.peak_bytes() - peak < 8 << 20


def test_a_url_presigned_with_the_dummy_key_works(proxy):
    with client(proxy) as s3:
        s3.put_object(Bucket="photos", Key="shared", Body=b"hello")
        url = s3.generate_presigned_url("get_object", {"Bucket": "photos", "Key": "shared"})
    assert curl(proxy, url, "--fail").stdout == "hello"


@both_versions
@pytest.mark.parametrize("size", [1, 100_000, 16 << 20])
@pytest.mark.parametrize("more", [[], ["--header", "Transfer-Encoding: chunked"]], ids=["sized", "chunked"])
def test_a_body_with_no_hash_is_held_and_hashed(proxy, tmp_path, version, size, more):
    (tmp_path / "body").write_bytes(body := (BODY * 16)[:size])
    url = "https://front.shop.svc/photos/held"
    put = curl(proxy, url, version, "--include", "--upload-file", tmp_path / "body", *more)
    assert hashlib.md5(body).hexdigest() in put.stdout, put
    assert put.stdout.count(" 100") <= 1


@both_versions
@pytest.mark.parametrize(
    "more", [[], ["--header", "Expect:"], ["--header", "Transfer-Encoding: chunked"]], ids=str
)
def test_one_too_long_to_hold_gets_413(proxy, tmp_path, version, more):
    (tmp_path / "body").write_bytes(BODY * 17)
    url = "https://front.shop.svc/photos/refused"
    put = curl(proxy, url, version, "--include", "--upload-file", tmp_path / "body", *more)
    assert " 413" in put.stdout, put
    assert " 404" in curl(proxy, url, "--head").stdout


def test_a_client_that_leaves_in_mid_body_sends_nothing(proxy):
    with connect(proxy) as leaver:
        leaver.send(request("front.shop", "Content-Length: 9", line="PUT /photos/cut HTTP/1.1") + b"half")
    line = proxy.logged(leaver)
    assert (line["result"], line.get("remote_address")) == ("reset", None)


def test_another_service_gets_botocores_signature_on_each_pipelined_request(proxy, recorder):
    recorder.requests.clear()
    dummy = "Authorization: AWS4-HMAC-SHA256 Credential=dummy/20260101/eu-west-1/dynamodb/aws4_request"
    head = request("api.shop", dummy, "Content-Length: 2", "X-Amz-Target: Scan", line="POST / HTTP/1.1")
    with connect(proxy) as caller:
        caller.send(head + b"{}" + head + b"[]")
        assert [read_message(caller).status for _ in range(2)] == [200, 200]
    for seen, body in zip(recorder.requests, [b"{}", b"[]"], strict=True):
        names = "host", "x-amz-date", "x-amz-target", "x-amz-security-token"
        again = AWSRequest("POST", f"https://{seen['host']}/", {name: seen[name] for name in names}, body)
        again.context["timestamp"] = seen["x-amz-date"]
        signer = auth.SigV4Auth(Credentials(KEY, SECRET), "dynamodb", "eu-west-1")
        signature = signer.signature(signer.string_to_sign(again, signer.canonical_request(again)), again)
        assert (seen.body, seen["authorization"][-64:]) == (body, signature)


def test_a_service_that_hands_out_keys_is_refused(proxy, recorder):
    recorder.requests.clear()
    with client(proxy, "https://api.shop.svc", service="sts") as sts, pytest.raises(Exception, match="allow"):
        sts.get_session_token()
    assert not recorder.requests


@pytest.mark.parametrize(
    ("host", "field", "words"),
    [
        ("front", "X-Amz-Content-Sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD", "chunkedEncodingEnabled"),
        ("s3", "Accept: */*", "AWS_REGION"),
    ],
)
def test_what_cannot_be_signed_gets_its_cure(proxy, host, field, words):
    seen = curl(proxy, f"https://{host}.shop.svc/photos", "--include", "--header", field).stdout
    assert " 400" in seen and words in seen
