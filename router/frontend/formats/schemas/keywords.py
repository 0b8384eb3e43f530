"""Rewrites the keywords for strings, numbers and objects in terms of those that llguidance has."""

import math
from decimal import Decimal
from typing import Any

from paceline.router.frontend.formats.schemas.document import Document, Node, Unenforceable
from paceline.router.frontend.formats.schemas.patterns import rust_patterns

Schema = dict[str, Any]

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"
# llguidance's own dates and times allow any 29 February and any 60th second, which parsers refuse.
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for n in range(1, 9)
    },
}
BUILT_IN_FORMATS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri"}

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ENDS = (("exclusiveMinimum", "minimum", 1, max), ("exclusiveMaximum", "maximum", -1, min))
_LARGEST = 9.2e18  # llguidance writes out a bound's digits as a 64-bit integer
_LARGEST_NEAR_BOUND = 9e17  # it needs a digit to spare on the side that is open
_SMALLEST = 1e-40
_MOST_COUNT = (1 << 31) - 1
_MOST_REFERENCES = 16
_NOT_FOR_NAMES = {"anyOf", "allOf", "oneOf", "not", "if", "$ref"}
_SAYS_SOMETHING = {*_NOT_FOR_NAMES, "const", "enum", "pattern", "minLength", "maxLength"}


def _number(value: Any) -> int | float:
    if type(value) not in (int, float):
        raise Unenforceable("it is not a number")
    return value  # type: ignore[no-any-return]


def count(value: Any) -> int:
    if not 0 <= _number(value) < math.inf or value != int(value):
        raise Unenforceable("it is not a count")
    return min(int(value), _MOST_COUNT)


def bound(keyword: str, value: Any) -> float | int | bool:
    """Moves a bound inwards, where llguidance cannot write it or would round it outwards."""
    if isinstance(value, bool) and keyword.startswith("exclusive"):  # as draft 4 has it
        return value
    sign = 1 if keyword.lower().endswith("maximum") else -1
    upper = sign * _number(value)
    if upper < -_LARGEST_NEAR_BOUND:
        raise Unenforceable("it is too far from zero")
    if 0 < abs(upper) < _SMALLEST:
        upper = 0 if upper > 0 else -_SMALLEST
    upper = min(upper, _LARGEST)
    if float(upper) > upper:
        upper = math.nextafter(float(upper), -math.inf)
    return sign * upper


def close_narrow_range(made: dict[str, Any]) -> None:
    """Ends a range under 1 wide just inside an excluded whole number, which llguidance admits."""
    bounds = [value for key, value in made.items() if key in BOUNDS and type(value) is not bool]
    for exclusive, inclusive, inwards, tighter in _ENDS:
        end = made.get(inclusive) if made.get(exclusive) is True else made.get(exclusive)
        if end is None or end is False or end != int(end):
            continue
        if widths := [width for each in bounds if 0 < (width := (each - end) * inwards) < 1]:
            inside = end + inwards * max(
                10.0 ** (math.floor(math.log10(min(widths))) - 9), math.ulp(end)
            )
            made[inclusive] = tighter(inside, made.get(inclusive, inside))
            del made[exclusive]


def multiple(value: Any) -> float | int:
    if (
        not 1e-9 <= _number(value) < 1 << 32
        or len(Decimal(str(value)).normalize().as_tuple().digits) > 9
    ):
        raise Unenforceable("it is not above 0, or has more than nine digits")
    return _number(value)


def constant(value: Any) -> Any:
    """Refuses a number that a double cannot hold, as llguidance keeps numbers in those."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            constant(each)
    elif type(value) in (int, float) and (abs(value) > _LARGEST or float(value) != value):
        raise Unenforceable(f"{value!s:.40} has too many digits")
    return value


def limit_names(document: Document, made: Schema, names: Node) -> None:
    """Rewrites `propertyNames`, if that lists the names or gives them one pattern."""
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
    is_several = len(patterns) > 1 or (patterns and listed is not None)
    if "patternProperties" in made or is_several:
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
    """Rewrites `minProperties` or `maxProperties`."""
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
    """Refuses dependencies, unless they ask only for what is required anyway."""
    required = set(made.get("required", ()))
    for needs in (each.value for each in dependencies.members().values()):
        if not (
            set(map(str, needs)) <= required if isinstance(needs, list) else needs in (True, {})
        ):
            raise Unenforceable("one property depends on another")
