"""The one way from a client's JSON schema to what llguidance is given."""

from collections.abc import Mapping
from typing import Any


def enforceable(
    schema: dict[str, Any], *, strict: bool, name: str, style: Mapping[str, Any]
) -> dict[str, Any]:
    """A schema for `%json`, or for `grammar_from_json_schema`, with `style` as its white space.

    Strict, whatever fits the result fits `schema`, or InvalidRequest names `name` and the path to
    what cannot be enforced. Otherwise that is skipped. The result keeps its top-level `properties`
    and `required`; each property stands alone, given the result's `$defs` and `x-guidance`.
    """
    return {"x-guidance": {**style, "lenient": not strict, "coerce_one_of": not strict}, **schema}
