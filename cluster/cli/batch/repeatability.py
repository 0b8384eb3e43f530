"""Makes a batch give the same results when it is repeated or continued.

A run goes on only under the identity that it began with. Lines with no seed get one from their
content. Chats share one date, however many days the batch takes; it goes in each request, as
--template-date would change the fingerprint.
"""

import json
import os
from dataclasses import replace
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
_DATE, _ARGUMENTS = "template_date", "chat_template_kwargs"
_CHAT_ROUTES = CHAT, *TURN_ROUTES, "/v1/messages/count_tokens"
_MAYBE_CHAT_ROUTES = "/tokenize", "/v1/verify"


def batch_identity(rank: Launch, settings: Settings) -> str:
    """Changes with whatever can change a result, and not with ranks, drafts or other speed-ups."""
    model = rank.model
    # Not the fitted pool, which follows the free memory.
    context = min(rank.limits.max_model_len, settings.kv_cache_tokens or rank.limits.max_model_len)
    names = model.name, *model.other_names
    facts = _FORMAT, rank.rank.gpu.name, context, model.digest, names, settings.seed
    return sha256(repr(facts).encode()).hexdigest()[:12]


def prompts_of(body: dict[str, Any]) -> list[Any]:
    """Returns the prompts of a completion, which may give one or a list."""
    given = body.get("prompt")
    return given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]


def seeded(line: Line, run_seed: int | None) -> Line:
    """Seeds a line from its content and not its place, so that a file can be split or sorted."""
    body = line.body
    if line.url not in SAMPLED_ROUTES or body.get("seed") is not None or body.get("prompt_seeds"):
        return line
    first = _hashed([run_seed or 0, line.custom_id, line.url, body | {"seed": None}])
    if line.url == COMPLETE and 1 < (count := len(prompts_of(body))) <= MAX_PROMPTS:
        seeds = [first, *(_hashed([first, index]) for index in range(1, count))]
        return replace(line, body=body | {"prompt_seeds": seeds})
    return replace(line, body=body | {"seed": first})


def _hashed(content: list[Any]) -> int:
    digest = sha256(json.dumps(content, sort_keys=True).encode()).digest()
    return int.from_bytes(digest) % (1 << SEED_BITS)


def servers_date(model: Model) -> str | None:
    """Returns the date that the flags have pinned, if any."""
    pinned: str | None = json.loads(model.template_kwargs or "{}").get(_DATE)
    return pinned


def takes_today(model: Model) -> bool:
    """Says whether the model's chats would differ from one day to the next."""
    return not servers_date(model) and ChatTemplate(Path(model.folder)).reads_date


def day_written(file: int) -> str:
    return date.fromtimestamp(os.fstat(file).st_mtime).isoformat()


def needs_date(line: Line) -> bool:
    """Says whether the line is a chat with no date of its own."""
    body = line.body
    is_chat = line.url in _CHAT_ROUTES or (line.url in _MAYBE_CHAT_ROUTES and body.get("messages"))
    if not (is_chat and isinstance(arguments := body.get(_ARGUMENTS) or {}, dict)):
        return False
    return not body.get(_DATE) and arguments.get(_DATE) is None


def dated(line: Line, day: str) -> Line:
    """Gives the day to a chat that has no date of its own."""
    if not needs_date(line):
        return line
    arguments = (line.body.get(_ARGUMENTS) or {}) | {_DATE: day}
    return replace(line, body=line.body | {_ARGUMENTS: arguments}, template_date=day)


def batch_date_in(line: Line, result: dict[str, Any]) -> str:
    """Returns the date in a result, if its line took the batch's."""
    reply = (result.get("response") or {}).get("body") or {}
    return str(reply.get(_DATE, "")) if needs_date(line) else ""
