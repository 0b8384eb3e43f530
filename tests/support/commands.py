"""The `paceline` command, run to its end."""

import re
import subprocess

from tests.support.clusters import PACELINE


def run(*arguments, **options):
    command = [PACELINE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def assert_refused(result, message):
    lines = [line for line in result.stderr.splitlines() if "level=info" not in line]
    assert (result.returncode, len(lines)) == (1, 1), result.stderr
    assert re.match(f"error: .*{message}", lines[0])
