"""Runs a model's chat template, in a sandbox that is transformers' but quicker and interruptible.

Invariant: a template gives the text that it gives under transformers.
"""

import json
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from paceline.common.errors import StartupError
from paceline.common.files import read_json, read_text, special_token_texts
from paceline.router.errors import InvalidRequest, RequestError
from paceline.router.frontend.off_loop import checkpoint

_OF_EVERY_DICT = frozenset(dir(dict))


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


def pinned_date(arguments: dict[str, Any]) -> date | None:
    """Returns the day that a template is to take for today, if the arguments name one."""
    try:
        given = arguments.get("template_date")
        return None if given is None else date.fromisoformat(given)
    except (ValueError, TypeError):
        raise InvalidRequest(
            "template_date must be a day, as YYYY-MM-DD", "template_date"
        ) from None


def compile_template(source: str, variables: dict[str, Any]) -> jinja2.Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters.update(tojson=_to_json, checkpoint=lambda _: checkpoint())
    sandbox.globals.update(variables, raise_exception=_raise_exception)
    program = sandbox.parse(source)
    for loop in list(program.find_all(nodes.For)):
        _leave_when_idle(loop)
        _add_checkpoint(loop)
    program.set_lineno(1).set_environment(sandbox)
    return sandbox.from_string(program)


def _read_source(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    source = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}.get("default")
    return source


class _GenerationTag(Extension):
    """Marks the assistant's text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A message's key and a namespace's variable are safe, and the usual checks are slow."""
        try:
            if type(obj) is dict and attribute not in _OF_EVERY_DICT:
                return obj[attribute]
            if type(obj) is Namespace and not attribute.startswith("_"):
                return getattr(obj, attribute)
        except (KeyError, AttributeError):
            return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _leave_when_idle(loop: nodes.For) -> None:
    """Templates for engines without `break` idle to a search's end, which takes quadratic time.

    If a flag outside the loop lets one iteration do nothing, it lets all the later ones too.
    """
    match loop:
        case nodes.For(body=[nodes.If() as branch], test=None, else_=[]):
            flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        case _:
            return
    varying = {"loop", *(each.name for each in _names_in(loop.target))}
    match flag:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in varying:
            if not branch.body:
                branch.body = [nodes.Break()]
            elif not (branch.elif_ or branch.else_):
                branch.else_ = [nodes.Break()]


def _names_in(target: nodes.Node) -> list[nodes.Name]:
    return [target] if isinstance(target, nodes.Name) else list(target.find_all(nodes.Name))


def _add_checkpoint(loop: nodes.For) -> None:
    """An iteration without a loop, a call or a filter is too short to be worth one."""
    costly = nodes.For, nodes.Call, nodes.Filter
    if any(isinstance(each, costly) or any(each.find_all(costly)) for each in loop.body):
        # Unlike a call, a filter skips the sandbox's checks. Its input keeps it from being folded.
        call = nodes.Filter(nodes.ContextReference(), "checkpoint", [], [], None, None)
        loop.body.insert(0, nodes.ExprStmt(call))
