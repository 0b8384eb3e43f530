"""Jinja as transformers sets it up for chat templates, but quicker and interruptible.

Invariant: a template gives the text that it gives under transformers.
"""

import json
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from paceline.router.core.slow_work import checkpoint

_OF_EVERY_DICT = frozenset(dir(dict))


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
