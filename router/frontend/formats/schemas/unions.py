"""Proves that no reply can fit two options of a `oneOf`, which is then the same as `anyOf`."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from paceline.router.frontend.formats.schemas.document import Document, Node, Unenforceable

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_ANY_KIND = frozenset(TYPES) - {"integer"}
_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_MOST_DEPTH = 16

Values = frozenset[tuple[str, Any]]  # scalars, each with its kind, since True == 1


@dataclass(frozen=True)
class _Shape:
    """Some of what holds for every value that takes one way through a schema's unions."""

    kinds: frozenset[str] = _ANY_KIND
    values: Values | None = None
    tags: dict[str, Values] = field(default_factory=dict)  # properties that have few values
    required: frozenset[str] = frozenset()
    only_keys: frozenset[str] | None = None

    def __and__(self, other: "_Shape") -> "_Shape":
        return _Shape(
            self.kinds & other.kinds,
            other.values if self.values is None else self.values,
            self.tags | other.tags,
            self.required | other.required,
            other.only_keys if self.only_keys is None else self.only_keys,
        )

    def lacks_a_key_of(self, other: "_Shape") -> bool:
        return self.only_keys is not None and not other.required <= self.only_keys


def separating_tags(document: Document, parent: Node, options: list[Node]) -> frozenset[str]:
    """Finds the properties that tell the options apart. A reply must give them, default or not."""
    around = _Shape(_own_shape(document, parent, tagged=False).kinds)
    shapes = [[around & shape for shape in _shapes(document, each, 0)] for each in options]
    # The usual unions, however long, need no comparing of pairs.
    every = [shape for option in shapes for shape in option]
    if _never_repeat([[shape.values for shape in option] for option in shapes]):
        return frozenset()
    if every and all(shape.kinds == {"object"} for shape in every):
        for name in every[0].tags:
            document.spend(len(every))
            if _never_repeat([[shape.tags.get(name) for shape in option] for option in shapes]):
                return frozenset([name])
    tags: set[str] = set()
    for (first, these), (second, those) in combinations(enumerate(shapes), 2):
        for one in these:
            for other in those:
                document.spend(1 + len(one.tags) + len(one.values or ()) // 16)
                if (needed := _tags_between(one, other)) is None:
                    raise Unenforceable(f"a value may fit both its options {first} and {second}")
                tags.update(needed)
    return frozenset(tags)


def _never_repeat(options: list[list[Values | None]]) -> bool:
    owners: dict[tuple[str, Any], int] = {}
    return all(
        values is not None and all(owners.setdefault(value, index) == index for value in values)
        for index, option in enumerate(options)
        for values in option
    )


def _tags_between(one: _Shape, other: _Shape) -> list[str] | None:
    if not (shared := one.kinds & other.kinds):
        return []
    if one.values is not None and other.values is not None and one.values.isdisjoint(other.values):
        return []
    if shared == {"object"} and (one.lacks_a_key_of(other) or other.lacks_a_key_of(one)):
        return []
    # An option that has a tag and no type is given the type of an object.
    if shared == {"object"} or one.kinds == other.kinds == _ANY_KIND:
        for name, values in one.tags.items():
            if name in other.tags and values.isdisjoint(other.tags[name]):
                return [name]
    return None


def _shapes(document: Document, node: Node, depth: int, tagged: bool = True) -> list[_Shape]:
    document.spend()
    if not isinstance(node.value, dict) or depth > _MOST_DEPTH:
        return [] if node.value is False else [_Shape()]
    parts = []
    if "$ref" in node.value:
        parts.append(_shapes(document, document.target(node), depth + 1, tagged))
    for keyword in ("allOf", "anyOf", "oneOf"):
        if keyword in node.value:
            each = [
                _shapes(document, item, depth + 1, tagged) for item in node.child(keyword).items()
            ]
            parts += each if keyword == "allOf" else [[s for shapes in each for s in shapes]]
    shapes = [_own_shape(document, node, tagged)]
    for part in parts:
        document.spend(len(shapes) * sum(1 + len(each.tags) + len(each.required) for each in part))
        shapes = [shape & each for shape in shapes for each in part]
    return shapes


def _own_shape(document: Document, node: Node, tagged: bool) -> _Shape:
    schema, values, tags = node.value, None, {}
    document.spend(sum(len(each) for each in schema.values() if isinstance(each, list | dict)))
    kinds = _ANY_KIND
    if "type" in schema:
        kinds = frozenset("number" if t == "integer" else t for t in types_of(schema["type"]))
    if isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        pairs = [(_KINDS.get(type(each), "number"), each) for each in listed]
        kinds &= {kind for kind, _ in pairs}
        scalars = ((kind, each) for kind, each in pairs if kind in kinds)
        values = None if kinds & {"array", "object"} else frozenset(scalars)
    properties = node.child("properties").members() if "properties" in schema else {}
    for name, each in properties.items() if tagged else ():
        options = [shape.values for shape in _shapes(document, each, 0, tagged=False)]
        if None not in options:
            tags[name] = frozenset(value for option in options for value in option or ())
    closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    required = schema.get("required")
    names = frozenset(map(str, required if isinstance(required, list) else ()))
    return _Shape(kinds, values, tags, names, frozenset(properties) if closed else None)


def types_of(value: Any) -> list[str]:
    names = value if isinstance(value, list) else [value]
    if not all(name in TYPES for name in names):
        raise Unenforceable(f"{value!r:.60} is not one of JSON's types")
    return names
