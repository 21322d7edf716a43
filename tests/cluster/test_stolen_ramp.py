"""What the token in a ramp's pod is good for: leaves for live reencrypt aliases, and little else."""

from base64 import b64decode

import pytest
from cryptography import x509

from tests.cluster.support.kube import Failed, apply, manifest, named
from tests.cluster.support.leaves import ask
from tests.cluster.support.release import CA_SECRET, RAMP, with_token_of


@pytest.fixture(scope="module")
def as_ramp(release, tmp_path_factory):
    return with_token_of(RAMP, tmp_path_factory.mktemp("ramp"))


@pytest.fixture(scope="module", autouse=True)
def services(release, pay):
    apply(
        manifest("Service", "shop/inside", spec={"ports": [{"port": 443}]}),
        release.alias("shop/through", mode="passthrough"),
    )


def test_it_gets_a_leaf_for_a_live_alias(as_ramp, pay):
    leaf = x509.load_pem_x509_certificates(b64decode(ask(as_ramp, "pay.shop.svc")["certificate"]))[0]
    names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {name.value for name in names} == {"pay.shop.svc", pay}


@pytest.mark.parametrize(
    ("names", "ca", "reason"),
    [
        pytest.param(["kubernetes.default.svc"], False, "NotAnAlias", id="the API server"),
        pytest.param(["www.example.com"], False, "BadRequest", id="a public name"),
        pytest.param(["pay.shop.svc", "www.example.com"], False, "BadRequest", id="a second name"),
        pytest.param(["inside.shop.svc"], False, "NotAnAlias", id="a ClusterIP Service"),
        pytest.param(["through.shop.svc"], False, "NotAnAlias", id="a passthrough alias"),
        pytest.param(["pay.shop.svc"], True, "BadRequest", id="a CA"),
    ],
)
def test_it_gets_no_leaf_for(as_ramp, names, ca, reason):
    status = ask(as_ramp, *names, ca=ca)
    assert "certificate" not in status
    assert [(each["type"], each["reason"]) for each in status["conditions"]] == [("Denied", reason)]


def test_it_cannot_ask_another_signer(as_ramp):
    with pytest.raises(Failed, match="ValidatingAdmissionPolicy"):
        ask(as_ramp, "pay.shop.svc", signer="example.com/other")


@pytest.mark.parametrize(
    "command",
    [
        ["get", *named("secret", CA_SECRET)],
        ["get", "secrets", "--all-namespaces"],
        ["create", "service", "externalname", "new", "--external-name=remote.test", "-n", "shop"],
        ["annotate", *named("service", "shop/through"), "egress-proxy/mode=reencrypt", "--overwrite"],
        ["patch", *named("service", "shop/pay"), "--subresource=status", "--patch", '{"status": {}}'],
        ["delete", *named("service", "shop/inside")],
        ["create", "configmap", "egress-proxy-remote-ca", "-n", "shop"],
    ],
    ids=lambda command: " ".join(command[:2]),
)
def test_it_is_forbidden_to(as_ramp, command):
    with pytest.raises(Failed, match=r"is forbidden: User .* cannot"):
        as_ramp(*command)
