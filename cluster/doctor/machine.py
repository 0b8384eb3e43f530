"""Prints what this machine has. Nothing that is missing or broken stops the list.

The doctor's report goes out line by line, so that a crash leaves all that came before it.
"""

import os
import platform
import re
import shutil
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from paceline.cluster.planning.gpus import Gpu, describe_driver, find_gpus
from paceline.cluster.planning.host import usable_cores, usable_memory
from paceline.common.errors import StartupError, in_one_line
from paceline.kernels.cpu import _native

_SHARED_MEMORY = Path("/dev/shm")
_HOPPER = 90


def show_machine() -> None:
    heading("Machine")
    line("processor", f"{_processor()}, {usable_cores()} of {os.cpu_count()} cores usable")
    line("instructions", _native.instruction_sets()[0])
    total = psutil.virtual_memory().total
    line("memory", f"{gigabytes(usable_memory())} usable of {gigabytes(total)}")
    line("shared memory", _shared_memory())
    gpus = _show_cards()
    line("paceline", f"{version('paceline')}, on Python {platform.python_version()}")
    _show_libraries(gpus[0].capability if gpus else _HOPPER)


def heading(title: str) -> None:
    print(title, flush=True)


def line(label: str, text: str) -> None:
    print(f"  {label:<14} {text}", flush=True)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def _processor() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return f"{name[1]} ({platform.machine()})"
    return platform.machine()


def _shared_memory() -> str:
    if not _SHARED_MEMORY.is_dir():
        return "none"
    usage = shutil.disk_usage(_SHARED_MEMORY)
    return f"{gigabytes(usage.free)} free of {gigabytes(usage.total)} in {_SHARED_MEMORY}"


def _show_cards() -> list[Gpu]:
    try:
        line("driver", describe_driver() or "none")
        gpus = find_gpus()
    except StartupError as error:
        line("cards", f"unknown: {error}")
        return []
    for index, gpu in enumerate(gpus):
        line(f"card {index}", f"{gpu.name}, sm_{gpu.capability}, {gigabytes(gpu.memory_bytes)}")
    if not gpus:
        line("cards", "none")
    return gpus


def _show_libraries(capability: int) -> None:
    import torch  # Every command imports this module, and only the doctor needs torch.

    cuda, nccl = torch.version.cuda, "none"
    line("torch", f"{torch.__version__}, {f'built for CUDA {cuda}' if cuda else 'without CUDA'}")
    _show_compiler(capability)
    if cuda and torch.distributed.is_nccl_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
    line("NCCL", nccl)


def _show_compiler(capability: int) -> None:
    try:
        line("Triton", version("triton"))
    except PackageNotFoundError:
        line("Triton", "none")
        return
    try:
        from paceline.kernels.gpu.launching import assembler_version

        line("ptxas", f"{assembler_version(capability)}, for sm_{capability}")
    except Exception as error:  # a broken install may raise anything, and is what to report
        line("ptxas", f"unusable: {in_one_line(error)}")
