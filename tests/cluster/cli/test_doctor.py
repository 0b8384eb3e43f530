"""`paceline doctor`, at sizes that take no time."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from paceline.cluster.cli import app
from paceline.cluster.doctor import machine, promise
from paceline.cluster.planning.forecast import H100
from paceline.cluster.planning.gpus import card_named
from paceline.common.errors import StartupError
from paceline.worker.config.families.registry import read_config
from paceline.worker.runtime import devices
from paceline.worker.selftest.case import Effort
from tests.support.broken_backends import BatchDependentLinear, WrongNorm
from tests.support.nvidia import pretend_gpus

SHAPES = Path(__file__).parents[3] / "benchmarks/shapes"


@pytest.fixture
def doctor(granite, hybrid, monkeypatch, capsys):
    """Returns its status, its report and its error."""
    monkeypatch.setattr(promise, "QWEN3_30B", read_config(granite))
    monkeypatch.setattr(promise, "QWEN35_35B", read_config(hybrid))
    monkeypatch.setattr(promise, "_CPU_EFFORT", Effort(12, 3, 32, 3))
    monkeypatch.setenv("PACELINE_THREADS", "1")
    monkeypatch.setattr(app.signal, "signal", lambda *_: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["paceline", "doctor", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            app.main()
        return ended.value.code, *capsys.readouterr()

    return call


def test_a_sound_machine_and_a_model_that_is_only_a_config(doctor, granite, tmp_path):
    shutil.copy(granite / "config.json", tmp_path)
    status, report, _ = doctor(tmp_path, "--ranks", 2, "--threads", 2, "--kv-cache-tokens", 320)
    assert status == 0
    for expected in (
        *("processor", "instructions", "shared memory", "driver", "torch", "Triton", "NCCL"),
        r"ptxas +\d+\.\d",
        "80 GB cards +1 at the fewest",
        "ranks +2, on the CPU",
        r"layout +-tp 2: 1 home\(s\) of 2 rank\(s\), with sliced experts",
        "context +320 of the model's 512",
        *(
            f"experts .*{kind} +ok"
            for kind in ("bf16", "fp16", "int8", "fp8", "int4", "mxfp4", "nvfp4")
        ),
    ):
        assert re.search(f"^  {expected}", report, re.MULTILINE), expected
    assert "2 threads" in report


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (WrongNorm, r"norm_heads \(.*\) is 0.0\d+ from the reference"),
        (BatchDependentLinear, r"linear \(.*\) gives row 0 other bits alone than in a batch of 12"),
    ],
)
def test_a_faulty_kernel_is_named(doctor, backend, cause, monkeypatch):
    monkeypatch.setattr(devices, "CpuBackend", backend)
    status, report, error = doctor()
    assert status == 1
    assert re.match(f"error: this machine does not keep the promise: {cause}", error)
    assert re.search(r"sample .* ok", report)


def test_a_model_that_does_not_fit_still_gets_the_proof_and_its_cards(doctor, monkeypatch):
    monkeypatch.setattr("paceline.cluster.planning.hardware.usable_memory", lambda: 16e9)
    status, report, error = doctor(SHAPES / "qwen3-30b-a3b")
    assert status == 1
    assert re.fullmatch(r"error: the model does not fit: .*61\.0 GB .*16\.0 GB is free\n", error)
    assert re.search(r"80 GB cards +1 at the fewest.*sample .* ok", report, re.DOTALL)


@pytest.mark.parametrize(
    ("shape", "weights", "cards"),
    [
        ("gpt-oss-20b", "13.7 GB, mxfp4", 1),
        ("gemma-4-26b-a4b", "50.5 GB, 16-bit", 1),
        ("glm-4.7-flash", "59.9 GB, 16-bit", 1),
        ("glm-4.5-air", "213.7 GB, 16-bit", 4),
        ("minimax-m2.7", "237.0 GB, fp8", 4),
        ("mimo-v2-flash", "319.6 GB, fp8", 5),
        ("hy3", "589.9 GB, 16-bit", 9),
        ("kimi-k2.5", "593.9 GB, int4", 10),
        ("deepseek-v3", "694.7 GB, fp8", 11),
        ("glm-4.5", "705.4 GB, 16-bit", 11),
        ("kimi-k2", "1061.1 GB, fp8", 16),
    ],
)
def test_the_figures_that_the_docs_give_for_published_models(doctor, shape, weights, cards):
    _, report, _ = doctor(SHAPES / shape, "--gpu", "H100")
    assert re.search(f"weights +{weights}\n.*cards +{cards} at the fewest", report, re.DOTALL)


def test_it_leads_with_a_usable_context_and_answers_for_the_ranks_given(doctor):
    status, report, error = doctor(
        SHAPES / "deepseek-v3", "-tp", 8, "--no-proof", "--speculate", "self"
    )
    assert status == 1
    assert re.search(
        r"80 GB cards +17 at the fewest.*\n +no drafter +11 with .* ngram, which saves 6 .*\n"
        r" +fewer cards +16 hold only a context of [\d,]+\n +8 of them +no: each of 8 rank",
        report,
    )
    assert "GB of them the drafter's, which --speculate ngram saves" in error
    assert "Kernels" not in report


def test_a_launch_line_on_cards_that_are_not_here(doctor):
    line = "--max-model-len 32K --trust-remote-code --dtype auto --port 8001 --api-key a b"
    line += " --tool-call-parser deepseek_v3 --chat-template absent.jinja --block-size 64"
    status, report, _ = doctor("-tp", 8, SHAPES / "deepseek-v3", *line.split(), "--gpu", "h200")
    assert status == 0
    assert re.search(r"warning +--block-size.*NVIDIA H200, 141 GB.*fits 8 +yes", report, re.DOTALL)
    assert "Machine" not in report
    status, _, error = doctor(SHAPES / "deepseek-v3", "-tp", 4, "--gpu", "H200")
    assert (status, "each of 4 rank(s) needs" in error) == (1, True)
    assert "--max-num-batched-tokens" not in error
    whole_steps = "-dp", 8, "--max-num-batched-tokens", 49152
    _, _, error = doctor(SHAPES / "deepseek-v3", *whole_steps, "--gpu", "H200")
    assert "a lower --max-num-batched-tokens needs less" in error
    _, _, error = doctor(SHAPES / "deepseek-v3", "-dp", 12, "--gpu", "H100")
    assert re.search(r"does not fit.*; -tp .* works on the same ranks", error)


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("NVIDIA H100 80GB HBM3", 80), ("A100-SXM4-40GB", 40), ("a100-80gb", 80), ("48GB", 48)],
)
def test_cards_as_drivers_name_them(name, gigabytes):
    assert card_named(name).sold_gigabytes == gigabytes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--gpu H2000", "give one of H100"), ("--gpu L4 --max-model-len 1m", "the model's context")],
)
def test_what_cannot_be_sized(doctor, flags, cause):
    status, _, error = doctor(SHAPES / "tiny", *flags.split())
    assert (status, cause in error) == (1, True)


def test_a_model_that_cannot_be_read(doctor, tmp_path):
    status, _, error = doctor(tmp_path)
    assert (status, error) == (1, f"error: config.json is missing from {tmp_path}\n")


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU")
def test_cards_that_torch_is_too_new_for(doctor, monkeypatch):
    pretend_gpus(monkeypatch, 2)
    monkeypatch.setattr(machine, "find_gpus", lambda: [H100] * 2)
    monkeypatch.setattr(promise, "describe_driver", lambda: "570.86.15, for CUDA 12.8")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    status, report, error = doctor(SHAPES / "qwen3.5-35b-a3b", "--device", "auto")
    assert status == 1
    assert re.search(r"card 1 +NVIDIA H100.*ranks +2, on NVIDIA H100", report, re.DOTALL)
    assert "CUDA 13.0, which needs driver 580 or later, and this driver is 570.86.15" in error


def test_a_broken_driver_is_reported_and_fails(doctor, monkeypatch):
    def broken():
        raise StartupError("the NVIDIA driver does not work")

    monkeypatch.setattr(machine, "find_gpus", broken)
    monkeypatch.setattr("paceline.cluster.planning.hardware.find_gpus", broken)
    status, report, error = doctor("--device", "auto")
    assert (status, error) == (1, "error: the NVIDIA driver does not work\n")
    assert re.search("cards +unknown: the NVIDIA driver.*NCCL", report, re.DOTALL)


def test_its_sizes_are_those_of_the_published_shapes():
    for ours, name in (
        (promise.QWEN3_30B, "qwen3-30b-a3b"),
        (promise.QWEN35_35B, "qwen3.5-35b-a3b"),
    ):
        theirs = read_config(SHAPES / name)
        assert (set(ours.layers), ours.vocab_size) == (set(theirs.layers), theirs.vocab_size)
