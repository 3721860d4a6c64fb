"""The prepared launch of `held_images.cu`, which rounds a convolution's input in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from qplug_kernels.int8.cuda.params import HeldImagesParams
from qplug_kernels.int8.cuda.problem import VECTOR
from qplug_kernels.int8.weights import aligned
from qplug_kernels.runtime import ELEMENT_TYPES, DeviceInfo, KernelSpec, Launch, load_kernel
from qplug_kernels.runtime.params import address_of, ceil_div

_THREADS = 512
_ROUND_BYTES = 16 * _THREADS
# For the kernel's peaks and barrier.
_STATIC_BYTES = 1024
# The largest cluster that needs no special permission.
_MAX_SLABS = 8
# From this batch on, reading once pays. In a small one with short work, the launch that is saved does.
_LARGE_BATCH = 48
_SMALL_BATCH, _FEW_ROUNDS = 8, 4


@dataclass(frozen=True)
class ImageShare:
    """How a cluster holds an image: in `slabs` blocks, whose threads have `rounds` vectors each."""

    slabs: int
    rounds: int

    @classmethod
    def among(cls, slabs: int, pixels: int, channels: int) -> ImageShare:
        round_pixels = _THREADS * VECTOR // aligned(channels)
        return cls(slabs, ceil_div(pixels, slabs * round_pixels))

    def fits(self, device: DeviceInfo) -> bool:
        return self.rounds * _ROUND_BYTES + _STATIC_BYTES <= device.shared_bytes


def image_share(shape: Sequence[int], dtype: torch.dtype, device: DeviceInfo) -> ImageShare | None:
    """For channels-last [images, channels, height, width]. `None` where they had better take two passes."""
    images, channels, height, width = shape
    if dtype.itemsize != 2 or channels % VECTOR or channels > _THREADS * VECTOR:
        return None
    few, many = (ImageShare.among(slabs, height * width, channels) for slabs in (2, _MAX_SLABS))
    if images >= _LARGE_BATCH:
        # A block is slow to start, so each should hold all that it can.
        return next((share for share in (few, many) if share.fits(device)), None)
    return many if images <= _SMALL_BATCH and many.rounds <= _FEW_ROUNDS else None


def held_images_spec(dtype: torch.dtype, slabs: int, smooth: bool, rotate: bool) -> KernelSpec:
    source, element = Path(__file__).with_name("held_images.cu"), ELEMENT_TYPES[dtype]
    return KernelSpec.of(source, "held_images", ELEMENT=element, SLABS=slabs, SMOOTH=smooth, ROTATE=rotate)


class HeldImagePass:
    """Does the work of an `ImagePass` that encodes and has no norm, for inputs like the channels-last `x`."""

    def __init__(
        self, x: torch.Tensor, share: ImageShare, input_scale: torch.Tensor | None, rotate: bool
    ) -> None:
        images, channels, height, width = x.shape
        self.scratch_bytes = 256 * ceil_div(4 * images, 256)
        self._launch = Launch(
            load_kernel(held_images_spec(x.dtype, share.slabs, input_scale is not None, rotate), x.device),
            HeldImagesParams,
            grid=images * share.slabs,
            block=_THREADS,
            shared_bytes=share.rounds * _ROUND_BYTES,
            cluster=share.slabs,
            overlap=True,
        )
        params = self._launch.params
        params.input_scale, params.rounds = address_of(input_scale), share.rounds
        params.pixels, params.channels, params.padded_channels = height * width, channels, aligned(channels)

    def run(self, data: int, scratch: int, output: int) -> None:
        """All three are addresses."""
        params = self._launch.params
        params.data, params.scales, params.codes = data, scratch, output
        self._launch()
