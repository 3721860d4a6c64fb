"""Prepared launches of `images.cu`, the passes over a convolution's input."""

from __future__ import annotations

import itertools
from pathlib import Path

import torch

from qplug_kernels.int8.cuda.norms import Norm
from qplug_kernels.int8.cuda.params import ImagesParams
from qplug_kernels.int8.cuda.problem import VECTOR
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec, Launch, device_info, load_kernel
from qplug_kernels.runtime.params import address_of, ceil_div

_THREADS = 256
_BLOCK_CHANNELS = 64
# What a block loads in one round.
_ROUND_PIXELS = 128
_BLOCKS_FOR_EACH_MULTIPROCESSOR = 4


def image_specs(
    dtype: torch.dtype,
    channels: int,
    planar: bool,
    smooth: bool,
    norm: Norm | None,
    encode: bool,
    rotate: bool = False,
) -> list[KernelSpec]:
    """The kernels to launch, in order."""
    macros: dict[str, str | int] = {
        "ELEMENT": ELEMENT_TYPES[dtype],
        "PLANAR": planar,
        "CHANNELS_ALIGNED": channels % VECTOR == 0,
        "SMOOTH": smooth,
        "ROTATE": rotate,
        "GROUP_NORM": norm is not None,
        "SILU": norm is not None and norm.silu,
        "ENCODE": encode,
    }
    entries = ["channel_statistics", "group_terms"] if norm else []
    entries += ["image_peaks", "write_images"] if rotate or not norm else ["write_images"]
    return [
        KernelSpec(Path(__file__).with_name("images.cu"), name, tuple(macros.items())) for name in entries
    ]


class ImagePass:
    """Turns inputs like `x` ([images, channels, height, width], either memory format) channels-last.

    With `encode` the output is INT8 with the channels padded, and each image's FP32 scale is left at the
    start of the scratch space. Without, it is the normalized input in its own dtype. `rotate` needs an
    input that is channels-last already.
    """

    def __init__(
        self,
        x: torch.Tensor,
        planar: bool,
        input_scale: torch.Tensor | None,
        norm: Norm | None,
        encode: bool,
        rotate: bool = False,
    ) -> None:
        images, channels, height, width = x.shape
        pixels, channel_blocks = height * width, ceil_div(channels, _BLOCK_CHANNELS)
        wanted_blocks = _BLOCKS_FOR_EACH_MULTIPROCESSOR * device_info(x.device).multiprocessors
        # With a norm the slabs ignore the batch size, so that sums, and with them an image's result, do too.
        wanted_slabs = 16 if norm else ceil_div(wanted_blocks, images * channel_blocks)
        slab_pixels = _ROUND_PIXELS * ceil_div(pixels, _ROUND_PIXELS * wanted_slabs)
        slabs = ceil_div(pixels, slab_pixels)
        groups = (norm and norm.groups) or 0
        peak_count = groups if norm and not rotate else slabs * channel_blocks

        norm_entries = images * channels if norm else 0
        sizes = (
            4 * images,
            4 * images * max(peak_count, groups),
            8 * norm_entries,
            16 * slabs * norm_entries,
        )
        *self._offsets, self.scratch_bytes = itertools.accumulate(256 * ceil_div(size, 256) for size in sizes)

        self._launches = []
        for spec in image_specs(x.dtype, channels, planar, input_scale is not None, norm, encode, rotate):
            blocks = images * (groups if spec.entry == "group_terms" else slabs * channel_blocks)
            launch = Launch(load_kernel(spec, x.device), ImagesParams, blocks, _THREADS, overlap=True)
            params = launch.params
            params.input_scale = address_of(input_scale)
            params.pixels, params.channels, params.peak_count = pixels, channels, peak_count
            params.slabs, params.slab_pixels = slabs, slab_pixels
            self._launches.append(launch)
        if norm:
            self.normalize_with(norm)

    def normalize_with(self, norm: Norm) -> None:
        """Take the values of another norm with the same groups."""
        params = self._launches[1].params
        params.norm_weight, params.norm_bias = norm.weight.data_ptr(), address_of(norm.bias)
        params.norm_epsilon, params.groups = norm.epsilon, norm.groups

    def run(self, data: int, scratch: int, output: int) -> None:
        """All three are addresses."""
        peaks, terms, statistics = self._offsets
        for launch in self._launches:
            params = launch.params
            params.data, params.output, params.scales = data, output, scratch
            params.peaks, params.terms, params.statistics = (
                scratch + peaks,
                scratch + terms,
                scratch + statistics,
            )
            launch()
