"""A supplied CA is refused if OpenSSL rejects its leaves, and has a flaw if only strict OpenSSL does."""

import ssl
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from egress_proxy.certs.authority import Authority
from egress_proxy.certs.profiles import LEAF_LIFETIME, key_pem, new_key
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import BadInput
from tests.support.authorities import altered_ca, trusting

SUBJECT_ID, AUTHORITY_ID = x509.SubjectKeyIdentifier, x509.AuthorityKeyIdentifier
CONSTRAINTS, PURPOSES = x509.BasicConstraints, x509.ExtendedKeyUsage
REJECTED_IF_STRICT = [
    ("no subject key identifier", "ca.crt", SUBJECT_ID),
    ("no subject key identifier", "tls.crt", SUBJECT_ID),
    ("no authority key identifier", "tls.crt", AUTHORITY_ID),
    ("keyCertSign", "ca.crt", x509.KeyUsage),
    ("keyCertSign", "tls.crt", x509.KeyUsage),
    ("basic constraints", "ca.crt", CONSTRAINTS),
    ("basic constraints", "tls.crt", CONSTRAINTS, CONSTRAINTS(True, 0)),
]
REJECTED = [
    ("not its issuer's", "tls.crt", AUTHORITY_ID, AUTHORITY_ID(b"other", None, None)),
    ("marked critical", "tls.crt", SUBJECT_ID, SUBJECT_ID(b"ours"), True),
    ("keyCertSign", "tls.crt", x509.KeyUsage, x509.KeyUsage(True, *[False] * 8)),
    ("CA:TRUE", "ca.crt", CONSTRAINTS, CONSTRAINTS(False, None), True),
    ("path length", "ca.crt", CONSTRAINTS, CONSTRAINTS(True, 0), True),
    ("serverAuth", "tls.crt", PURPOSES, PURPOSES([ExtendedKeyUsageOID.CLIENT_AUTH])),
]
ACCEPTED = [
    ("ca.crt", AUTHORITY_ID),
    ("ca.crt", CONSTRAINTS, CONSTRAINTS(True, None), True),
    ("tls.crt", SUBJECT_ID, SUBJECT_ID(b"derived in another way")),
    ("tls.crt", PURPOSES),
]


def handshake(authority, files, folder, strict=True):
    key = new_key()
    chain = authority.issue(AliasId("shop", "pay"), [], key.public_key(), LEAF_LIFETIME)
    (folder / "leaf.pem").write_bytes(key_pem(key) + chain)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "leaf.pem")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = trusting(files["ca.crt"], strict).wrap_bio(down, up, server_hostname="pay.shop.svc")
    for end in client, context.wrap_bio(up, down, server_side=True):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    return client.getpeercert()["subjectAltName"]


@pytest.mark.parametrize("case", REJECTED, ids=lambda case: f"{case[1]}: {case[0]}")
def test_what_the_client_rejects_is_refused_with_the_reason(case, tmp_path):
    cause, name, *change = case
    files = altered_ca(name, *change)
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(Authority.read(files), files, tmp_path, strict=False)
    with pytest.raises(BadInput, match=f"^{name} .*{cause}"):
        Authority.load(files)


@pytest.mark.parametrize("case", REJECTED_IF_STRICT, ids=lambda case: f"{case[1]}: {case[0]}")
def test_what_only_a_strict_client_rejects_is_loaded_with_its_flaw(case, tmp_path):
    cause, name, *change = case
    authority = Authority.load(files := altered_ca(name, *change))
    assert handshake(authority, files, tmp_path, strict=False) == (("DNS", "pay.shop.svc"),)
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(authority, files, tmp_path)
    [flaw] = authority.flaws()
    assert flaw.cause.startswith(name) and cause in flaw.cause


@pytest.mark.parametrize("case", ACCEPTED, ids=lambda case: f"{case[0]}: {case[1].__name__}")
def test_what_the_client_accepts_is_loaded(case, tmp_path):
    files = altered_ca(*case)
    assert handshake(Authority.load(files), files, tmp_path) == (("DNS", "pay.shop.svc"),)
    assert list(Authority.load(files).flaws()) == []
