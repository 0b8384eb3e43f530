import os
import time
from pathlib import Path
from typing import Annotated

import typer

from paceline.cluster.cli.options import (
    MAX_UINT32,
    Address,
    ApiKey,
    DeviceChoice,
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
from paceline.cluster.cli.text_input import read_argument, valid_text
from paceline.cluster.client import (
    DEFAULT_ADDRESS,
    SpeechOptions,
)
from paceline.cluster.planning.settings import DeviceKind, Quantization
from paceline.common.audio import MEDIA_TYPES, audio_file
from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH
from paceline.proto.tokens import SAMPLE_RATE
from paceline.router.frontend.ports import MAX_REQUEST_BYTES


def speak(
    text: Annotated[str, typer.Argument(help="What to say; - reads standard input.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", dir_okay=False, help="A .wav, .flac, .mp3 or .pcm file."),
    ],
    voice: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A clip of the voice to use.")
    ] = None,
    transcript: Annotated[str | None, typer.Option(help="What is said in --voice.")] = None,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    model: OwnModel = None,
    ranks: OwnRanks = None,
    device: DeviceChoice = DeviceKind.AUTO,
    quantization: OwnQuantization = Quantization.NONE,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, max=MAX_UINT32, help="Rows of codes, 25 to a second.")
    ] = None,
    temperature: Temperature = 1,
    top_k: Annotated[int, typer.Option(min=0, max=MAX_UINT32, help="0 keeps every code.")] = 0,
    top_p: TopP = None,
    seed: Seed = None,
) -> None:
    """Say a text with a speech model, into a file."""
    if (kind := output.suffix.lower()[1:]) not in MEDIA_TYPES:
        raise typer.BadParameter(f"--output must end in .{', .'.join(MEDIA_TYPES)}")
    writable = os.access(output if output.exists() else output.parent, os.W_OK)
    if not (writable and output.parent.is_dir()):
        raise typer.BadParameter(f"cannot write {output}")
    if voice and voice.stat().st_size >= MAX_REQUEST_BYTES:
        most = MAX_REQUEST_BYTES >> 20
        raise typer.BadParameter(f"--voice is over {most} MiB; shorten it, or make it FLAC")
    if not (text := read_argument(text, "the text")).strip():
        raise typer.BadParameter("the text is empty")
    options = SpeechOptions(
        clip=voice.read_bytes() if voice else None,
        transcript=transcript and valid_text(transcript, "--transcript"),
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    with connected(
        address, api_key, tls_ca, model, ranks=ranks, device=device, quantization=quantization
    ) as client:
        started = time.perf_counter()
        pieces = list(client.speak(text, **options))
        seconds = time.perf_counter() - started
    samples = b"".join(piece.audio for piece in pieces)
    try:
        output.write_bytes(audio_file(samples, kind))
    except OSError as error:
        raise typer.BadParameter(f"cannot write {output}: {error.strerror}") from None
    facts = [f"{len(samples) / 2 / SAMPLE_RATE:.2f} s of audio in {seconds:.2f} s"]
    facts.append(f"seed {pieces[0].seed}")
    if pieces[-1].finish_reason == FINISH_REASON_LENGTH:
        facts.append("cut at the token limit")
    console.print("; ".join(facts), style="dim")
