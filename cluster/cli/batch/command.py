import asyncio
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from tqdm import tqdm

from paceline.cluster.cli.batch.files import opened_input, opened_output
from paceline.cluster.cli.batch.identity import batch_identity
from paceline.cluster.cli.batch.lines import read_lines
from paceline.cluster.cli.batch.sending import send_all
from paceline.cluster.cli.http_connections import allow_many_sockets
from paceline.cluster.cli.options import read_settings
from paceline.cluster.cli.settings_flags import with_settings_flags
from paceline.cluster.cli.startup import console, own_cluster
from paceline.cluster.cli.text_input import BadInput
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import ENGINE_FIELDS, LogLevel
from paceline.cluster.supervisor.children import ClusterFailed
from paceline.cluster.supervisor.logs import start_logging

_SECONDS_BETWEEN_LOGGED_BARS = 10


def _local(path: str) -> str:
    if "://" in path:
        raise BadInput(f"{path} is a URL; run-batch takes files and pipes")
    if path == "-":
        raise BadInput("for a dash, give /dev/stdin or /dev/stdout")
    return path


@with_settings_flags(*ENGINE_FIELDS)
def run_batch(
    context: typer.Context,
    input_file: Annotated[
        str,
        typer.Option("--input-file", "-i", callback=_local, help="In OpenAI's batch format."),
    ],
    output_file: Annotated[
        str,
        typer.Option("--output-file", "-o", callback=_local, help="Continued, if it exists."),
    ],
    model: Annotated[str, typer.Option(help="A hub id, or a folder of safetensors.")],
    max_inflight: Annotated[
        int | None,
        typer.Option(min=1, max=2**14, help="Requests open at once. Default: twice what can run."),
    ] = None,
    **flags: Any,
) -> None:
    """Answer a file of requests, with no server. A run that was killed goes on where it stopped."""
    settings = read_settings(**flags)
    start_logging("supervisor", settings.logging)
    allow_many_sockets()
    with opened_input(Path(input_file)) as requests:
        if not (total := sum(1 for _ in requests.lines())):
            raise BadInput(f"{input_file} holds no requests")
        with opened_output(Path(output_file)) as output:
            launches = plan_launches(model, settings)
            if (source := context.get_parameter_source("log_level")) and source.name == "DEFAULT":
                launches[0].logging.level = LogLevel.WARNING  # or requests would bury the bar
            fingerprint = batch_identity(launches[-1], settings)
            lines = read_lines(requests.lines(), fingerprint, settings.seed)
            first, kept = output.skip_finished(lines), output.lines
            if first:
                with own_cluster(launches, settings) as cluster, _bar(total, kept) as bar:

                    def write(result: bytes) -> None:
                        output.append(result)
                        bar.update()

                    address, most = cluster.serving.http_address, max_inflight or cluster.most_open
                    try:
                        asyncio.run(send_all(address, chain([first], lines), most, write))
                    except httpx.TransportError as error:
                        cluster.raise_if_failed()
                        raise ClusterFailed(f"lost the router: {error!r}") from None
    earlier = f"; {kept} were there already" * bool(kept)
    console.print(f"{output_file}: {output.lines} lines, {output.errors} with an error{earlier}")


def _bar(total: int, done: int) -> "tqdm[Any]":
    seconds = 0.1 if console.is_terminal else _SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(total=total, initial=done, unit="line", mininterval=seconds, dynamic_ncols=True)
