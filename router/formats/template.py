"""Chat templates, rendered in a sandbox with the conventions that transformers set for them."""

import json
from datetime import date, datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paceline.proto.model.files import read_json, read_text, special_token_texts
from paceline.proto.system.errors import StartupError
from paceline.router.core.errors import InvalidRequest


class _GenerationTag(Extension):
    """Marks the assistant's text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _read_source(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    source = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}.get("default")
    return source


def pinned_date(arguments: dict[str, Any]) -> date | None:
    """The day that a template is to take for today."""
    try:
        given = arguments.get("template_date")
        return None if given is None else date.fromisoformat(given)
    except (ValueError, TypeError):
        raise InvalidRequest(
            "template_date must be a day, as YYYY-MM-DD", "template_date"
        ) from None


class ChatTemplate:
    """The model's own program from messages to a prompt's text."""

    def __init__(self, folder: Path) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            special_token_texts(folder),
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            source = self.source = _read_source(folder) or ""
            self._template = sandbox.from_string(source) if source else None
        except (jinja2.TemplateError, LookupError, TypeError) as error:
            raise StartupError(f"cannot use the chat template: {error}") from None

    @property
    def reads_date(self) -> bool:
        return "strftime_now" in self.source

    def render(
        self, messages: list[dict[str, Any]], arguments: dict[str, Any] | None = None
    ) -> str:
        if self._template is None:
            raise InvalidRequest("this model has no chat template; send text or token ids")
        defaults: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        if pinned := pinned_date(arguments or {}):
            defaults["strftime_now"] = pinned.strftime
        try:
            return self._template.render({**defaults, **(arguments or {}), "messages": messages})
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequest(f"the chat template refused the messages: {error}") from None
