"""`paceline bench`, which loads Paceline over gRPC or any OpenAI server over HTTP."""

import asyncio
import dataclasses
import json
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import rich
import typer
from rich.table import Table

from paceline.cluster.cli.bench.exactness import Changes, count_changes
from paceline.cluster.cli.bench.load import (
    Summary,
    paceline_sender,
    random_prompts,
    random_texts,
    read_workload,
    run_load,
)
from paceline.cluster.cli.bench.openai_client import OpenAiServer, fields_of, is_chat
from paceline.cluster.cli.http_connections import (
    DEFAULT_URL,
    Connections,
    ServerError,
    allow_many_sockets,
    authorization,
    base_url,
)
from paceline.cluster.cli.options import (
    MAX_UINT32,
    Address,
    ApiKey,
    JsonSchema,
    TlsCa,
    TopP,
    sampling,
)
from paceline.cluster.cli.startup import console
from paceline.cluster.cli.text_input import BadInput, read_authorities
from paceline.cluster.client import DEFAULT_ADDRESS, AsyncClient, Prompt

_EXACTNESS_STREAMS = 16


def bench(
    address: Address = DEFAULT_ADDRESS,
    url: Annotated[
        str | None, typer.Option(help="Any OpenAI server, such as http://HOST:8000, instead.")
    ] = None,
    served_model_name: Annotated[
        str | None,
        typer.Option(
            "--served-model-name", "--model", help="With --url. Default: the first in /v1/models."
        ),
    ] = None,
    chat: Annotated[
        bool, typer.Option(help="With --url: send texts as a user's messages.")
    ] = False,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    workload: Annotated[
        Path | None,
        typer.Option(help='JSON lines with "messages" or "prompt". Default: random ones.'),
    ] = None,
    exactness: Annotated[
        bool,
        typer.Option(
            "--exactness",
            help="Time nothing: send seeded requests alone and under load, and count the replies "
            "that change. It uses --url, by default on this machine's port 8000.",
        ),
    ] = False,
    streams: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="Open requests. Default: 1; 16 for --exactness."),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="Default: the whole workload, or 4 for each stream."),
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, max=2**20, help="The length of each random prompt.")
    ] = 32,
    max_tokens: Annotated[int, typer.Option(min=1, max=MAX_UINT32, help="In each reply.")] = 64,
    ignore_eos: Annotated[bool, typer.Option(help="Make every reply --max-tokens long.")] = True,
    temperature: Annotated[
        float | None, typer.Option(help="Default: 0, which is greedy; 1 for --exactness.")
    ] = None,
    top_p: TopP = None,
    json_schema: JsonSchema = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Load a running server, and report its throughput and latency."""
    url = url or (DEFAULT_URL if exactness else None)
    if url and address != DEFAULT_ADDRESS:
        raise BadInput("give --address or --url, not both; --exactness needs --url")
    at_once = streams or (_EXACTNESS_STREAMS if exactness else 1)
    if exactness and at_once == 1:
        raise BadInput("--exactness needs a load, so --streams must be 2 or more")
    if not url and (served_model_name or chat):
        raise BadInput("--served-model-name and --chat go with --url")
    prompts, tls = read_workload(workload) if workload else [], read_authorities(tls_ca)
    count = requests or (max(len(prompts), at_once) if prompts else 4 * at_once)
    if temperature is None:
        temperature = 1.0 if exactness else 0.0
    options = sampling(temperature, top_p, json_schema)
    options.update({"max_tokens": max_tokens, "ignore_eos": ignore_eos})

    async def over_grpc() -> Summary:
        async with AsyncClient(address, api_key=api_key, tls=tls) as client:
            vocab_size = (await client.server_info()).vocab_size
            chosen = prompts or random_prompts(count, prompt_tokens, vocab_size)
            send = paceline_sender(client, options)
            return await run_load(send, list(islice(cycle(chosen), count)), at_once)

    async def over_http(url: str) -> Summary | Changes:
        chosen = prompts or random_texts(count, prompt_tokens)
        chosen = list(map(_as_chat, chosen)) if chat else chosen
        allow_many_sockets()
        async with Connections(base_url(url), authorization(api_key), tls) as connections:
            server = OpenAiServer(connections)
            fields = {"model": served_model_name or await server.first_model()}
            fields = await _accepted_fields(server, fields | fields_of(options), chosen[0])
            connections.reserve(min(at_once, count))
            chosen = list(islice(cycle(chosen), count))
            if exactness:
                return await count_changes(server, fields, chosen, at_once)
            return await run_load(server.sender(fields), chosen, at_once)

    figures = dataclasses.asdict(asyncio.run(over_http(url) if url else over_grpc()))
    if as_json:
        print(json.dumps(figures))
        return
    table = Table(show_header=False, box=None)
    table.add_column()
    table.add_column(justify="right")
    for name, value in figures.items():
        shown = f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
        table.add_row(name.replace("_", " "), shown)
    rich.print(table)


def _as_chat(prompt: Prompt) -> Prompt:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


async def _accepted_fields(
    server: OpenAiServer, fields: dict[str, Any], like: Prompt
) -> dict[str, Any]:
    """Tries the fields on a prompt of its own, so that none of the workload is cached."""
    trial = _as_chat("Hi") if is_chat(like) else "Hi"
    try:
        async for _ in server.chunks(trial, fields | {"max_tokens": 1}):
            pass
    except ServerError as error:
        if error.status not in (400, 422) or "ignore_eos" not in fields:
            raise
        standard = {name: value for name, value in fields.items() if name != "ignore_eos"}
        fields = await _accepted_fields(server, standard, like)
        console.print("warning: the server refuses ignore_eos, so replies may end early")
    return fields
