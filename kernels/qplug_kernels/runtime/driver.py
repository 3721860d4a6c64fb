"""The CUDA driver through ctypes, whose calls take ready-made structures and so cost the host least."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from qplug_kernels.runtime.compiler import KernelError


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(function: str, *arguments: Any) -> None:
    """Call a driver function and raise if it fails. Wrap pointers in ctypes objects: an int is 32 bits."""
    if status := getattr(library(), function)(*arguments):
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        raise KernelError(
            f"{function} failed with CUDA error {status}: {(text.value or b'unknown').decode()}"
        )


@functools.cache
def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def bind_thread(device_index: int) -> None:
    """Give a new thread the context of its current device, as torch would on first needing one."""
    current = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(current))
    if not current and torch.cuda.current_device() == device_index:
        call("cuCtxSetCurrent", _primary_context(device_index))


@contextlib.contextmanager
def context_of(device_index: int) -> Iterator[None]:
    """Make torch's context for a device current for a while."""
    call("cuCtxPushCurrent_v2", _primary_context(device_index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _primary_context(device_index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), device_index)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context
