import asyncio
import dataclasses
import json
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import typer
from rich import print as print_table
from rich.table import Table

from paceline.cluster.cli.load import Summary, paceline_sender, run_load
from paceline.cluster.cli.options import (
    MAX_UINT32,
    Address,
    ApiKey,
    JsonSchema,
    Temperature,
    TlsCa,
    TopP,
    sampling,
)
from paceline.cluster.cli.text_input import read_authorities
from paceline.cluster.cli.workload import random_prompts, read_workload
from paceline.cluster.client import (
    DEFAULT_ADDRESS,
    AsyncClient,
)


def bench(
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    workload: Annotated[
        Path | None,
        typer.Option(help='JSON lines with "messages" or "prompt". Default: random token ids.'),
    ] = None,
    streams: Annotated[int, typer.Option(min=1, max=4096, help="Requests open at once.")] = 1,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="Default: the whole workload, or 4 for each stream."),
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, max=2**20, help="The length of each random prompt.")
    ] = 32,
    max_tokens: Annotated[int, typer.Option(min=1, max=MAX_UINT32, help="In each reply.")] = 64,
    ignore_eos: Annotated[bool, typer.Option(help="Make every reply --max-tokens long.")] = True,
    temperature: Temperature = 0,
    top_p: TopP = None,
    json_schema: JsonSchema = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Load a running server, and report its throughput and latency."""
    prompts = read_workload(workload) if workload else []
    options = sampling(temperature, top_p, json_schema)
    options.update({"max_tokens": max_tokens, "ignore_eos": ignore_eos})

    async def measure() -> Summary:
        async with AsyncClient(address, api_key=api_key, tls=read_authorities(tls_ca)) as client:
            vocab_size = (await client.server_info()).vocab_size
            count = requests or (max(len(prompts), streams) if prompts else 4 * streams)
            chosen = prompts or random_prompts(count, prompt_tokens, vocab_size)
            send = paceline_sender(client, options)
            return await run_load(send, list(islice(cycle(chosen), count)), streams)

    figures = dataclasses.asdict(asyncio.run(measure()))
    if as_json:
        print(json.dumps(figures))
        return
    table = Table(show_header=False, box=None)
    table.add_column()
    table.add_column(justify="right")
    for name, value in figures.items():
        table.add_row(name.replace("_", " "), f"{value:,.{int(isinstance(value, float))}f}")
    print_table(table)
