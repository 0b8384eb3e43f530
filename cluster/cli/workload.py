"""The prompts that `paceline bench` sends."""

import random
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from paceline.cluster.cli.text_input import BadInput, read_text
from paceline.cluster.client import Prompt

# Each is one token after a space, in the usual vocabularies.
_WORDS = (
    "the of and to in is that for it with as was on be by at this have from or one had not but "
    "what all were when we there can an your which their said if do will each about how up out "
    "them then she many some so these would other into has more her two like him see time could"
)


class _Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str


class _Line(BaseModel):
    messages: list[_Message] | None = Field(None, min_length=1)
    prompt: str | list[Annotated[int, Field(ge=0, lt=2**32)]] | None = None


def read_workload(path: Path) -> list[Prompt]:
    """JSON lines, each with `messages`, or with a `prompt` of text or token ids."""
    # Not splitlines, which also splits at characters that JSON strings may hold.
    lines = read_text(path).split("\n")
    prompts = [
        _parse(line, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise BadInput(f"{path} holds no prompts")
    return prompts


def _parse(text: str, where: str) -> Prompt:
    try:
        line = _Line.model_validate_json(text)
    except ValidationError as error:
        cause = error.errors()[-1]
        field = ".".join(str(part) for part in cause["loc"] if "[" not in str(part))
        raise BadInput(": ".join(filter(None, [where, field, cause["msg"]]))) from None
    if line.messages:
        return [message.model_dump() for message in line.messages]
    if not line.prompt:
        raise BadInput(f'{where}: expected "messages" or "prompt"')
    return line.prompt


def random_prompts(count: int, tokens: int, vocab_size: int) -> list[Prompt]:
    """Unseeded, so that a second run does not find them in the prefix cache."""
    return [random.choices(range(vocab_size), k=tokens) for _ in range(count)]


def random_texts(count: int, words: int) -> list[Prompt]:
    """For a server whose vocabulary is unknown."""
    choices = _WORDS.split()
    return [" ".join(random.choices(choices, k=words)) for _ in range(count)]
