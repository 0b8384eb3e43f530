"""The codec's process, which answers each CodecJob on its input until that input ends.

python -m paceline.worker.speech.codec_process CODEBOOKS DEVICE THREADS decode|encode FOLDER
"""

import os
import signal
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from paceline.common.errors import StartupError
from paceline.common.processes import HEADER_BYTES, framed, on_parents_death
from paceline.proto.control_pb2 import CodecAnswer, CodecJob
from paceline.proto.tokens import LONGEST_CHUNK
from paceline.worker.speech.vocoder import Vocoder

if TYPE_CHECKING:
    from paceline.worker.speech.voices import VoiceEncoder


class _Decoding:
    """Turns frames into 16-bit audio."""

    def __init__(self, folder: Path, codebooks: int, device: torch.device) -> None:
        self._vocoder, self._codebooks = Vocoder(folder, device), codebooks
        self.context = self._vocoder.context
        # A missing tensor shows now. On a GPU, it also takes all the memory that it will ever need.
        frames = LONGEST_CHUNK + 2 * self.context if device.type == "cuda" else 1
        self.answer(CodecJob(codes=[0] * codebooks * frames))

    def answer(self, job: CodecJob) -> CodecAnswer:
        frames = torch.tensor(list(job.codes)).view(-1, self._codebooks)
        samples = self._vocoder.decode(frames, job.before, job.after).nan_to_num().clamp(-1, 1)
        return CodecAnswer(audio=(samples * 32767).round().cpu().numpy().astype("<i2").tobytes())


class _Encoding:
    """Turns clips into frames, on the CPU, as it starts after a GPU's memory is all given out."""

    context = 0

    def __init__(self, folder: Path, codebooks: int) -> None:
        self._folder, self._codebooks = folder, codebooks

    def answer(self, job: CodecJob) -> CodecAnswer:
        try:
            from paceline.worker.speech.voices import BadClip, read_clip
        except ModuleNotFoundError as error:
            return CodecAnswer(
                error=f"needs {error.name} on the server, from Paceline's `voice` extra; "
                "a voice's frames do not"
            )
        try:
            samples = read_clip(job.clip)
            return CodecAnswer(
                codes=self._encoder.encode(samples, self._codebooks).view(-1).tolist()
            )
        except BadClip as error:
            return CodecAnswer(error=str(error))
        except StartupError as error:
            return CodecAnswer(failure=str(error))

    @cached_property
    def _encoder(self) -> "VoiceEncoder":
        from paceline.worker.speech.voices import VoiceEncoder

        return VoiceEncoder(self._folder, torch.device("cpu"))


def main(codebooks: str, device: str, threads: str, role: str, folder: str) -> None:
    on_parents_death(signal.SIGKILL)
    jobs, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the answers
    torch.set_num_threads(int(threads))
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False

    def send(answer: CodecAnswer) -> None:
        answers.write(framed(answer))
        answers.flush()

    try:
        model = Path(folder), int(codebooks)
        codec = _Encoding(*model) if role == "encode" else _Decoding(*model, torch.device(device))
    except StartupError as error:
        send(CodecAnswer(error=str(error)))
        return
    send(CodecAnswer(context=codec.context))
    while header := jobs.read(HEADER_BYTES):
        job = CodecJob.FromString(jobs.read(int.from_bytes(header)))
        send(codec.answer(job) if job.ByteSize() else CodecAnswer())


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BrokenPipeError:
        os._exit(0)
