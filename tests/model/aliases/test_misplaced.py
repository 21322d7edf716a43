from pathlib import Path

import pytest
import yaml

from egress_proxy.model.aliases.misplaced import misplaced
from egress_proxy.sources.cluster.services import digest_service
from egress_proxy.sources.manifests import aliases_in

TEXT = """\
apiVersion: v1
kind: Service
metadata:
  name: pay
  labels: {app: pay}
  annotations: {egress-proxy/mode: reencrypt}
spec:
  type: ExternalName
  externalName: api.test
  ports: [{port: 443, targetPort: 8443}]
"""
KEY = "egress-proxy/mode"


def after(old, new):
    assert old in TEXT
    return "; ".join(misplaced(yaml.safe_load(TEXT.replace(old, new))))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("app: pay", f"{KEY}: x", f"metadata.labels: '{KEY}' has no effect; write {KEY} under metadata.ann"),
        ("app: pay", "egress-proxy.io/Target: x", "write egress-proxy/target under"),
        ("annotations:", "annotation:", "metadata: unknown field 'annotation'; did you mean annotations?"),
        ("annotations:", "Annotations:", "metadata.Annotations: "),
        (
            "  annotations:",
            "annotations:",
            "top level: unknown field 'annotations'; annotations belongs under",
        ),
        ("  type:", f"  annotations: {{{KEY}: x}}\n  type:", "spec.annotations: "),
        (f"{{{KEY}: reencrypt}}", f"\n  {KEY}: reencrypt", f"metadata: '{KEY}' has no effect"),
        ("port: 443", f"port: 443, {KEY}: x", f"spec.ports[0]: '{KEY}'"),
        (f"{KEY}: reencrypt", "egress-proxy: {target: a.test}", "write egress-proxy/target"),
        ("  type:", "  mode: passthrough\n  type:", f"spec: 'mode' has no effect; write {KEY}"),
        (KEY, "alsoHosts", "write egress-proxy/also-hosts"),
        ("  name:", "  nameSpace: shop\n  name:", "did you mean namespace?"),
        ("spec:", "namespace: shop\nspec:", "namespace belongs under metadata"),
        ("targetPort", "targetport", "spec.ports[0]: unknown field 'targetport'; did you mean targetPort?"),
        ("targetPort", "target_port", "did you mean targetPort?"),
        ("targetPort", "tagretPort", "did you mean targetPort?"),
        ("targetPort", "target", "did you mean targetPort?"),
        ("targetPort", "to", "expected one of name, port, targetPort"),
        ("targetPort: 8443", "appprotocol: http", "did you mean appProtocol?"),
        ("ports:", "Ports:", "did you mean ports?"),
        ("ports:", "port:", "did you mean ports?"),
        ("  ports:", "ports:", "ports belongs under spec"),
        ("  type:", "  targetPort: 1\n  type:", "targetPort belongs under spec.ports[]"),
        ("type:", "Type:", "did you mean type?"),
        ("spec:", "Spec:", "did you mean spec?"),
        ("type: ExternalName", "type: External", "write ExternalName"),
        ("  type: ExternalName\n", "", "without type: ExternalName"),
    ],
)
def test_the_place_and_the_cure_are_named(old, new, words):
    assert words in after(old, new)


@pytest.mark.parametrize(
    "prefix",
    [
        *("egress-proxy.io/", "egress-proxy.internal/", "io.egress-proxy/", "egress-proxy.io/v1/", "egress/"),
        *("egressproxy/", "egress_proxy/", "egress.proxy/", "egress\u2013proxy/", "egres-proxy/"),
        *("egress-porxy/", "egress-proxy.", "egress-proxy-", "egress-proxy:", "egress-proxy\\"),
        *("example.com/egress-proxy-", ""),
    ],
)
def test_a_prefix_that_is_nearly_ours(prefix):
    assert after(KEY, f"{prefix}mode").endswith(f"has no effect; write {KEY}")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("app: pay", "egress-proxy/inject: 'true', egress-proxy/steer: 'true', egress-proxy/team: a"),
        ("app: pay", "mode: live, target: eu, egress-proxy: 'on', app.kubernetes.io/name: egress-proxy"),
        (KEY, "ingress-proxy/mode"),
        (KEY, "external-dns.alpha.kubernetes.io/target"),
        (KEY, "checksum/egress-proxy"),
        (KEY, "egress-proxy.example.com/owner"),
        (KEY, " Egress-Proxy/Mode"),
        ("spec:", "x-shared: {a: b}\nspec:"),
        ("  type:", "  fieldOfALaterKubernetes: a\n  type:"),
    ],
)
def test_no_false_alarm(old, new):
    assert after(old, new) == ""


def test_an_ordinary_service_is_not_our_business():
    spec = {"selector": {"mode": "passthrough", "egress-proxy/inject": "true"}, "ports": [{"targetport": 1}]}
    assert misplaced({"kind": "Service", "metadata": {"name": "web"}, "spec": spec}) == []


def problem(old, new):
    """Of the alias, which is the same from a file as from the API server."""
    assert old in TEXT
    service = yaml.safe_load(TEXT.replace(old, new))
    [(_, alias)] = aliases_in(Path(), [service])
    if "namespace" not in new.lower():
        service["metadata"]["namespace"] = "default"
        assert digest_service(service)[1] == alias
    return alias.problem


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (KEY, f"egress-proxy.io/allow-requests: GET /, {KEY}", "write egress-proxy/allow-requests"),
        (KEY, f"egres-proxy/rateLimit: nonsense, {KEY}", "write egress-proxy/rate-limit"),
        (KEY, f"allow-requests: GET /, {KEY}", "write egress-proxy/allow-requests"),
        (KEY, f"egress_proxy/pool: 'false', {KEY}", "write egress-proxy/pool"),
        (KEY, "egress-proxy.io/mode", f"write {KEY}"),
        (KEY, f"egress-proxy/Mode: passthrough, {KEY}", "set twice"),
        ("app: pay", "egress-proxy/remote-ca: a.crt", "under metadata.annotations"),
        ("annotations:", "annotation:", "under metadata.annotations"),
        ("ports:", "port:", "write ports under spec"),
        ("  ports:", "ports:", "write ports under spec"),
        ("  name:", "  nameSpace: shop\n  name:", "write namespace under metadata"),
    ],
)
def test_a_restriction_that_missed_its_mark_makes_the_alias_bad(old, new, words):
    assert words in problem(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("app: pay", f"{KEY}: reencrypt"),
        ("app: pay", "mode: passthrough, pool: blue"),
        (KEY, f"egress-proxy.io/fallbacks: a.test, {KEY}"),
        (KEY, f"nginx.ingress.kubernetes.io/rate-limit: 1/s, {KEY}"),
    ],
)
def test_a_key_that_loosens_nothing_leaves_the_alias_in_service(old, new):
    assert problem(old, new) is None


def test_a_stray_copy_of_an_annotation_that_is_set_is_to_be_removed():
    mode = {"egress-proxy/mode": "reencrypt"}
    spec = {"type": "ExternalName", "externalName": "api.example.com"}
    [finding] = misplaced({"metadata": {"labels": mode, "annotations": mode}, "spec": spec})
    assert finding.endswith("remove it, as the annotation egress-proxy/mode is set")
