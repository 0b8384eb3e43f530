"""What makes a batch give the same results when it is repeated or continued.

What a batch's results depend on, so that a run goes on only as it began.

Seeds for the lines that have none, so that a run can be repeated or continued.

One date for a batch's chats, however many days it takes.

It goes in each request, as --template-date would change the fingerprint.
"""

import hashlib
import json
import os
from datetime import date
from hashlib import sha256
from pathlib import Path
from typing import Any

from paceline.cluster.cli.batch.lines import CHAT, COMPLETE, SAMPLED_ROUTES, TURN_ROUTES, Line
from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import Launch, Model
from paceline.router.frontend.formats.template import ChatTemplate
from paceline.router.frontend.input.sampling import MAX_PROMPTS
from paceline.router.request import SEED_BITS

# The last release whose output could not be continued from the one before. The model's digest
# has the version of the arithmetic.
_FORMAT = "0.2.0"


def batch_identity(rank: Launch, settings: Settings) -> str:
    """Changes with whatever can change a result, and not with ranks, drafts or other speed-ups."""
    model = rank.model
    # Not the fitted pool, which follows the free memory.
    context = min(rank.limits.max_model_len, settings.kv_cache_tokens or rank.limits.max_model_len)
    names = model.name, *model.other_names
    facts = _FORMAT, rank.rank.gpu.name, context, model.digest, names, settings.seed
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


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


_DATE, _ARGUMENTS = "template_date", "chat_template_kwargs"
_CHAT_ROUTES = CHAT, *TURN_ROUTES, "/v1/messages/count_tokens"
_MAYBE_CHAT_ROUTES = "/tokenize", "/v1/verify"


def servers_date(model: Model) -> str | None:
    """The one that the flags have pinned."""
    pinned: str | None = json.loads(model.template_kwargs or "{}").get(_DATE)
    return pinned


def takes_today(model: Model) -> bool:
    return not servers_date(model) and ChatTemplate(Path(model.folder)).reads_date


def day_written(file: int) -> str:
    return date.fromtimestamp(os.fstat(file).st_mtime).isoformat()


def needs_date(line: Line) -> bool:
    """Whether it is a chat with no date of its own."""
    body = line.body
    is_chat = line.url in _CHAT_ROUTES or (line.url in _MAYBE_CHAT_ROUTES and body.get("messages"))
    if not (is_chat and isinstance(arguments := body.get(_ARGUMENTS) or {}, dict)):
        return False
    return not body.get(_DATE) and arguments.get(_DATE) is None


def dated(line: Line, day: str) -> Line:
    if needs_date(line):
        line.body[_ARGUMENTS] = (line.body.get(_ARGUMENTS) or {}) | {_DATE: day}
        line.template_date = day
    return line


def batch_date_in(line: Line, result: dict[str, Any]) -> str:
    """Empty unless the line took the batch's date."""
    reply = (result.get("response") or {}).get("body") or {}
    return str(reply.get(_DATE, "")) if needs_date(line) else ""
