"""The variables that a labelled Pod gets, as real clients read them."""

import os

import boto3
import pytest
import trustme

from egress_proxy.model.pods.injection import MOUNT, TRUST_VARIABLES
from tests.support.remotes import HttpRemote


@pytest.mark.parametrize("has_own", [False, True])
def test_boto3_trusts_our_bundle_unless_its_config_names_another(lab, tmp_path, monkeypatch, has_own):
    ours, own = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(tmp_path / "bundle.crt")
    own.cert_pem.write_to_path(tmp_path / "own.crt")
    (config := tmp_path / "config").write_text(f"[default]\nca_bundle = {tmp_path}/own.crt\n" * has_own)
    variables = {name: value.replace(MOUNT, str(tmp_path)) for name, value in TRUST_VARIABLES.items()}
    monkeypatch.setattr(os, "environ", variables | {"AWS_CONFIG_FILE": str(config), "HOME": str(tmp_path)})
    remote = lab.add(HttpRemote(names=["127.0.0.1"], ca=own if has_own else ours))
    session = boto3.Session("key", "secret", region_name="us-east-1")
    s3 = session.client("s3", endpoint_url=f"https://127.0.0.1:{remote.port}")
    assert s3.get_object(Bucket="photos", Key="a")["ResponseMetadata"]["HTTPStatusCode"] == 200
