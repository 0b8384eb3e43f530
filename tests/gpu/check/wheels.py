"""Downloads the wheels that an offline x86-64 Linux machine with torch is likely to lack."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

_FOLDER = Path("build/wheels")
# These come with torch and transformers, or with most images that have those.
_ALREADY_THERE = {
    *("huggingface-hub", "jinja2", "numpy", "packaging", "prometheus-client", "psutil", "rich"),
    *("safetensors", "tokenizers", "torch", "typer", "uvloop"),
}
# What these need would hide the machine's own numpy, anyio and click. Only cffi is often absent.
_WITHOUT_DEPENDENCIES = {"soundfile", "starlette", "uvicorn"}
# pip takes each tag exactly, and not as the newest that will do.
_PLATFORMS = "manylinux2014", "manylinux_2_27", "manylinux_2_28", "manylinux_2_31"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python_version", help="that machine's, such as 3.12")
    version = parser.parse_args().python_version
    declared = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    by_name = {re.match(r"[\w.-]+", each)[0]: each for each in declared}
    whole = [
        by_name[name] for name in sorted(by_name.keys() - _ALREADY_THERE - _WITHOUT_DEPENDENCIES)
    ]
    alone = [by_name[name] for name in sorted(_WITHOUT_DEPENDENCIES)]
    shutil.rmtree(_FOLDER, ignore_errors=True)  # two versions of one package would stop the install
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    pip += ["--dest", _FOLDER, "--python-version", version]
    pip += [f"--platform={platform}_x86_64" for platform in _PLATFORMS]
    if status := subprocess.call([*pip, *whole, "cffi"]) or subprocess.call(
        [*pip, "--no-deps", *alone]
    ):
        sys.exit(status)
    sizes = [wheel.stat().st_size for wheel in _FOLDER.iterdir()]
    print(f"{_FOLDER} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB in all.")


if __name__ == "__main__":
    main()
