"""Prints what a result depends on. Then it uses the device that is named, to show any error."""

import platform
import subprocess
import sys


def _cards():
    query = "--query-gpu=driver_version,name,memory.total", "--format=csv,noheader"
    try:
        asked = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True)
    except OSError as error:
        return f"unknown ({error})"
    return (asked.stdout + asked.stderr).strip()


def main(device):
    print("driver:", _cards())
    print("Python:", platform.python_version())
    # One at a time, so that a missing package does not hide what is known before it.
    import torch

    print(f"torch: {torch.__version__}, for CUDA {torch.version.cuda}")
    import triton
    from triton.backends.nvidia.compiler import get_ptxas

    print("Triton:", triton.__version__)
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    print(f"ptxas: {get_ptxas(10 * major + minor).version}, for sm_{major}{minor}")
    torch.ones(1, device=device).sum().item()


if __name__ == "__main__":
    main(sys.argv[1])
