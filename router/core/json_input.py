"""JSON from clients: bodies, schemas, tools and template arguments."""

from typing import Any

import pydantic_core

from paceline.router.core.errors import InvalidRequest

MAX_NESTING = 64


def parse_json(name: str, data: str | bytes) -> Any:
    """Refuses NaN, broken Unicode and deep nesting, so that nothing later need fear them."""
    data = (data.encode() if isinstance(data, str) else data).removeprefix(b"\xef\xbb\xbf")
    try:
        value = pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}", name) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return value
        level = [v for each in containers for v in (each.values() if type(each) is dict else each)]
    raise InvalidRequest(f"{name} is nested more than {MAX_NESTING} deep", name)


def parse_object(name: str, data: str | bytes) -> dict[str, Any]:
    if not isinstance(value := parse_json(name, data), dict):
        raise InvalidRequest(f"{name} must be a JSON object", name)
    return value
