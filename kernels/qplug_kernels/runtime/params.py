"""Helpers for the host copies of kernels' parameter structures, and for the sizes that go in them."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

_Fields = list[tuple[str, Any]]


def address_of(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def pointers(names: str) -> _Fields:
    return [(name, ctypes.c_void_p) for name in names.split()]


def integers(names: str) -> _Fields:
    return [(name, ctypes.c_int) for name in names.split()]


def floats(names: str) -> _Fields:
    return [(name, ctypes.c_float) for name in names.split()]


def structure(name: str, *parts: _Fields) -> type[ctypes.Structure]:
    fields = [field for part in parts for field in part]
    # With no __dict__, setting a misspelled field raises.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def is_vector_of(tensor: torch.Tensor | None, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a kernel on `device` can read this as a vector of `dtype`, 8 values at a time."""
    if (
        tensor is None
        or not tensor.is_cuda
        or (tensor.ndim, tensor.dtype, tensor.device) != (1, dtype, device)
    ):
        return False
    return tensor.is_contiguous() and len(tensor) % 8 == 0 and tensor.data_ptr() % 16 == 0
