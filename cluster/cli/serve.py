import inspect
import logging
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from paceline.cluster.cli.options import (
    read_settings,
)
from paceline.cluster.cli.startup import make_node, wait_until_serving
from paceline.cluster.planning.settings import OTHER_VARIABLES, LogFormat, Settings
from paceline.cluster.supervisor.children import ClusterFailed
from paceline.proto.system.errors import StartupError


def _variables(name: str) -> str | list[str]:
    own = f"PACELINE_{name.upper()}"
    return [own, OTHER_VARIABLES[name]] if name in OTHER_VARIABLES else own


def _with_settings_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's **flags by one option for each field of Settings."""
    signature = inspect.signature(command)
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            annotation=field.annotation,
            default=typer.Option(
                field.default,
                help=field.description,
                envvar=_variables(name),
            ),
        )
        for name, field in Settings.model_fields.items()
    ]
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    command.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
    return command


@_with_settings_flags
def serve(
    model: Annotated[str, typer.Argument(help="A hub id, or a folder of safetensors.")],
    **flags: Any,
) -> None:
    """Start a cluster, or one node of it, and serve until interrupted. SIGTERM drains it."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    settings = read_settings(**flags)
    try:
        with make_node(model, settings) as node:
            signal.signal(signal.SIGTERM, lambda *_: node.drain())
            if up := wait_until_serving(node, settings):
                print(f"ready: gRPC on {up.grpc_address}, HTTP on {up.http_address}", flush=True)
            node.wait()
    except (StartupError, ClusterFailed) as error:
        if settings.log_format is LogFormat.TEXT:
            raise
        logging.error(error)
        raise typer.Exit(1) from None
