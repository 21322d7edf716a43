import errno
import json
import os
import tracemalloc

import pytest
import yaml

from egress_proxy.model.aliases.alias import Alias, Port
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import BadInput
from egress_proxy.sources import folder, manifests
from egress_proxy.sources.folder import ManifestReader

PAY = AliasId("default", "pay")
TEXT = """\
apiVersion: v1
kind: Service
metadata:
  name: pay
  annotations:
    egress-proxy/claim-ports: true
    note: paid for \U0001f4b3
spec:
  type: ExternalName
  externalName: api.test
  ports: [{port: 443}]
"""
SERVICE = yaml.safe_load(TEXT)
EXPECTED = {PAY: Alias(PAY, "api.test", "api.test", claim_ports=True, ports=(Port(443, 443),))}
OTHERS = """\
kind: ConfigMap
---
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {type: ClusterIP, externalName: a.test}}
---
{apiVersion: serving.knative.dev/v1, kind: Service}
"""
DEPLOYMENT = "{kind: Deployment, metadata: {name: web, labels: {app: a, app: b}}}"
TWICE = "".join(
    f"---\n{DEPLOYMENT.replace('Deployment', kind)}\n" for kind in ("Job", "Service", "ConfigMap")
)


def anchors(step):
    """Ten lines, of which the last stands for a thousand million of the first."""
    lines = [f"a{n}: &a{n} {step.format(', '.join([f'*a{n - 1}'] * 10))}\n" for n in range(1, 10)]
    return "a0: &a0 {a: b}\n" + "".join(lines)


def annotated(line):
    return TEXT.replace("    note:", f"    {line}\n    note:")


