"""Runs this checkout or another built one in a subprocess, so that two versions can take turns."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

COMMAND_LINE = "from paceline.cluster.cli.app import main; main()"


class Checkout:
    """A built copy of the package. By default it is the one that holds this file."""

    def __init__(self, path: Path = Path(__file__).parents[1]) -> None:
        self._path = path.resolve()
        if self._path.name != "paceline" or not (self._path / "__init__.py").is_file():
            raise SystemExit(f"{path} must be a built checkout, in a folder named paceline")

    def python(self, code: str, *arguments: Path | str, **pipes: Any) -> subprocess.Popen[str]:
        """Starts the code in a process that imports this copy, as its children then do."""
        variables = os.environ | {"PYTHONPATH": str(self._path.parent)}
        command = [sys.executable, "-P", "-c", code, *arguments]
        return subprocess.Popen(command, env=variables, text=True, **pipes)
