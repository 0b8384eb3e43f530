import time
from typing import Annotated

import typer

from paceline.cluster.cli.options import (
    Address,
    ApiKey,
    DeviceChoice,
    JsonSchema,
    MaxTokens,
    OwnModel,
    OwnQuantization,
    OwnRanks,
    Seed,
    Temperature,
    TlsCa,
    TopP,
    connected,
    sampling,
)
from paceline.cluster.cli.startup import console
from paceline.cluster.cli.text_input import read_argument, valid_text
from paceline.cluster.client import (
    DEFAULT_ADDRESS,
    Client,
    Options,
    Prompt,
)
from paceline.cluster.planning.settings import DeviceKind, Quantization
from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH, GenerateResponse


def generate(
    prompt: Annotated[str, typer.Argument(help="The user's message; - reads standard input.")],
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    model: OwnModel = None,
    ranks: OwnRanks = None,
    device: DeviceChoice = DeviceKind.AUTO,
    quantization: OwnQuantization = Quantization.NONE,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat/--raw", help="Use the chat template, or continue the text.")
    ] = True,
    max_tokens: MaxTokens = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text.")] = None,
    temperature: Temperature = 0,
    top_p: TopP = None,
    seed: Seed = None,
    json_schema: JsonSchema = None,
) -> None:
    """Stream one reply, then print its speed."""
    text = read_argument(prompt, "the prompt")
    system = valid_text(system or "", "--system")
    stop = [valid_text(each, "--stop") for each in stop or ()]
    if system and not chat:
        raise typer.BadParameter("--system needs the chat template, which --raw skips")
    if not text:
        raise typer.BadParameter("the prompt is empty")
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})
    options = sampling(temperature, top_p, json_schema)
    options.update({"max_tokens": max_tokens, "stop": stop, "seed": seed})
    with connected(
        address, api_key, tls_ca, model, ranks=ranks, device=device, quantization=quantization
    ) as client:
        _print_reply(client, messages if chat else text, options)


def show_piece(piece: GenerateResponse) -> None:
    console.print(piece.choices[0].reasoning, style="dim", end="")
    print(piece.choices[0].text, end="", flush=True)


def _print_reply(client: Client, prompt: Prompt, options: Options) -> None:
    times, seeds = [time.perf_counter()], []
    for piece in client.stream(prompt, **options):
        seeds.append(piece.seed)
        times.append(time.perf_counter())
        show_piece(piece)
    print(flush=True)
    usage = piece.usage
    facts = [f"{usage.prompt_tokens} prompt tokens in {times[1] - times[0]:.2f} s"]
    if len(times) > 2:
        speed = (usage.completion_tokens - 1) / (times[-1] - times[1])
        facts.append(f"{usage.completion_tokens} tokens at {speed:.1f} a second")
    facts.append(f"{usage.accepted_draft_tokens} of {usage.draft_tokens} drafts accepted")
    if options["temperature"]:
        facts.append(f"seed {seeds[0]}")
    if piece.choices[0].finish_reason == FINISH_REASON_LENGTH:
        facts.append("cut at the token limit")
    console.print("; ".join(facts), style="dim")
