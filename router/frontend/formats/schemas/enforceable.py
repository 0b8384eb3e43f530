"""Rewrites a client's JSON schema with only the keywords that llguidance enforces.

Invariant: unless a keyword was given up on, whatever fits the result fits the original. A keyword
that is not named here is a note, and is left out.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.formats.schemas import keywords
from paceline.router.frontend.formats.schemas.document import (
    Document,
    Node,
    TooMuchWork,
    Unenforceable,
)
from paceline.router.frontend.formats.schemas.keywords import Schema
from paceline.router.frontend.formats.schemas.patterns import PYDANTIC_DECIMAL, rust_patterns
from paceline.router.frontend.formats.schemas.unions import TYPES, separating_tags, types_of

Tags = frozenset[str]  # properties that a reply must give, where a schema declares them

MAX_SCHEMA_CHARACTERS = 1 << 18
_LONGEST_RESULT = 1 << 21
_WORK_PER_CHARACTER = 4
# With \u, a reply could spell a declared property's name another way, and give it any value.
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf")
# Those that apply to one type, in an order where each finds what it builds on already made.
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*keywords.BOUNDS, "multipleOf"),
    "array": (
        *("prefixItems", "items", "additionalItems", "unevaluatedItems"),
        *("minItems", "maxItems", "uniqueItems", "contains"),
    ),
    "object": (
        *("properties", "required", "patternProperties", "additionalProperties"),
        *("unevaluatedProperties", "propertyNames", "minProperties", "maxProperties"),
        *_DEPENDENCIES,
    ),
}
_KEYWORDS["integer"] = _KEYWORDS["number"]
_FOR_ANY_TYPE = ("const", "enum", "not", "if", "$dynamicRef", "$recursiveRef")


def enforceable(
    schema: dict[str, Any], *, strict: bool, name: str, style: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a schema for `%json` or `grammar_from_json_schema`, with `style` as its white space.

    If `strict`, whatever fits the result fits `schema`, or InvalidRequest names `name` and the path
    to what cannot be enforced. Otherwise that is skipped. The result keeps its top-level
    `properties` and `required`; each property stands alone, given the result's `$defs` and
    `x-guidance`.
    """
    text = json.dumps(schema, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(f"{name} has over {MAX_SCHEMA_CHARACTERS} characters", name)
    if not isinstance(own := schema.get("x-guidance", {}), dict):
        raise InvalidRequest(f"{name} has an x-guidance that is not an object", name)
    strict = strict and not (own.get("lenient") or own.get("coerce_one_of"))

    def give_up(path: str, cause: str) -> None:
        if strict:
            raise InvalidRequest(
                f"{name} cannot be used as a strict schema: {path} cannot be enforced: {cause}. "
                "Remove it, or set strict to false",
                name,
            )

    try:
        made = _Rewriter(Document(schema, _WORK_PER_CHARACTER * len(text)), give_up, strict).whole()
    except TooMuchWork:
        raise InvalidRequest(f"{name} has too many combinations of unions", name) from None
    if len(json.dumps(made)) > _LONGEST_RESULT:
        raise InvalidRequest(f"{name} expands to over {_LONGEST_RESULT} characters", name)
    escapes = {} if "\\u00" in text else _ESCAPES  # it may need them for a control character
    return {"x-guidance": {**style, **escapes, "lenient": not strict, **own}, **made}


class _Rewriter:
    """Walks one schema.

    `give_up` is told each unenforceable keyword's path and why, and may raise.
    """

    def __init__(
        self, document: Document, give_up: Callable[[str, str], None], exact: bool
    ) -> None:
        self._document, self._give_up, self._exact = document, give_up, exact
        self._names: dict[tuple[int, Tags], str] = {}
        self._to_define: list[tuple[str, Node, Tags]] = []

    def whole(self) -> Schema:
        root, definitions = self._schema(self._document.root), {}
        while self._to_define:
            name, node, tags = self._to_define.pop()
            definitions[name] = self._schema(node, tags)
        made = root if isinstance(root, dict) else {"allOf": [root]}
        return made | {"$defs": definitions} if definitions else made

    def _schema(self, node: Node, tags: Tags = frozenset()) -> Schema | bool:
        self._document.spend()
        if isinstance(node.value, bool):
            return node.value and {}
        if not isinstance(node.value, dict):
            self._give_up(node.path, "it is not a schema")
            return {}
        self._document.spend(sum(len(v) if isinstance(v, list) else 1 for v in node.value.values()))
        made: Schema = {}
        self._apply(node, made, "type", tags)
        types = types_of(made.get("type", list(TYPES)))
        for keyword in dict.fromkeys(k for each in types for k in _KEYWORDS.get(each, ())):
            self._apply(node, made, keyword, tags)
        for keyword in _FOR_ANY_TYPE:
            self._apply(node, made, keyword, tags)
        keywords.close_narrow_range(made)
        if made.get("enum") == []:
            return False
        if owed := [name for name in made.get("properties", ()) if name in tags]:
            made["required"] = list(dict.fromkeys([*made.get("required", ()), *owed]))
            made.setdefault("type", "object")
        for keyword in _IN_PLACE:
            self._apply(node, made, keyword, tags)
        # llguidance refuses a recursive reference that has any other keyword beside it.
        if len(made) == 2 and "type" in made and self._repeats_type(node, made):
            del made["type"]
        # A reply's properties come in the order that llguidance meets them.
        first = next((key for key in node.value if key in (*_IN_PLACE, "properties")), None)
        return (
            {k: v for k, v in made.items() if k in _IN_PLACE} | made if first in _IN_PLACE else made
        )

    def _repeats_type(self, node: Node, made: Schema) -> bool:
        """Tells whether what the node refers to, or each of its options, has its type already."""
        union = next((key for key in ("anyOf", "oneOf") if key in node.value), "")
        try:
            options = node.child(union).items() if "anyOf" in made else [node]
            targets = [
                self._document.target(each).value for each in options if "$ref" in each.value
            ]
        except (Unenforceable, TypeError):  # those were given up on already
            return False
        same = [each for each in targets if type(each) is dict and each.get("type") == made["type"]]
        return bool(made.keys() & {"$ref", "anyOf"}) and len(same) == len(options)

    def _apply(self, node: Node, made: Schema, keyword: str, tags: Tags) -> None:
        if keyword not in node.value:
            return
        try:
            if keyword in _IN_PLACE:
                self._combine(node, made, keyword, tags)
            elif keyword in _KEYWORDS["array"]:
                self._array(node, made, keyword)
            elif keyword in _KEYWORDS["object"]:
                self._object(node, made, keyword)
            else:
                self._scalar(node, made, keyword)
        except Unenforceable as cause:
            self._give_up(node.child(keyword).path, str(cause))

    def _combine(self, node: Node, made: Schema, keyword: str, tags: Tags) -> None:
        if keyword == "$ref":
            target = self._document.target(node)
            if (key := (id(target.value), tags)) not in self._names:
                self._names[key] = f"d{len(self._names)}"
                self._to_define.append((self._names[key], target, tags))
            made["$ref"] = f"#/$defs/{self._names[key]}"
            return
        options = node.child(keyword).items()
        if keyword == "anyOf":
            # A Decimal may be a number or a string. The number will do.
            options = [each for each in options if not _is_decimal_text(each.value)] or options
        if keyword == "oneOf":
            try:
                tags |= separating_tags(self._document, node, options)
            except Unenforceable as cause:
                self._give_up(node.child(keyword).path, str(cause))
        rewritten = [self._schema(each, tags) for each in options]
        if keyword == "allOf":
            made["allOf"] = [*made.get("allOf", ()), *rewritten]
        else:
            _add(made, "anyOf", rewritten)

    def _scalar(self, node: Node, made: Schema, keyword: str) -> None:
        match keyword, node.value[keyword]:
            case "type", value:
                types_of(value)
                made[keyword] = value
            case "const", value:
                made[keyword] = keywords.constant(value)
            case "enum", _:
                made[keyword] = [
                    keywords.constant(each.value) for each in node.child("enum").items()
                ]
            case "minLength" | "maxLength", value:
                made[keyword] = keywords.count(value)
            case "pattern", str(value):
                self._document.spend(len(value))
                for pattern in rust_patterns(value):
                    _add(made, "pattern", pattern)
            case "format", value:
                if pattern_of_format := keywords.FORMAT_PATTERNS.get(str(value)):
                    _add(made, "pattern", pattern_of_format)
                elif str(value) in keywords.BUILT_IN_FORMATS:
                    made[keyword] = value
            case "multipleOf", value:
                made[keyword] = keywords.multiple(value)
            case _, value if keyword in keywords.BOUNDS:
                made[keyword] = keywords.bound(keyword, value)
            case "not", value if _allows_all(value):
                made["enum"] = []
            case "not", False:
                pass
            case "if", _ if all(_allows_all(node.value.get(k, True)) for k in ("then", "else")):
                pass
            case _:
                raise Unenforceable("a grammar cannot express it")

    def _array(self, node: Node, made: Schema, keyword: str) -> None:
        schema, child = node.value, node.child(keyword)
        match keyword, child.value:
            case ("prefixItems", _) | ("items", list()):
                made["prefixItems"] = [self._schema(each) for each in child.items()]
            case "items", _:
                made["items"] = self._schema(child)
            case "additionalItems", _:
                if isinstance(schema.get("items"), list):
                    made["items"] = self._schema(child)
            case "unevaluatedItems", _:
                self._unevaluated(node, made, child, "items")
            case "minItems" | "maxItems", value:
                made[keyword] = keywords.count(value)
            case "uniqueItems", value:
                if value and made.get("maxItems", 2) > 1:
                    raise Unenforceable("a grammar cannot compare items")
            case "contains", _ if schema.get("minContains") != 0 or "maxContains" in schema:
                raise Unenforceable("a grammar cannot count matching items")

    def _object(self, node: Node, made: Schema, keyword: str) -> None:
        child = node.child(keyword)
        match keyword:
            case "properties":
                made[keyword] = {name: self._schema(each) for name, each in child.members().items()}
            case "required":
                if not all(isinstance(each.value, str) for each in child.items()):
                    raise Unenforceable("it is not a list of names")
                made[keyword] = child.value
            case "patternProperties":
                self._pattern_properties(made, child)
            case "additionalProperties":
                # Without a pattern that was given up on, this would claim that pattern's names.
                if "patternProperties" in made or not node.value.get("patternProperties"):
                    made[keyword] = self._schema(child)
            case "unevaluatedProperties":
                self._unevaluated(node, made, child, "additionalProperties")
            case "propertyNames":
                keywords.limit_names(self._document, made, child)
            case "minProperties" | "maxProperties":
                keywords.limit_count(made, keyword, keywords.count(child.value))
            case _:
                keywords.check_dependencies(made, child)

    def _pattern_properties(self, made: Schema, node: Node) -> None:
        by_pattern = {}
        for name, each in node.members().items():
            self._document.spend(len(name))
            pattern, *more = rust_patterns(name)
            if more:
                raise Unenforceable("it looks ahead")
            by_pattern[pattern] = self._schema(each)
        if len(by_pattern) > 1 and not self._exact:  # llguidance refuses patterns that overlap
            by_pattern = {"|".join(by_pattern): {"anyOf": list(by_pattern.values())}}
        if by_pattern:
            made["patternProperties"] = by_pattern

    def _unevaluated(self, node: Node, made: Schema, child: Node, same_as: str) -> None:
        if same_as in made or _allows_all(child.value):
            return
        if node.value.keys() & {*_IN_PLACE, "if", "contains", "dependentSchemas"}:
            raise Unenforceable("it depends on which other schemas a value fits")
        made[same_as] = self._schema(child)


def _add(made: Schema, keyword: str, value: Any) -> None:
    if keyword in made:
        made.setdefault("allOf", []).append({keyword: value})
    else:
        made[keyword] = value


def _allows_all(schema: Any) -> bool:
    return schema is True or (
        isinstance(schema, dict) and schema.keys() <= {"title", "description"}
    )


def _is_decimal_text(schema: Any) -> bool:
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith(PYDANTIC_DECIMAL)