SAVED = {
    "plain": TEXT.encode(),
    "Notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": TEXT.encode("utf-16"),
    "Helm": f"---\n# Source: empty.yaml\n---\n{OTHERS}---\n{TEXT}---\n".encode(),
    "kubectl": yaml.safe_dump({"kind": "List", "items": [SERVICE]}).encode(),
    "the API": yaml.safe_dump(
        {"kind": "ServiceList", "items": [{key: SERVICE[key] for key in ("metadata", "spec")}]}
    ).encode(),
    "JSON with tabs": json.dumps(SERVICE, indent="\t", ensure_ascii=False).encode(),
    "JSON with escapes": json.dumps(SERVICE).encode(),
    "merge key": TEXT.replace("type: ExternalName", "<<: {type: ExternalName}").encode(),
    "directive": f"%YAML 1.1\n---\n{TEXT}...\n".encode(),
    "a separator inside text": TEXT.replace("note: paid", "note: |\n      ---\n      paid").encode(),
    "labels twice in other objects": f"{TWICE}---\n{TEXT}".encode(),
    "labels twice in a List": f"kind: List\nitems:\n- {DEPLOYMENT}\n- {json.dumps(SERVICE)}".encode(),
    "a JSON patch": f"- {{op: remove, path: /spec/ports}}\n---\n{TEXT}".encode(),
    "tags": TEXT.replace("note: paid", "'<<': !!str paid").replace(" [", " !!seq [").encode(),
    "merge keys": TEXT.replace(
        "type: ExternalName", "<<: [{type: ExternalName, ports: []}, {type: a}]"
    ).encode(),
    "repeated": f"{TEXT}---\n{TEXT}".encode(),
}
BROKEN = {
    "no separator": (TEXT + TEXT, "line 12: .*is a --- missing"),
    "no separator before another kind": (TEXT + "kind: Job", "line 12: .*is a --- missing"),
    "annotation twice": (annotated("note: a"), "line 8: duplicate key 'note'; keep one"),
    "type twice": (
        "{kind: Service, metadata: {name: a}, spec: {type: ExternalName, type: NodePort}}",
        "'type'",
    ),
    "root twice": ("{kind: ConfigMap, metadata: {name: egress-proxy-remote-ca}, data: {a: b, a: c}}", "'a'"),
    "tab": (TEXT.replace("  name", "\tname"), "line 4: .*indent with spaces"),
    "tab after a value": (TEXT.replace("  externalName", "\texternalName"), "line 10: .*indent with spaces"),
    "tab in a later document": (f"{TEXT}---\na:\n\tb: c", "line 14: .*indent with spaces"),
    "tab in a block": ("a: |\n\tb", "line 2: .*indent with spaces"),
    "star": (annotated("egress-proxy/allow-namespaces: *"), r'line 7: .*write "\*"$'),
    "wildcards": (annotated("a: *.x.test, *.y.test # two"), r'write "\*.x.test, \*.y.test"$'),
    "wildcard in brackets": ("allowHosts: [a.test, *.x.test, b.test]", r'write "\*.x.test"$'),
    "wildcard with no dot": ("allowHosts:\n- *x.test", r'line 2: .*write "\*x.test"$'),
    "fenced": (f"```yaml\n{TEXT}```", "line 1: .*delete that line"),
    "no-break space": (TEXT.replace("kind: ", "kind:\xa0"), "line 2: .*type a plain space"),
    "template": (TEXT.replace("name: pay", "name: {{ .Values.name }}"), "line 4: .*helm template"),
    "anchors as kind": (anchors("[{}]") + "kind: *a9", "anchors expand"),
    "anchors as a port": (anchors("[{}]") + TEXT.replace("443", "*a9"), "anchors expand"),
    "anchors merged": (anchors("{{<<: [{}]}}"), "anchors expand"),
    "a long text many times": (f"a: &a {'x' * 9000}\nkind: [{'*a,' * 9000}]", "anchors expand"),
    "an anchor inside itself": ("kind: &a [*a]", "anchors expand"),
    "deep by anchors": (f"a: &a {'[' * 60}{']' * 60}\nkind: {'[' * 60}*a{']' * 60}", "nested"),
    "prose": ("hello", "mapping"),
    "binary": ("\0\1", "character"),
    "deep": ("[" * 50_000, "nest"),
    "no kind": (TEXT.replace("kind: Service\n", ""), "kind"),
    "no name": (TEXT.replace("  name: pay\n", ""), "name"),
    "bad name": (TEXT.replace("name: pay", "name: pay.v2"), "not a valid"),
    "bad items": ("{kind: List, items: [a]}", "items"),
    "unknown tag": ("a: !Ref b", "line 1"),
    "unknown tag on a list": ("a: !Join [b]", "line 1: .*!Join"),
    "a list as a key": ("? [a]\n: b", "line 1: a key must be text"),
    "a merge of text": ("a: {<<: b}", "line 1: << takes a mapping"),
    "an anchor of another document": ("a: &a b\n---\nb: *a", "line 3"),
    "value against its tag": ("a: !!bool maybe", ""),
}


def load_manifests(path):
    return ManifestReader().load(path)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "aliases.yaml"


@pytest.mark.parametrize("style", SAVED)
def test_as_people_save_them(file, style):
    file.write_bytes(SAVED[style])
    assert load_manifests(file).aliases == EXPECTED


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_is_named_with_the_cause(file, case):
    text, cause = BROKEN[case]
    file.write_bytes(text.encode())
    with pytest.raises(BadInput, match=rf"aliases\.yaml: .*{cause}"):
        load_manifests(file)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{TEXT}---\n{TEXT.replace('api.test', 'other.test')}", "defined twice"),
        (TEXT.replace("type: ExternalName", "type: ClusterIP"), "not ExternalName"),
    ],
    ids=["two definitions", "wrong type"],
)
def test_a_bad_alias_leaves_the_others_alone(file, text, words):
    file.write_bytes(f"{text}---\n{TEXT.replace('name: pay', 'name: no')}".encode())
    aliases = load_manifests(file).aliases
    assert words in aliases[PAY].problem
    assert aliases[AliasId("default", "no")].problem is None


