"""Turns YAML or JSON into plain values, in bounded time, and says what to type when it cannot."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader

from egress_proxy.model.names import quote
from egress_proxy.model.results import BadInput
from egress_proxy.sources.yaml_values import Repeating, load_all

MAX_FILE_BYTES = 32 << 20  # twice what kubectl prints for 10,000 Services
MAX_GROWTH = 100  # by anchors; a List whose items share all but their names grows about tenfold
# The one part of JSON that is not YAML too: an emoji escaped as two halves.
_SURROGATE_PAIR = re.compile(rb"(?i)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
_SECRET = re.compile(rb"(?i)kind\W+secret\b|\bstringData\b")
_QUOTES_A_VALUE = re.compile(r"needs quotes|\btag\b|^not valid YAML: (?!unacceptable character)")


def refuse_repeats(file: Path, value: object, deep: bool = True) -> None:
    if isinstance(value, Repeating):
        line, key = value.line, value.key
        cure = "is a --- missing?" if key in ("apiVersion", "kind", "metadata") else "keep one of the two"
        raise BadInput(f"{file}: line {line}: duplicate key {quote(key)}; {cure}")
    if deep and isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            refuse_repeats(file, inner)


def parse_documents(file: Path, content: bytes) -> list[dict[str, Any]]:
    """Less the empty ones, and Kustomize's JSON patches."""
    content = _SURROGATE_PAIR.sub(lambda pair: json.loads(b'"%s"' % pair[0]).encode(), content)
    try:
        documents = [each for each in _load(content) if each is not None and not _is_json_patch(each)]
    except ValueError as error:
        raise BadInput(f"{file}: {error}") from None
    for document in documents:
        if not isinstance(document, dict):
            raise BadInput(f"{file}: expected each document to be a mapping of keys to values")
        refuse_repeats(file, document, deep=False)  # or one object would hide another
    return documents


def _is_json_patch(document: object) -> bool:
    return isinstance(document, list) and all(isinstance(step, dict) and "op" in step for step in document)


def _load(content: bytes) -> list[Any]:
    try:
        try:
            return load_all(content, min(MAX_GROWTH * len(content), 2 * MAX_FILE_BYTES))
        except yaml.MarkedYAMLError as error:
            cause = _explain(error, Reader(content).prefix(len(content)))
    except Exception as error:  # a value that does not fit its tag raises whatever Python does
        cause = f"not valid YAML: {' '.join(str(error).split())}"
    if _SECRET.search(content.replace(b"\0", b"")) and _QUOTES_A_VALUE.search(cause):
        line = "".join(re.findall(r"^line [0-9]+: ", cause))
        cause = f"{line}a value that starts with *, ! or another of YAML's signs needs quotes"
    raise ValueError(cause)


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    cause = ": ".join(filter(None, [error.context, error.problem]))
    if not (mark := error.problem_mark):
        return cause
    lines = text.removeprefix("\ufeff").splitlines()[: mark.line + 1]
    line = "".join(lines[mark.line :])
    if "alias" in cause and (star := line.rfind("*", 0, mark.column + 1)) >= 0:
        in_brackets = re.search(r"[\[{]", line[:star]) or re.search(r"[\]}]|,\s*$", line[star:])
        value = re.split(r"\s#|[,\]}]" if in_brackets else r"\s#", line[star:])[0].strip()
        cause = f"a value that starts with * needs quotes; write {json.dumps(value[:300])}"
    elif "tab character" in cause or ("any token" in cause and line[mark.column :].startswith("\t")):
        cause = "YAML allows no tab here; indent with spaces"
    elif re.search(r"(?<![\"'])\{\{", line):
        cause = "this looks like a template; render it first, as with `helm template`"
    elif line.startswith("```"):
        cause = "``` is Markdown, not YAML; delete that line"
    for number, near in list(enumerate(lines, 1))[-2:]:  # YAML notices only on the next line
        if re.search(r"(^\s*|:|^\s*-)\xa0", near):
            return f"line {number}: it has a no-break space, as copied from a web page; type a plain space"
    return f"line {mark.line + 1}: {cause}"
