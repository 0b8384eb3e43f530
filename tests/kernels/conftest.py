import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch
from filelock import FileLock

from paceline.kernels.cpu import _native
from paceline.kernels.cpu.backend import CpuBackend

pytest.register_assert_rewrite("tests.kernels.checks")

SOURCES = Path(__file__).parents[2] / "kernels/cpu/native"
SETS = _native.instruction_sets()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def sixteen_lanes(tmp_path_factory):
    """The kernels with AVX-512's vector width and tile shapes, built for any processor."""
    folder = tmp_path_factory.getbasetemp()
    # Parallel workers have a folder each, and share one build in the folder above.
    library = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "_native.so"
    # With -O1 the build takes far longer than it saves the tests.
    flags = "-std=c++17 -Og -ffp-contract=off -Wno-psabi -shared -fPIC -fvisibility=hidden"
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    sources = [SOURCES / name for name in ("module.cpp", "mesh.cpp", "pool.cpp", "portable.cpp")]
    command = ["c++", *flags.split(), "-DPACELINE_LANES=16", *includes, *sources, "-o", library]
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            subprocess.run(command, check=True)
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
