"""Runs this checkout or another built one in a subprocess, so that two versions can take turns."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

COMMAND_LINE = "from paceline.cluster.cli.app import main; main()"


class Checkout:
    """A built copy of the package. With no path, it is the one that this process imports."""

    def __init__(self, path: Path | None = None) -> None:
        if path and not (path.resolve().name == "paceline" and (path / "__init__.py").is_file()):
            raise SystemExit(f"{path} must be a built checkout, in a folder named paceline")
        self._variables = {"PYTHONPATH": str(path.resolve().parent)} if path else {}

    def python(self, code: str, *arguments: Path | str, **pipes: Any) -> subprocess.Popen[str]:
        """Starts the code in a process that imports this copy, as its children then do."""
        command = [sys.executable, "-P", "-c", code, *arguments]
        return subprocess.Popen(command, env=os.environ | self._variables, text=True, **pipes)