def test_a_folder_is_searched_but_for_hidden_and_other_files(tmp_path):
    for name in ("team/PAY.YML", "..data/pay.yaml", ".#pay.yaml", "pay.yaml~", "README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(SAVED["plain"] if name.startswith("team") else b"{")
    assert load_manifests(tmp_path).aliases == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_cure_quotes_the_value_in_any_encoding(file, encoding):
    file.write_bytes("é: *.x.test\r\n".encode(encoding))
    with pytest.raises(BadInput, match=r'write "\*.x.test"$'):
        load_manifests(file)


def test_a_list_may_share_a_spec_by_an_anchor(file):
    items = [SERVICE | {"metadata": {"name": f"a{number}"}} for number in range(500)]
    file.write_text(yaml.safe_dump({"kind": "List", "items": items}))
    assert file.read_text().count("spec: *") == 499
    assert {alias.target for alias in load_manifests(file).aliases.values()} == {"api.test"}


def test_only_the_document_that_changed_is_parsed_again(tmp_path, monkeypatch):
    parsed, parse = [], folder.parse_documents
    monkeypatch.setattr(folder, "parse_documents", lambda *given: parsed.append(given[1]) or parse(*given))
    big, small, reader = tmp_path / "big.yaml", tmp_path / "small.yaml", ManifestReader()
    big.write_text("---\n".join(TEXT.replace("pay", f"a{number}") for number in range(50)))
    small.write_text(TEXT)
    reader.load(tmp_path)
    for file, name in (small, "pay"), (big, "a7"):
        parsed.clear()
        file.write_text(file.read_text().replace(f"name: {name}\n", f"name: new-{name}\n"))
        names = {alias.name for alias in reader.load(tmp_path).aliases}
        assert (len(parsed), len(names), f"new-{name}" in names) == (1, 51, True)
        assert parsed[0].count(b"kind:") == 1
    big.unlink()
    assert list(reader.load(tmp_path).aliases) == [AliasId("default", "new-pay")]


@pytest.mark.parametrize("fault", ["folder", "file"])
def test_what_cannot_be_read_keeps_its_aliases_and_holds_up_no_other(tmp_path, monkeypatch, fault):
    (team := tmp_path / "team").mkdir()
    (team / "pay.yaml").write_text(TEXT)
    (other := tmp_path / "other.yaml").write_text(TEXT.replace("name: pay", "name: deleted"))
    (reader := ManifestReader()).load(tmp_path)
    other.unlink()

    def scandir(path, real=os.scandir):  # permissions would not stop root
        if path == str(team):
            raise OSError(errno.EACCES, "Permission denied", path)
        return real(path)

    if fault == "folder":
        monkeypatch.setattr(os, "scandir", scandir)
    else:
        (team / "pay.yaml").unlink()
        (team / "pay.yaml").symlink_to("nowhere")
    with pytest.raises(BadInput, match="team") as raised:
        reader.load(tmp_path)
    assert raised.value.value.aliases == EXPECTED


@pytest.mark.parametrize("start", ["kind: Job\nargs: ", TEXT.partition("[")[0]], ids=["ignored", "ports"])
def test_a_flat_array_takes_little_more_memory_than_its_text(file, start, monkeypatch):
    monkeypatch.setattr(manifests, "MAX_FILE_BYTES", 50_000)  # that much is reserved to read it
    file.write_text(f"{start}[{'1,' * 20_000}]")
    tracemalloc.start()
    try:
        load_manifests(file)
        assert tracemalloc.get_traced_memory()[1] < 20 * file.stat().st_size
    finally:
        tracemalloc.stop()


def test_a_policy_file_of_no_bytes_is_not_taken_for_the_defaults(file):
    file.write_text("")
    with pytest.raises(BadInput, match="is empty; write"):
        manifests.load_policy(file)
    file.write_text("# the defaults\n")
    assert manifests.load_policy(file).allow_hosts == ("*",)
