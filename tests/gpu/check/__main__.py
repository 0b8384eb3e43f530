"""`make gpu-check` on a card. docs/contributing.md has its manual."""

import argparse
import signal
import sys
from pathlib import Path

from tests.gpu.check.parts import PARTS, steps_of
from tests.gpu.check.runner import run_steps

_PART_SECONDS = 410  # of seven minutes, which leaves time to end a step that is cut off


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="default: each in turn")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to install")
    parser.add_argument("--shape", type=Path, help="the folder with the config.json to time")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small sizes")
    options = parser.parse_args()
    for ending in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:  # so that the running step ends too
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    passed = [
        run_steps(part, steps_of(part, options), options.out, _PART_SECONDS)
        for part in ([options.part] if options.part else PARTS)
    ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
