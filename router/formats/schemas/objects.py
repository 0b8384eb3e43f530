"""Rewrites the keywords for objects that llguidance lacks in terms of those that it has."""

from typing import Any

from paceline.router.formats.schemas.document import Document, Node, Unenforceable
from paceline.router.formats.schemas.patterns import rust_patterns
from paceline.router.formats.schemas.scalars import FORMAT_PATTERNS, count

Schema = dict[str, Any]

_MOST_REFERENCES = 16
_NOT_FOR_NAMES = {"anyOf", "allOf", "oneOf", "not", "if", "$ref"}
_SAYS_SOMETHING = {*_NOT_FOR_NAMES, "const", "enum", "pattern", "minLength", "maxLength"}


def limit_names(document: Document, made: Schema, names: Node) -> None:
    """`propertyNames`, if that lists the names or gives them one pattern."""
    for _ in range(_MOST_REFERENCES):
        if isinstance(names.value, dict) and names.value.keys() & _SAYS_SOMETHING == {"$ref"}:
            names = document.target(names)
    rules = {"enum": []} if names.value is False else {} if names.value is True else names.value
    if not isinstance(rules, dict) or rules.keys() & _NOT_FOR_NAMES:
        raise Unenforceable("it is more than a list of names or a pattern")
    listed = [rules["const"]] if "const" in rules else rules.get("enum")
    if "string" not in str(rules.get("type", "string")):
        listed = []
    document.spend(len(str(rules.get("pattern"))))
    patterns = _name_patterns(rules)
    if listed is None and not patterns:
        return
    others, declared = made.get("additionalProperties", True), made.get("properties", {})
    if "patternProperties" in made or len(patterns) + (listed is not None) > 1:
        raise Unenforceable("it is one of several rules for the names")
    if isinstance(listed, list):
        document.spend(len(listed) * len(str(others)) // 16)
        made["properties"] = {n: declared.get(n, others) for n in listed if isinstance(n, str)}
    elif declared or made.get("required") or not patterns:
        raise Unenforceable("it is a pattern for names that are also listed")
    else:
        made["patternProperties"] = {patterns[0]: others}
    made["additionalProperties"] = False


def _name_patterns(rules: Schema) -> list[str]:
    patterns = []
    if pattern := rules.get("pattern") or FORMAT_PATTERNS.get(str(rules.get("format"))):
        patterns += rust_patterns(str(pattern))
    if rules.get("minLength") or "maxLength" in rules:
        most = count(rules["maxLength"]) if "maxLength" in rules else ""
        patterns.append(f"^(?s:.){{{count(rules.get('minLength', 0))},{most}}}$")
    return patterns


def limit_count(made: Schema, keyword: str, value: int) -> None:
    """`minProperties` or `maxProperties`."""
    required = set(made.get("required", ()))
    optional = made.get("properties", {}).keys() - required
    closed = made.get("additionalProperties") is False and "patternProperties" not in made
    spare = value - len(required)
    if keyword == "minProperties":
        if spare <= 0:
            return
        if spare > 1 and not closed:
            raise Unenforceable("a grammar cannot keep a name from being repeated")
    elif closed and spare >= len(optional):
        return
    if optional and not (closed and spare == 1):
        raise Unenforceable("it counts optional properties")
    made[keyword] = value


def check_dependencies(made: Schema, dependencies: Node) -> None:
    """Passes those that ask only for what is required anyway."""
    required = set(made.get("required", ()))
    for needs in (each.value for each in dependencies.members().values()):
        if not (
            set(map(str, needs)) <= required if isinstance(needs, list) else needs in (True, {})
        ):
            raise Unenforceable("one property depends on another")
