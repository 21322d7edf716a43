"""The webhook's pod and token give no way to the CA's key, so losing them forces no new root."""

import json

import pytest

from tests.cluster.support.jobs import INJECT, admit, admitting_steadily, wait_for_webhook
from tests.cluster.support.kube import Failed, get, kubectl, named, wait_for
from tests.cluster.support.release import (
    CA_SECRET,
    CONTROL,
    CONTROLLER,
    WEBHOOK,
    ca_files,
    pods,
    settle,
    with_token_of,
)

SECRET = f"{CONTROL}/egress-proxy-webhook-tls"
FORBIDDEN = r"is forbidden: User .* cannot"


@pytest.fixture
def as_webhook(release, tmp_path):
    return with_token_of(WEBHOOK, tmp_path)


def test_its_pod_mounts_no_secret(release):
    for pod in pods(WEBHOOK):
        assert "secret" not in json.dumps(pod["spec"]["volumes"]).lower()


def test_its_token_reads_its_own_secret_and_no_other(as_webhook):
    def listed(*selector):
        return as_webhook("get", "secrets", "-n", CONTROL, "-oname", *selector)

    assert listed("--field-selector=metadata.name=egress-proxy-webhook-tls").count("secret/") == 1
    for selector in [], ["--field-selector=metadata.name=egress-proxy-ca"]:
        with pytest.raises(Failed, match=FORBIDDEN):
            listed(*selector)
    with pytest.raises(Failed, match=FORBIDDEN):
        as_webhook("get", *named("secret", CA_SECRET))


def test_its_token_has_no_hold_on_the_controller(as_webhook):
    """By raw requests, since kubectl's own commands would be stopped at their first read."""
    core = f"/api/v1/namespaces/{CONTROL}"
    pod = f"{core}/pods/{pods(CONTROLLER)[0]['metadata']['name']}"
    hooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
    requests = [
        ("get", f"{pod}/log"),
        ("get", f"{pod}/exec?command=true&stdout=true"),
        ("create", f"{pod}/exec?command=true&stdout=true"),
        ("replace", f"{pod}/ephemeralcontainers"),
        ("create", f"{core}/pods"),
        ("create", f"{core}/secrets"),
        ("create", f"{core}/serviceaccounts/egress-proxy-controller/token"),
        ("replace", f"{core}/configmaps/egress-proxy-policy"),
        ("replace", "/api/v1/namespaces/shop/configmaps/egress-proxy-ca"),
        ("replace", f"/apis/apps/v1/namespaces/{CONTROLLER.replace('/', '/deployments/')}"),
        ("replace", f"{hooks}/egress-proxy"),
        ("create", hooks),
        ("create", "/apis/certificates.k8s.io/v1/certificatesigningrequests"),
    ]
    for verb, path in requests:
        with pytest.raises(Failed, match=FORBIDDEN):
            as_webhook(verb, f"--raw={path}", *([] if verb == "get" else ["-f-"]), stdin="{}")


def test_it_is_not_sent_a_pod_beside_the_key(release):
    wait_for_webhook()
    assert "SSL_CERT_FILE" in str(admit("shop/labelled", INJECT))
    assert "SSL_CERT_FILE" not in str(admit(f"{CONTROL}/labelled", INJECT))


def test_the_cure_refuses_no_pod_and_keeps_the_root(as_webhook, pay):
    def key():
        return (get("secret", SECRET) or {}).get("data", {}).get("tls.key")

    def token_is_dead():
        try:
            as_webhook("auth", "whoami")
        except Failed:
            return True

    files, stolen = ca_files(), key()
    wait_for_webhook()
    with admitting_steadily(links="pay") as admitted:
        kubectl("rollout", "restart", *named("deployment", WEBHOOK))
        settle(WEBHOOK)
        kubectl("delete", *named("secret", SECRET))
        wait_for(lambda: key() not in (None, stolen), "a new certificate")
        wait_for(token_is_dead, "the token to end")
    assert set(admitted) == {"injected"}
    assert ca_files() == files
