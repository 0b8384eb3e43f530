"""The one way from a client's JSON schema to what llguidance is given."""

import json
from collections.abc import Mapping
from typing import Any

from paceline.router.core.errors import InvalidRequest
from paceline.router.formats.schemas.document import Document, TooMuchWork
from paceline.router.formats.schemas.rewriter import Rewriter

MAX_SCHEMA_CHARACTERS = 1 << 18
_LONGEST_RESULT = 1 << 21
_WORK_PER_CHARACTER = 4
# With \u, a reply could spell a declared property's name another way, and give it any value.
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}


def enforceable(
    schema: dict[str, Any], *, strict: bool, name: str, style: Mapping[str, Any]
) -> dict[str, Any]:
    """A schema for `%json`, or for `grammar_from_json_schema`, with `style` as its white space.

    Strict, whatever fits the result fits `schema`, or InvalidRequest names `name` and the path to
    what cannot be enforced. Otherwise that is skipped. The result keeps its top-level `properties`
    and `required`; each property stands alone, given the result's `$defs` and `x-guidance`.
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
        made = Rewriter(Document(schema, _WORK_PER_CHARACTER * len(text)), give_up, strict).whole()
    except TooMuchWork:
        raise InvalidRequest(f"{name} has too many combinations of unions", name) from None
    if len(json.dumps(made)) > _LONGEST_RESULT:
        raise InvalidRequest(f"{name} expands to over {_LONGEST_RESULT} characters", name)
    escapes = {} if "\\u00" in text else _ESCAPES  # it may need them for a control character
    return {"x-guidance": {**style, **escapes, "lenient": not strict, **own}, **made}
