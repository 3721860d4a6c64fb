"""Descriptors for Hopper's tensor memory accelerator (TMA)."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from qplug_kernels.runtime import driver
from qplug_kernels.runtime.launch import Launch

# The type of a `TensorMap` member in a parameter structure. Put these first: each is aligned to 64 bytes.
TensorMapField = ctypes.c_byte * 128

# Values of the driver's CUtensorMapDataType (by size: a copy only moves bits) and CUtensorMapSwizzle.
_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE = 0
_L2_PROMOTION_128_BYTES = 2
_FILL_WITH_ZEROS = 0


class TensorMap:
    """Keeps one field of a launch's parameters describing a tensor of fixed shape, wherever that lies.

    `shape` and `box` count elements, innermost dimension first. `strides` are in bytes, multiples of 16, and
    leave out the innermost dimension. `swizzle` is the span in bytes, or 0. `steps` takes every nth element
    of the box. A load gives zeros outside the tensor, and a store skips what is outside. `index` picks
    one map of a field that is an array.

    With `corners` the map walks over convolution windows (im2col) of a [images, y, x, channels] tensor. They
    give, as (x, y), where the first window starts and how far the last start lies from the far edge; `box` is
    then (channels, windows) and `steps` holds the convolution's strides.
    """

    def __init__(
        self,
        launch: Launch,
        field: str,
        element_bytes: int,
        shape: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int = 0,
        steps: Sequence[int] | None = None,
        corners: tuple[Sequence[int], Sequence[int]] | None = None,
        index: int = 0,
    ) -> None:
        rank = len(shape)
        self._device_index = launch.kernel.device.index
        self._address = ctypes.c_void_p()
        self._function = "cuTensorMapEncodeIm2col" if corners else "cuTensorMapEncodeTiled"
        extent: list[object] = [(ctypes.c_uint32 * rank)(*box)]
        if corners:
            extent = [*((ctypes.c_int * len(corner))(*corner) for corner in corners), *box]
        offset = getattr(type(launch.params), field).offset + index * ctypes.sizeof(TensorMapField)
        self._arguments = (
            ctypes.byref(launch.params, offset),
            _DATA_TYPES[element_bytes],
            rank,
            self._address,
            (ctypes.c_uint64 * rank)(*shape),
            (ctypes.c_uint64 * rank)(*strides),
            *extent,
            (ctypes.c_uint32 * rank)(*(steps or [1] * rank)),
            _NO_INTERLEAVE,
            _SWIZZLES[swizzle],
            _L2_PROMOTION_128_BYTES,
            _FILL_WITH_ZEROS,
        )
        self._encode = getattr(driver.library(), self._function)
        self._encoded_address: int | None = None

    def point_at(self, address: int) -> None:
        """Describe the tensor at a 16-byte aligned address. Free if the address has not changed."""
        if address == self._encoded_address:
            return
        self._encoded_address = None
        self._address.value = address
        if self._encode(*self._arguments):
            with driver.context_of(self._device_index):
                driver.call(self._function, *self._arguments)
        self._encoded_address = address
