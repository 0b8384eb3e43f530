import importlib.util
import subprocess
import sysconfig
from hashlib import sha256
from pathlib import Path

import pybind11
import pytest
import torch
from filelock import FileLock

from paceline.kernels.cpu import _native
from paceline.kernels.cpu.backend import CpuBackend

pytest.register_assert_rewrite("tests.kernels.checks")

SOURCES = Path(__file__).parents[2] / "kernels/cpu/native"
BUILDS = Path(__file__).parents[2] / "build/sixteen-lanes"
SETS = _native.instruction_sets()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def built(command):
    """Compiles a library, unless the last run did so from the same sources by the same command."""
    digest = sha256(repr(command).encode())
    for path in sorted([*SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.h")]):
        digest.update(path.read_bytes())
    library, unfinished = BUILDS / f"{digest.hexdigest()}.so", BUILDS / "unfinished.so"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILDS / "lock"):  # parallel workers share one build
        if not library.exists():
            for stale in BUILDS.glob("*.so"):
                stale.unlink()
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(library)
    return library


@pytest.fixture(scope="session")
def sixteen_lanes():
    """The kernels with AVX-512's vector width and tile shapes, built for any processor."""
    # With -O1 the build takes far longer than it saves the tests.
    flags = "-std=c++17 -Og -ffp-contract=off -Wno-psabi -shared -fPIC -fvisibility=hidden"
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    sources = [SOURCES / name for name in ("module.cpp", "mesh.cpp", "pool.cpp", "portable.cpp")]
    library = built(["c++", *flags.split(), "-DPACELINE_LANES=16", *includes, *sources])
    spec = importlib.util.spec_from_file_location("sixteen_lanes._native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session", params=SETS if "avx512" in SETS else [*SETS, "sixteen lanes"])
def backend(request):
    """Each set of kernels that this processor can run, on three threads."""
    if request.param == "sixteen lanes":
        return CpuBackend(3, native=request.getfixturevalue("sixteen_lanes"))
    return CpuBackend(3, request.param)
