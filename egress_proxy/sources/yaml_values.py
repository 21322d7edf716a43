"""Builds plain values from libyaml's events.

`yaml.load` first composes a graph of nodes, at some 400 bytes for each scalar, and lets ten lines of anchors
stand for gigabytes. Scalars stay as typed here, so `true`, `no` and `0123` are text.
"""

from dataclasses import dataclass, field
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

MAX_DEPTH = 100  # readers of the values recurse

_NULLS = frozenset(["", "~", "null", "Null", "NULL"])
_MERGE = object()  # stands for the key <<, unless that is in quotes


class Repeating(dict[Any, Any]):
    """A mapping that has a key twice. That matters only in an object that we read."""

    key: object
    line: int


@dataclass(slots=True)
class _Node:
    """`size` and `depth` are as if every anchor in it were written out."""

    value: Any
    size: int = 1
    depth: int = 0


@dataclass(slots=True)
class _Collection:
    """A sequence or mapping whose end has not been parsed yet."""

    start: Any
    node: _Node = field(default_factory=lambda: _Node([]))  # for a mapping, keys and values in turn
    keys: set[object] = field(default_factory=set)
    repeated: tuple[object, int] | None = None

    def add(self, child: _Node, event: Any) -> None:
        node = self.node
        if isinstance(self.start, yaml.MappingStartEvent) and len(node.value) % 2 == 0:
            if isinstance(child.value, dict | list):
                raise _at(event, "a key must be text")
            if child.value in self.keys and not self.repeated:
                self.repeated = child.value, event.start_mark.line + 1
            self.keys.add(child.value)
            if child.value == "<<" and isinstance(event, yaml.ScalarEvent) and not event.style:
                child = _Node(_MERGE)
        node.value.append(child.value)
        node.size += child.size
        node.depth = max(node.depth, child.depth + 1)

    def end(self) -> _Node:
        if isinstance(self.start, yaml.MappingStartEvent):
            items = self.node.value
            self.node.value = self._mapping(dict(zip(items[::2], items[1::2], strict=True)))
        return self.node

    def _mapping(self, own: dict[Any, Any]) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        if self.repeated:
            mapping = Repeating()
            mapping.key, mapping.line = self.repeated
        merged = own.pop(_MERGE, [])
        for each in reversed(merged if isinstance(merged, list) else [merged]):
            if not isinstance(each, dict):
                raise _at(self.start, "<< takes a mapping, or a list of them")
            mapping.update(each)
        mapping.update(own)
        return mapping


def load_all(content: bytes, max_size: int) -> list[Any]:
    """Parses each document into plain values. Raises YAMLError."""
    anchors: dict[str | None, _Node] = {}
    unfinished = [documents := _Collection(None)]
    for event in yaml.parse(content, yaml.CSafeLoader):
        if isinstance(event, yaml.ScalarEvent):
            node = anchors[event.anchor] = _Node(_scalar(event), 1 + len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            if event.tag != "!" and event.tag not in SafeConstructor.yaml_constructors:  # which has None
                raise _at(event, f"could not determine a constructor for the tag {event.tag!r}")
            if len(unfinished) >= MAX_DEPTH:
                raise _at(event, f"nested more than {MAX_DEPTH} deep")
            anchors[event.anchor] = _Node([], max_size)  # used inside itself, it has no end
            unfinished.append(_Collection(event))
            continue
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = unfinished.pop()
            event = ended.start
            node = anchors[event.anchor] = ended.end()
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _at(event, "found undefined alias")
            node = anchors[event.anchor]
        else:  # between documents
            anchors.clear()
            continue
        if unfinished[-1].node.size + node.size > max_size:
            raise _at(event, "its anchors expand to far more than the file; write the values out")
        if len(unfinished) + node.depth > MAX_DEPTH:
            raise _at(event, f"nested more than {MAX_DEPTH} deep")
        unfinished[-1].add(node, event)
    return list(documents.node.value)


def _scalar(event: Any) -> object:
    if event.tag not in (None, "!"):
        node = yaml.ScalarNode(event.tag, event.value, event.start_mark, event.end_mark)
        return SafeConstructor().construct_document(node)
    return None if event.implicit[0] and event.value in _NULLS else event.value


def _at(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
