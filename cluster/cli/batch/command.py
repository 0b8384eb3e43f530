"""`paceline run-batch`, which gives a file's lines to the HTTP APIs and writes the results."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm import tqdm

from paceline.cluster.cli.batch.files import OtherSettings, Output, opened_input, opened_output
from paceline.cluster.cli.batch.lines import Line, encoded, read_lines
from paceline.cluster.cli.batch.repeatability import batch_identity, dated, seeded, takes_today
from paceline.cluster.cli.http_connections import Post, patiently
from paceline.cluster.cli.options import read_settings, with_settings_flags
from paceline.cluster.cli.startup import console, own_cluster
from paceline.cluster.cli.text_input import BadInput
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import ENGINE_FIELDS, LogFormat, LogLevel, Settings
from paceline.cluster.supervisor.logs import start_logging
from paceline.proto.control_pb2 import Launch

logger = logging.getLogger(__name__)

# Lines may get so many times --max-inflight ahead of one that is slow, and wait in memory.
_LEAD = 8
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
    with opened_input(Path(input_file)) as requests:
        total = requests.count_lines()
        with opened_output(Path(output_file)) as output:
            router, *ranks = launches = plan_launches(model, settings)
            if (source := context.get_parameter_source("log_level")) and source.name == "DEFAULT":
                router.logging.level = LogLevel.WARNING  # Its lines would bury the bar.
            lines = read_lines(requests.lines(), batch_identity(ranks[-1], settings))
            with _naming_the_remedy(output_file, model, settings):
                first, kept = output.skip_finished(lines), output.lines
            if first:
                with _saying_how_to_go_on(output, total):
                    _answer(chain([first], lines), output, total, launches, settings, max_inflight)
    earlier = f"; {kept} were there already" if kept else ""
    console.print(f"{output_file}: {output.lines} lines, {output.errors} with an error{earlier}")


def _answer(
    lines: Iterator[Line],
    output: Output,
    total: int,
    launches: Sequence[Launch],
    settings: Settings,
    max_inflight: int | None,
) -> None:
    day = output.date or date.today().isoformat()
    with own_cluster(launches, settings) as cluster:
        lines = (seeded(line, settings.seed) for line in lines)
        if takes_today(launches[0].model):
            logger.info("one date for the batch", extra={"template_date": day})
            lines = (dated(line, day) for line in lines)
        with _bar(total, output.lines, settings) as bar:

            def write(result: bytes) -> None:
                output.append(result)
                bar.update()

            most = max_inflight or cluster.most_open
            cluster.thread.run(send_all(cluster.routes().post, lines, most, write))


@contextmanager
def _naming_the_remedy(output_file: str, model: str, settings: Settings) -> Iterator[None]:
    """Says so if an output can be continued without the checkpoint's sampling defaults."""
    try:
        yield
    except OtherSettings as error:
        bare = settings.model_copy(update={"generation_config": "none"})
        if batch_identity(plan_launches(model, bare)[-1], bare) != error.fingerprint:
            raise
        raise BadInput(
            f"{output_file} was begun without the checkpoint's sampling defaults; "
            "add --generation-config none to go on with it"
        ) from None


@contextmanager
def _saying_how_to_go_on(output: Output, total: int) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        advice = "; run the same command again to go on" if output.keeps_lines else ""
        console.print(f"stopped after {output.lines} of {total} lines{advice}")
        raise


def _bar(total: int, done: int, settings: Settings) -> "tqdm[Any]":
    seconds = 0.1 if console.is_terminal else _SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(
        total=total,
        initial=done,
        unit="line",
        mininterval=seconds,
        dynamic_ncols=True,
        disable=settings.log_format is LogFormat.JSON,
    )


async def send_all(
    post: Post, lines: Iterable[Line], max_inflight: int, write: Callable[[bytes], None]
) -> None:
    """Sends many lines at once, and writes their results in the lines' order."""
    post, places = patiently(post), asyncio.Semaphore(max_inflight)
    unwritten: deque[asyncio.Task[bytes]] = deque()

    async def write_those_ended(*, at_least_one: bool) -> None:
        while unwritten and (at_least_one or unwritten[0].done()):
            write(await unwritten[0])
            unwritten.popleft()
            at_least_one = False

    try:
        for line in lines:
            await places.acquire()
            unwritten.append(task := asyncio.create_task(_result(post, line)))
            task.add_done_callback(lambda _: places.release())
            await write_those_ended(at_least_one=len(unwritten) >= _LEAD * max_inflight)
        while unwritten:
            await write_those_ended(at_least_one=True)
    finally:
        for task in unwritten:
            task.cancel()
        await asyncio.gather(*unwritten, return_exceptions=True)


async def _result(post: Post, line: Line) -> bytes:
    if line.refusal:
        return line.failed(line.refusal.code, str(line.refusal))
    reply = await post(line.url, encoded(line.body), {"x-request-id": line.id})
    if not reply.headers.get("content-type", "").startswith("application/json"):
        return line.failed("invalid_request", f"{line.url} does not give JSON", reply.status_code)
    if reply.is_success:
        return line.answered(reply.status_code, reply.json())
    error = reply.json()["error"]
    return line.failed(error.get("code") or error["type"], error["message"], reply.status_code)
