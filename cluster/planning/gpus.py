"""Finds NVIDIA GPUs by asking the driver, which is far quicker than importing torch."""

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path

from paceline.proto.system.errors import StartupError

_LIBRARY = "libcuda.so.1"
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # of CUresult
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    """One card, as the driver describes it."""

    name: str
    memory_bytes: int
    capability: int  # 90 for sm_90


def find_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves. A driver that is there but broken is an error."""
    library = _load()
    if library is None or (result := library.cuInit(0)) in (_STUB_LIBRARY, _NO_DEVICE):
        return []
    _require_success(library, "cuInit", result)
    count = ctypes.c_int()
    _call(library, "cuDeviceGetCount", ctypes.byref(count))
    return [_describe(library, index) for index in range(count.value)]


def describe_driver() -> str:
    """Its release, and the newest CUDA that it supports. Empty if there is no driver."""
    library, version = _load(), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return ""
    cuda = f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    module = _KERNEL_MODULE.read_text() if _KERNEL_MODULE.is_file() else ""  # WSL has none
    release = re.search(r"\b\d{3,}\.[\d.]+", module)
    return f"{release[0]}, {cuda}" if release else f"one {cuda}"


def _load() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        # The loader gives no errno, and names another file if it is a dependency that is missing.
        if _LIBRARY in str(error) and "no such file" in str(error).lower():
            return None
        raise _broken(str(error)) from None


def _describe(library: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call(library, "cuDeviceGet", ctypes.byref(device), index)
    _call(library, "cuDeviceGetName", name, len(name), device)
    _call(library, "cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    _call(library, "cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, device)
    _call(library, "cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), memory.value, 10 * major.value + minor.value)


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    _require_success(library, function, getattr(library, function)(*arguments))


def _require_success(library: ctypes.CDLL, function: str, result: int) -> None:
    if result:
        name = ctypes.c_char_p()
        library.cuGetErrorName(result, ctypes.byref(name))
        raise _broken(f"{function} gave error {result}, {(name.value or b'unnamed').decode()}")


def _broken(cause: str) -> StartupError:
    return StartupError(f"the NVIDIA driver does not work ({cause}); mend it, or pass --device cpu")
