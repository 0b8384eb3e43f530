"""Finds the packages and builds the CPU kernels. Everything else is declared in pyproject.toml."""

from glob import glob
from hashlib import sha256
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ParallelCompile().install()
SOURCES = sorted(glob("kernels/cpu/native/*.cpp"))
HEADERS = sorted(glob("kernels/cpu/native/**/*.h", recursive=True))
# Nodes compare it when they meet.
DIGEST = sha256(b"".join(Path(name).read_bytes() for name in SOURCES + HEADERS)).hexdigest()
FOLDERS = [
    name
    for top in ("cluster", "common", "kernels", "proto", "router", "worker")
    for name in (top, *(f"{top}.{inner}" for inner in find_packages(top)))
]
TOP_MODULES = "__init__", "inputs", "logprobs", "outputs", "sampling_params"


class BuildPython(build_py):
    def find_package_modules(self, package, package_dir):
        """Of the checkout's own scripts, such as this one, none belongs to the package."""
        found = super().find_package_modules(package, package_dir)
        return [each for each in found if package != "paceline" or each[1] in TOP_MODULES]


setup(
    cmdclass={"build_py": BuildPython},
    packages=["paceline", *(f"paceline.{name}" for name in FOLDERS)],
    ext_modules=[
        Pybind11Extension(
            "paceline.kernels.cpu._native",
            sources=SOURCES,
            depends=HEADERS,
            define_macros=[("PACELINE_SOURCE_DIGEST", f'"{DIGEST}"')],
            cxx_std=17,
            # Contraction would let the compiler fuse some multiply-adds and not others.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"],
        )
    ],
)
