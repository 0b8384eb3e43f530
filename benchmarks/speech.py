"""Times the code sampler against its oracle, and speech at the published shape."""

import json
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from statistics import median

import tokenizers
import torch
from safetensors.torch import save_file

from benchmarks.loads import SHAPES, Loads
from benchmarks.rounds import print_header, print_row, ratio
from benchmarks.servers import paceline
from paceline.cluster.client import Client
from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.control_pb2 import Speech
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.tokens import SpeechIds
from paceline.worker.config.families.higgs import CODEC_PREFIX
from paceline.worker.speech.sampler import CodeSampler
from paceline.worker.speech.vocoder import Vocoder
from tests.support.speech_oracle import RowSampler

_BATCH, _BOOKS, _CODES = 64, 8, 1026
_CHUNK_FRAMES, _FRAMES_A_SECOND = 64, 25


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _samplers(threads: int) -> None:
    ids, logits = (
        SpeechIds(Speech(codebooks=_BOOKS, codes=_CODES)),
        torch.randn(_BATCH, _BOOKS, _CODES),
    )
    logits[..., ids.eoc] = -99
    options = GenerateRequest(temperature=0.8, top_k=50, top_p=0.95)
    batched, slots = CodeSampler(CpuBackend(threads), ids, _BATCH), torch.arange(_BATCH)
    for slot in range(_BATCH):
        batched.admit(slot, options, [])
    alone = [(RowSampler(ids, options), row) for row in logits]
    slow, fast = [], []
    for _ in range(15):
        slow.append(_seconds(lambda: [sampler.sample(row) for sampler, row in alone]))
        fast.append(_seconds(lambda: batched.sample(logits, slots)))
    print_header("Sampler, ms a step", "Per row", "Batched", "Ratio")
    times = (f"{median(each) * 1000:.1f}" for each in (slow, fast))
    print_row(f"{_BATCH} sequences", *times, ratio(slow, fast))


def _write_model(folder: Path) -> None:
    """Writes the backbone's config, a tokenizer of bytes, and a vocoder of the published shape."""
    config = json.loads((SHAPES / "higgs-audio-v3-tts-4b/config.json").read_text())
    # A random tied head repeats its input, BOC, and so never completes a frame.
    config["audio_encoder_config"]["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.add_special_tokens(
        [f"<|{n}|>" for n in ("tts", "ref_text", "ref_audio", "text", "audio")]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    tensors = {}

    def layer(name: str, *shape: int, snake: str = "") -> None:
        outputs, inputs = shape[1::-1] if "conv_t" in name else shape[:2]
        tensors[f"{name}.weight"] = torch.randn(shape) / (7 * inputs) ** 0.5
        tensors[f"{name}.bias"] = torch.zeros(outputs)
        if snake:
            tensors[f"{name.rpartition('.')[0]}.{snake}.alpha"] = torch.ones(1, inputs, 1)

    for book in range(_BOOKS):
        tensors[f"quantizer.quantizers.{book}.codebook.embed"] = torch.randn(_CODES - 2, 64)
        layer(f"quantizer.quantizers.{book}.project_out", 1024, 64)
    layer("fc2", 256, 1024)
    layer("acoustic_decoder.conv1", 1024, 256, 7)
    for index, stride in enumerate([8, 5, 4, 2, 3]):
        block, size = f"acoustic_decoder.block.{index}", 512 >> index
        layer(f"{block}.conv_t1", 2 * size, size, 2 * stride, snake="snake1")
        for unit in (1, 2, 3):
            layer(f"{block}.res_unit{unit}.conv1", size, size, 7, snake="snake1")
            layer(f"{block}.res_unit{unit}.conv2", size, size, 1, snake="snake2")
    layer("acoustic_decoder.conv2", 1, 32, 7, snake="snake1")
    save_file({CODEC_PREFIX + k: v for k, v in tensors.items()}, folder / "model.safetensors")


def speech(options: Namespace, loads: Loads) -> None:
    torch.set_num_threads(1)
    _samplers(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        _write_model(Path(folder))
        vocoder = Vocoder(Path(folder), torch.device("cpu"))
        context = vocoder.context
        frames = torch.randint(_CODES - 2, (_CHUNK_FRAMES + 2 * context, _BOOKS))
        chunk = median(_seconds(lambda: vocoder.decode(frames, context, context)) for _ in range(5))
        flags = {"threads": options.threads, "load_format": "dummy", "kv_cache_tokens": 1024}
        with paceline(folder, **flags) as server, Client(server.serving.grpc_address) as client:
            started, rows = time.perf_counter(), 0
            for piece in client.speak("The sky is blue.", seed=0, max_tokens=64):
                rows += len(piece.rows)
                if piece.audio:
                    break
            else:
                raise RuntimeError("the model made no audio")
            first = time.perf_counter() - started
    print_header("Published shape", "Figure")
    print_row(
        "codec, one thread: seconds for a second of audio",
        f"{chunk * _FRAMES_A_SECOND / _CHUNK_FRAMES:.2f}",
    )
    print_row("time to first audio", f"{first:.1f} s, after {rows} rows")
