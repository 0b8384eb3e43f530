"""Installs Paceline and any folder of wheels into build/gpu, with no network, unless it has."""

import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

TARGET = Path("build/gpu").absolute()
_PACKAGES = "cluster", "common", "kernels", "proto", "router", "worker"
_FILES = "pyproject.toml", "setup.py", "__init__.py"
_SUFFIXES = ".py", ".pyi", ".proto", ".cpp", ".h"


def _digest(wheels):
    """Of contents, as copying a tree to another machine may change its times."""
    sources = [each for top in _PACKAGES for each in Path(top).rglob("*")]
    sources = sorted(each for each in sources if each.suffix in _SUFFIXES)
    digest = sha256(f"{sys.executable} {sys.version}".encode())
    for path in *map(Path, _FILES), *sources, *wheels:
        digest.update(bytes(path) + sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def main(folder=None):
    wheels = sorted(Path(folder).glob("*.whl")) if folder else []
    if folder and not wheels:
        sys.exit(f"{folder} holds no wheels; `make gpu-wheels` gathers them")
    stamp, digest = TARGET / "sources.sha256", _digest(wheels)
    if stamp.exists() and stamp.read_text() == digest:
        print(f"{TARGET} is kept, as its sources are unchanged.")
        return
    shutil.rmtree(TARGET, ignore_errors=True)
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", TARGET]
    if status := subprocess.call([*pip, *wheels, "."]):
        sys.exit(status)
    stamp.write_text(digest)
    print(f"Paceline and {len(wheels)} wheel(s) are in {TARGET}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
