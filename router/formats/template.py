"""A model's chat template, and the date that it takes for today."""

from datetime import date
from pathlib import Path
from typing import Any

import jinja2

from paceline.proto.model.files import read_json, read_text, special_token_texts
from paceline.proto.system.errors import StartupError
from paceline.router.core.errors import InvalidRequest, RequestError
from paceline.router.formats.template_sandbox import compile_template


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
        try:
            source = self.source = _read_source(folder) or ""
            self._template = (
                compile_template(source, special_token_texts(folder)) if source else None
            )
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
        defaults["strftime_now"] = (pinned_date(arguments or {}) or date.today()).strftime
        try:
            return self._template.render({**defaults, **(arguments or {}), "messages": messages})
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequest(f"the chat template refused the messages: {error}") from None
