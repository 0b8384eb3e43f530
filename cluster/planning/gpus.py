"""Counts NVIDIA GPUs by asking the driver, which is far quicker than importing torch."""

import ctypes


def count_gpus() -> int:
    """Those that CUDA_VISIBLE_DEVICES leaves."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
