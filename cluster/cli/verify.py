import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from paceline.cluster.cli.batch.files import opened_input
from paceline.cluster.cli.http_connections import Connections
from paceline.cluster.cli.openai_server import DEFAULT_URL, ServerError, base_url, cause_of
from paceline.cluster.cli.options import ApiKey, TlsCa, quietly_serving
from paceline.cluster.cli.settings_flags import with_settings_flags
from paceline.cluster.cli.startup import console
from paceline.cluster.cli.text_input import BadInput, read_authorities
from paceline.cluster.planning.vllm.translation import flag_of
from paceline.proto.system.errors import in_one_line

_AT_ONCE = 16
_PAUSE_SECONDS = 0.2
_VERIFIED, _FAILED, _REFUSED = "verified", "failed", "refused"


@with_settings_flags(
    *("ranks", "device", "quantization", "revision", "served_model_name", "max_model_len"),
    *("hf_overrides", "chat_template", "default_chat_template_kwargs", "template_date"),
    *("generation_config", "override_generation_config", "logprobs_mode"),
)
def verify(
    context: typer.Context,
    file: Annotated[
        Path, typer.Argument(help="JSON lines: each a request, with its seed and token_ids.")
    ],
    url: Annotated[str, typer.Option(help="A running server's HTTP port.")] = DEFAULT_URL,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    model: Annotated[
        str | None, typer.Option(help="Start a cluster on this model, with the flags below.")
    ] = None,
    **flags: Any,
) -> None:
    """Say whether the model made each reply in FILE. Exits with 1 unless it made them all."""
    sources = {name: context.get_parameter_source(name) for name in flags}
    given = [flag_of(name) for name, each in sources.items() if each and each.name == "COMMANDLINE"]
    if given and not model:
        raise BadInput(f"{', '.join(given)} can only go with --model; a server has its own")
    with opened_input(file) as bodies, ExitStack() as stack:
        if not any(bodies.lines()):
            raise BadInput(f"{file} holds no requests")
        if model:
            serving = stack.enter_context(quietly_serving(model, **flags, speculate="off"))
            server, path = Connections(serving.http_address), "/v1/verify"
        else:
            key = {"authorization": f"Bearer {api_key}"} if api_key else {}
            server, path = Connections(base_url(url), key, read_authorities(tls_ca)), "verify"
        counts = asyncio.run(_check_all(server, path, bodies.lines()))
    console.print(", ".join(f"{counts[each]} {each}" for each in (_VERIFIED, _FAILED, _REFUSED)))
    raise typer.Exit(counts[_VERIFIED] != counts.total())


async def _check_all(server: Connections, path: str, bodies: Iterator[str]) -> Counter[str]:
    counts = Counter[str]()
    async with server:
        while some := list(islice(bodies, _AT_ONCE)):
            for verdict, detail in await asyncio.gather(*(_check(server, path, b) for b in some)):
                counts[verdict] += 1
                print(f"request {counts.total()}: {verdict}{detail}", flush=True)
    return counts


async def _check(server: Connections, path: str, body: str) -> tuple[str, str]:
    try:
        with server.borrow() as http:
            data = body.encode()
            while (reply := await http.post(path, content=data)).status_code == 429:
                await asyncio.sleep(_PAUSE_SECONDS)
    except UnicodeEncodeError:
        return _REFUSED, ": the line is not valid text"
    except httpx.HTTPError as error:
        raise ServerError(f"no answer from {server.url}: {in_one_line(error)}") from None
    if reply.status_code in (401, 503) or "json" not in reply.headers.get("content-type", ""):
        raise ServerError(f"{reply.url} answered {reply.status_code}: {cause_of(reply.content)}")
    if not reply.is_success:
        return _REFUSED, f": {cause_of(reply.content)}"
    found = reply.json()
    if found["verified"]:
        return _VERIFIED, f" by {found['system_fingerprint']}"
    return _FAILED, f": token {found['first_mismatch']} is not this model's, or is missing"
