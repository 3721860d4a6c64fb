"""Runs convolutions as implicit GEMMs over channels-last codes, with no unfolded copy of the input."""

from __future__ import annotations

import torch

from qplug_kernels.int8.cuda.cost_model import choose_tile
from qplug_kernels.int8.cuda.gemm import prepare_gemm, tma_can_slide
from qplug_kernels.int8.cuda.images import ImagePass
from qplug_kernels.int8.cuda.norms import Norm
from qplug_kernels.int8.cuda.problem import Problem
from qplug_kernels.int8.cuda.tiles import Tile
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.weights import Int8Weights
from qplug_kernels.runtime import PlanCache, device_info


def _is_planar(x: torch.Tensor) -> bool:
    if x.is_contiguous():
        return True
    if x.is_contiguous(memory_format=torch.channels_last):
        return False
    raise ValueError("the input must be contiguous, in either memory format")


def _strides(channels: int, height: int, width: int, planar: bool) -> tuple[int, ...]:
    image = channels * height * width
    return (image, height * width, width, 1) if planar else (image, 1, width * channels, channels)


class ConvRunner:
    """Maps 16-byte aligned [images, C, H, W] to [images, N, H', W'], in the same dtype and memory format.

    A window that TMA cannot describe (a stride over 8, a reach over 127 pixels) runs on "sm80", and
    `implementation` says so. The rest is for fused blocks, and needs a 16-bit dtype and that 8 divides C and N:

    norm: a GroupNorm to apply first. The output is then channels-last, whatever the input is.
    addend (of a call): added to a channels-last output; either like it, or a contiguous [images, N].

    `tile` overrides the cost model.
    """

    def __init__(
        self,
        weights: Int8Weights,
        geometry: ConvGeometry,
        kernel: str,
        norm: Norm | None = None,
        tile: Tile | None = None,
    ) -> None:
        self.implementation = kernel if tma_can_slide(geometry) else "sm80"
        self.weights = weights
        self.geometry = geometry
        self.norm = norm
        self.tile = tile
        self._cache: PlanCache[_Plan] = PlanCache()

    def __call__(self, x: torch.Tensor, addend: torch.Tensor | None = None) -> torch.Tensor:
        key = (x.shape, x.stride(), x.dtype, addend is None)
        plan = self._cache.plans.get(key) or self._cache.add(key, _Plan(self, x, addend is not None))
        return plan.run(x, addend)

    def problem(self, x: torch.Tensor, addend: bool = False) -> Problem:
        weights = self.weights
        height, width = self.geometry.output_size(x.shape[2], x.shape[3])
        if x.shape[1] != weights.in_features or min(height, width) < 1:
            raise ValueError(
                f"this layer takes {weights.in_features} channels of images no smaller than its kernel, "
                f"not {tuple(x.shape)}"
            )
        return Problem(
            tokens=x.shape[0] * height * width,
            channels=weights.out_features,
            features=weights.in_features,
            sparse=weights.sparse,
            dtype=x.dtype,
            bias_dtype=x.dtype if weights.bias is None else weights.bias.dtype,
            taps=weights.taps,
            pixels=height * width,
            planar=self.norm is None and _is_planar(x),
            addend=addend,
        )


class _Plan:
    """The launches for one input shape, with everything but the addresses filled in."""

    def __init__(self, runner: ConvRunner, x: torch.Tensor, addend: bool) -> None:
        images, _, height, width = x.shape
        problem = runner.problem(x, addend)
        tile = runner.tile or choose_tile(problem, runner.implementation, device_info(x.device))
        self._gemm = prepare_gemm(problem, [runner.weights], tile)
        self._gemm.slide_over(runner.geometry, images, height, width)
        self._pixels = problem.pixels
        output_size = runner.geometry.output_size(height, width)
        self._output_shape = (images, problem.channels, *output_size)
        self._output_strides = _strides(problem.channels, *output_size, problem.planar)

        self._quantize = ImagePass(x, _is_planar(x), runner.weights.input_scale, runner.norm, encode=True)
        code_bytes = images * height * width * problem.tap_features
        self._scratch_shape = ((self._quantize.scratch_bytes + code_bytes) // x.dtype.itemsize,)

    def run(self, x: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        scratch = x.new_empty(self._scratch_shape)
        scales = scratch.data_ptr()
        codes = scales + self._quantize.scratch_bytes
        self._quantize.run(x.data_ptr(), scales, codes)
        self._gemm.read_codes(codes, scales)
        result = x.new_empty_strided(self._output_shape, self._output_strides)
        output = self._gemm.outputs[0]
        output.data = result.data_ptr()
        if addend is not None:
            output.addend, output.addend_span = addend.data_ptr(), self._pixels if addend.ndim == 2 else 1
        self._gemm.launch()
        return result


class GroupNormRunner:
    """A GroupNorm alone: 16-byte aligned [images, C, H, W] in either memory format to channels-last."""

    def __init__(self, norm: Norm) -> None:
        self.norm = norm
        self._cache: PlanCache[ImagePass] = PlanCache()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        key = (x.shape, x.stride(), x.dtype)
        plan = self._cache.plans.get(key) or self._cache.add(key, self._plan(x))
        scratch = x.new_empty(plan.scratch_bytes, dtype=torch.uint8)
        result = torch.empty_like(x, memory_format=torch.channels_last)
        plan.run(x.data_ptr(), scratch.data_ptr(), result.data_ptr())
        return result

    def _plan(self, x: torch.Tensor) -> ImagePass:
        if x.shape[1] != len(self.norm.weight):
            raise ValueError(f"this norm takes {len(self.norm.weight)} channels, not {x.shape[1]}")
        return ImagePass(x, _is_planar(x), None, self.norm, encode=False)
