"""Makes a command's flags from the fields of Settings."""

import inspect
from collections.abc import Callable

import typer

from paceline.cluster.planning.settings import OTHER_VARIABLES, SECRETS, Settings

_Command = Callable[..., None]
_METAVARS: dict[type, str] = {dict: "JSON", tuple: "LIST"}


def with_settings_flags(*names: str) -> Callable[[_Command], _Command]:
    """Replaces a command's **flags by one option for each of these fields."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        command.__signature__ = signature.replace(parameters=[*own, *map(_flag, names)])  # type: ignore[attr-defined]
        return command

    return decorate


def variables_of(name: str) -> list[str]:
    """The first that is set counts."""
    own = f"PACELINE_{name.upper()}"
    return [own, OTHER_VARIABLES[name]] if name in OTHER_VARIABLES else [own]


def _flag(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    metavar = _METAVARS.get(type(field.default))
    option = typer.Option(
        None if metavar else field.default,
        help=field.description,
        envvar=variables_of(name),
        metavar=metavar,
        show_default=not metavar,
        hidden=not field.description,
    )
    # Typer takes no union or mapping, so Settings reads those.
    kind = str | None if metavar or name in ("ranks", *SECRETS) else field.annotation
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=option)
