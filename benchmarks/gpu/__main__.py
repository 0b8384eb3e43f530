"""Times Paceline, its kernels and transformers on one GPU, with published shapes."""

import argparse
import gc
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.gpu.by_kernel import time_by_kernel
from benchmarks.gpu.peer import time_transformers
from benchmarks.gpu.served import time_paceline
from benchmarks.gpu.trial import Trial
from benchmarks.loads import SHAPES

_TIMED = "granite-3.1-1b-a400m", "qwen3-30b-a3b"
_SECTIONS: dict[str, Callable[[Trial], None]] = {
    "paceline": time_paceline,
    "kernels": time_by_kernel,
    "transformers": time_transformers,
}


def _ran(section: Callable[[Trial], None], trial: Trial) -> bool:
    """A failure is shown, and costs only its own figures."""
    gc.collect()
    torch.cuda.empty_cache()
    weights = trial.spec.weight_bytes()
    if trial.on_gpu and weights > 0.85 * torch.cuda.mem_get_info()[1]:
        print(f"\n{trial.shape.name} does not fit this card: it has {weights / 1e9:.0f} GB.")
        return False
    try:
        section(trial)
    except Exception:
        traceback.print_exc()
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("shapes", nargs="*", type=Path, default=[SHAPES / name for name in _TIMED])
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only shows that this runs"
    )
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=list(_SECTIONS))
    options = parser.parse_args()
    torch.set_num_threads(1)  # idle ones would spin on the server's cores
    trials = [Trial(shape.resolve(), options.device) for shape in options.shapes]
    ran = [_ran(_SECTIONS[name], trial) for name in options.only for trial in trials]
    return int(not all(ran))


if __name__ == "__main__":
    sys.exit(main())
