"""Makes a command's flags from the fields of Settings."""

import inspect
from collections.abc import Callable

import typer

from paceline.cluster.planning.settings import OTHER_VARIABLES, Settings

_Command = Callable[..., None]
_READ_AS = {"ranks": str | None}  # typer takes no union, so Settings reads these


def with_settings_flags(*names: str) -> Callable[[_Command], _Command]:
    """Replaces a command's **flags by one option for each of these fields."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        command.__signature__ = signature.replace(parameters=[*own, *map(_flag, names)])  # type: ignore[attr-defined]
        return command

    return decorate


def _flag(name: str) -> inspect.Parameter:
    field, own = Settings.model_fields[name], f"PACELINE_{name.upper()}"
    variables = [own, OTHER_VARIABLES[name]] if name in OTHER_VARIABLES else own
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        annotation=_READ_AS.get(name, field.annotation),
        default=typer.Option(field.default, help=field.description, envvar=variables),
    )
