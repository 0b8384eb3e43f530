"""The options that several commands share, and the settings and connections that they come to."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer
from pydantic import ValidationError

from paceline.cluster.cli.startup import own_cluster
from paceline.cluster.cli.text_input import BadInput, read_authorities, read_text
from paceline.cluster.client import Client, Options
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import (
    LAYOUT_FIELDS,
    OTHER_VARIABLES,
    SECRETS,
    DeviceKind,
    Quantization,
    Settings,
)
from paceline.cluster.planning.vllm.table import SHORT, is_switch
from paceline.cluster.planning.vllm.translation import flag_of, refusals_in
from paceline.cluster.supervisor.logs import start_logging
from paceline.common.errors import StartupError

if TYPE_CHECKING:
    from paceline.cluster.embedded.client import OwnClient
    from paceline.cluster.embedded.cluster import OwnCluster

AnyClient: TypeAlias = "Client | OwnClient"
MAX_UINT32 = 2**32 - 1
_Command = Callable[..., None]
_METAVARS: dict[type, str] = {dict: "JSON", tuple: "LIST"}


def variables_of(name: str) -> list[str]:
    """Returns the environment variables of a setting. The first that is set counts."""
    own = f"PACELINE_{name.upper()}"
    return [own, OTHER_VARIABLES[name]] if name in OTHER_VARIABLES else [own]


def _refuse_a_url(address: str) -> str:
    if address.lower().startswith(("http://", "https://")):
        raise BadInput(f"--address {address} is a URL; give the server's gRPC port, as HOST:PORT")
    return address


def _first_key(keys: str | None) -> str | None:
    """A server's variable may hold several, and any of them will do."""
    try:
        return Settings.model_validate({"api_key": keys}).api_key[0] if keys else None
    except ValidationError:
        raise BadInput("--api-key, or its variable, must hold keys, one on each line") from None


Address = Annotated[
    str,
    typer.Option(metavar="HOST:PORT", help="A running server's gRPC port.", callback=_refuse_a_url),
]
ApiKey = Annotated[
    str | None,
    typer.Option(envvar=variables_of("api_key"), callback=_first_key, help="The server's key."),
]
TlsCa = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="Use TLS, and trust this PEM certificate."),
]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
TopP = Annotated[float | None, typer.Option(help="Sample from this share of the probability.")]
JsonSchema = Annotated[Path | None, typer.Option(help="A file with a schema for the reply.")]
Seed = Annotated[
    int | None, typer.Option(min=-(2**63), max=2**63 - 1, help="Default: a random one.")
]
MaxTokens = Annotated[
    int | None, typer.Option(min=1, max=MAX_UINT32, help="Default: as many as fit.")
]
OwnModel = Annotated[
    str | None, typer.Option(help="Start a cluster on this model instead of using --address.")
]
OwnRanks = Annotated[str | None, typer.Option(help="With --model: rank processes, or numa.")]
OwnQuantization = Annotated[Quantization, typer.Option(help="With --model.")]
DeviceChoice = Annotated[DeviceKind, typer.Option(help="With --model.", envvar="PACELINE_DEVICE")]


def with_settings_flags(*names: str) -> Callable[[_Command], _Command]:
    """Replaces a command's **flags by one option for each of these fields."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        command.__signature__ = signature.replace(parameters=[*own, *map(_flag, names)])  # type: ignore[attr-defined]
        return command

    return decorate


def _flag(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    metavar = _METAVARS.get(type(field.default))
    option = typer.Option(
        None if metavar else field.default,
        *_spellings(name),
        help=field.description,
        envvar=variables_of(name),
        metavar=metavar,
        show_default=not metavar,
        hidden=not field.description,
    )
    # Typer takes no union or mapping, so Settings reads those.
    kind = str | None if metavar or name in ("ranks", *SECRETS) else field.annotation
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=option)


def _spellings(name: str) -> list[str]:
    """Returns none if Typer's own will do. The layout's flags have vLLM's short ones too."""
    if name not in LAYOUT_FIELDS:
        return []
    negative = f"/{flag_of(f'no_{name}')}" if is_switch(name) else ""
    return [flag_of(name) + negative, *(f"-{each}" for each in SHORT if SHORT[each] == name)]


def read_settings(**flags: Any) -> Settings:
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        field, refusal = next(iter(refusals_in(error, flags).items()))
        raise StartupError(f"{flag_of(field)}{refusal.shown_value}: {refusal.cause}") from None


def sampling(temperature: float, top_p: float | None, json_schema: Path | None) -> Options:
    schema = read_text(json_schema) if json_schema else None
    return Options(temperature=temperature, top_p=top_p, json_schema=schema)


@contextmanager
def quiet_cluster(model: str, **flags: Any) -> Iterator["OwnCluster"]:
    """Runs a cluster of this command's own, which logs only warnings."""
    settings = read_settings(**flags, log_level="warning")
    start_logging("supervisor", settings.logging)
    with own_cluster(plan_launches(model, settings), settings) as cluster:
        yield cluster


@contextmanager
def connected(
    address: str, api_key: str | None, tls_ca: Path | None, model: str | None, **flags: Any
) -> Iterator[AnyClient]:
    """Connects to `address`, or with a `model` to a cluster of its own that has these `flags`."""
    if not model:
        with Client(address, api_key=api_key, tls=read_authorities(tls_ca)) as client:
            yield client
        return
    with quiet_cluster(model, **flags) as cluster:
        yield cluster.client()
