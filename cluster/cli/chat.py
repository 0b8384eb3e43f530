import importlib
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated, Any

import grpc
import typer

from paceline.cluster.cli.generate import show_piece
from paceline.cluster.cli.options import (
    Address,
    ApiKey,
    DeviceChoice,
    MaxTokens,
    OwnModel,
    OwnQuantization,
    OwnRanks,
    Seed,
    Temperature,
    TlsCa,
    TopP,
    connected,
)
from paceline.cluster.cli.startup import console
from paceline.cluster.cli.text_input import BadInput, filled_lines, valid_text
from paceline.cluster.client import DEFAULT_ADDRESS, Client, Options, PacelineError
from paceline.cluster.planning.settings import DeviceKind, Quantization
from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH

_HELP = "Ctrl-C stops a reply, /clear forgets the conversation, and /exit or Ctrl-D ends it."
_OVERFLOW = "maximum context length"  # OpenAI's words, which the server keeps for its clients
_START_AGAIN = "/clear starts a new conversation"


def chat(
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    model: OwnModel = None,
    ranks: OwnRanks = None,
    device: DeviceChoice = DeviceKind.AUTO,
    quantization: OwnQuantization = Quantization.NONE,
    system: Annotated[
        str | None, typer.Option("--system", "--system-prompt", help="A system message.")
    ] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0,
    top_p: TopP = None,
    seed: Seed = None,
) -> None:
    """Talk with a model. Each line of standard input is a message."""
    if sys.stdin is None:
        raise BadInput("standard input is closed")
    opening = [{"role": "system", "content": valid_text(system, "--system")}] if system else []
    options = Options(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    with connected(
        address, api_key, tls_ca, model, ranks=ranks, device=device, quantization=quantization
    ) as client:
        name, history = client.server_info().model, opening
        for text in _typed(name) if sys.stdin.isatty() else _piped():
            if text == "/exit":
                break
            history = opening if text == "/clear" else _take_turn(client, history, text, options)


def _piped() -> Iterator[str]:
    with open(sys.stdin.fileno(), "rb", closefd=False) as reader:
        yield from filled_lines(reader, "standard input")


def _typed(model: str) -> Iterator[str]:
    with suppress(ImportError):  # it gives `input` editing and a history, but some builds lack it
        importlib.import_module("readline")
    console.print(f"{model}. {_HELP}", style="dim")
    while True:
        try:
            if not sys.stdout.isatty():
                console.print("> ", end="")
            if text := input("> " * sys.stdout.isatty()).strip():
                yield text
        except KeyboardInterrupt:
            console.print("\n/exit or Ctrl-D ends the chat", style="dim")
        except UnicodeDecodeError:
            console.print("error: that message is not valid text")
        except EOFError:
            console.print()
            return


def _take_turn(client: Client, history: list[Any], text: str, options: Options) -> list[Any]:
    """The history afterwards, with as much of the reply as was shown."""
    reply, note = {"role": "assistant", "content": "", "reasoning": ""}, ""
    try:
        asked = [*history, {"role": "user", "content": valid_text(text, "that message")}]
        with closing(client.stream(asked, **options)) as pieces:
            for piece in pieces:
                reply["content"] += piece.choices[0].text
                reply["reasoning"] += piece.choices[0].reasoning
                show_piece(piece)
        if piece.choices[0].finish_reason == FINISH_REASON_LENGTH:
            is_full = piece.usage.completion_tokens != options["max_tokens"]
            note = (
                f"cut where the context ends; {_START_AGAIN}" if is_full else "cut at --max-tokens"
            )
    except KeyboardInterrupt:
        note = "stopped"
    except (PacelineError, BadInput) as error:
        console.print(f"error: {_explain(error)}")
        return history
    print(flush=True)
    if note:
        console.print(f"({note})", style="dim")
    return [*asked, reply] if reply["content"] or reply["reasoning"] else history


def _explain(error: PacelineError | BadInput) -> str:
    """Raises it again if no other message could fare better."""
    if isinstance(error, BadInput):
        return str(error)
    if _OVERFLOW in str(error):
        return f"{error}. That message was left out; send a shorter one, or {_START_AGAIN}."
    # A person can wait for the server and send it again, and a script should hear of it.
    if sys.stdin.isatty() and error.code != grpc.StatusCode.UNAUTHENTICATED:
        return f"{error}. That message was left out."
    raise error
