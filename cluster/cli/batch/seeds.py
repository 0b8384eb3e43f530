"""Seeds for the lines that have none, so that a run can be repeated or continued."""

import json
from hashlib import sha256
from typing import Any

from paceline.cluster.cli.batch.lines import COMPLETE, SAMPLED_ROUTES, Line
from paceline.router.api.openai.bodies import MAX_PROMPTS
from paceline.router.core.request import SEED_BITS


def prompts_of(body: dict[str, Any]) -> list[Any]:
    """A completion's, which may give one or a list."""
    given = body.get("prompt")
    return given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]


def seeded(line: Line, run_seed: int | None) -> Line:
    """From its content and not its place, so that a file can be split or sorted."""
    body = line.body
    if line.url not in SAMPLED_ROUTES or body.get("seed") is not None or body.get("prompt_seeds"):
        return line
    first = _hashed([run_seed or 0, line.custom_id, line.url, body | {"seed": None}])
    if line.url == COMPLETE and 1 < (count := len(prompts_of(body))) <= MAX_PROMPTS:
        body["prompt_seeds"] = [first, *(_hashed([first, index]) for index in range(1, count))]
    else:
        body["seed"] = first
    return line


def _hashed(content: list[Any]) -> int:
    digest = sha256(json.dumps(content, sort_keys=True).encode()).digest()
    return int.from_bytes(digest) % (1 << SEED_BITS)
