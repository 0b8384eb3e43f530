"""The GPU backend on the host, in Triton's interpreter. Import this before any kernel."""

import os
import threading
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from paceline.kernels.gpu.backend import GpuBackend
from paceline.kernels.gpu.launching import Card
from paceline.kernels.interface.transfers import Arrived

_patched_modules, _one_kernel = set(), threading.Lock()


def _as_doubles(handle):
    if handle.dtype == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return handle.data.astype(np.float64)


def _dot(_, left, right, sums, *options):
    """A model of a tensor core: 16 exact products at a time, then one rounding.

    The interpreter's own dot cannot read bf16, and its order is that of the host's BLAS.
    """
    left, right, total = _as_doubles(left), _as_doubles(right), sums.data
    for k in range(0, len(right), 16):
        total = (total + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
    return interpreter.TensorHandle(total, tl.float32)


def _narrow(builder, values, target):
    """A card rounds to the nearest bf16, where the interpreter cuts the low bits off."""
    if (values.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
        return builder.cast_impl(values, target)
    rounded = torch.tensor(values.data).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)


def _patch_language_once(function, patch=interpreter._patch_lang):
    """Triton patches its language anew at every call, in case the process also compiles."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        patch(function)
    return interpreter._LangPatchScope()


def _run_alone(*arguments, run=interpreter.GridExecutor.__call__, **options):
    """The program's id is a global, so ranks that are threads must take turns."""
    with _one_kernel:
        return run(*arguments, **options)


interpreter.GridExecutor.__call__ = _run_alone
interpreter.InterpreterBuilder.create_dot = _dot
interpreter.InterpreterBuilder.create_fp_trunc = _narrow
interpreter._patch_lang = _patch_language_once
# It works out whether each integer operation overflows, and drops the answer unless it debugs.
_builder = interpreter.interpreter_builder
_builder.options = replace(_builder.options, sanitize_overflow=_builder.options.debug)
np.seterr(all="ignore")  # masked lanes overflow freely


class Interpreted(GpuBackend):
    def __init__(self, dtype=torch.float16):
        super().__init__(torch.device("cpu"), dtype, Card.of(80))

    def describe(self):
        return "Triton's interpreter"

    def download(self, tensors):
        return Arrived(tensors)
