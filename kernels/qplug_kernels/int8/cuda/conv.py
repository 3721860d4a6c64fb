"""Runs convolutions as implicit GEMMs over channels-last codes, with no unfolded copy of the input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from qplug_kernels.int8.cuda.cost_model import choose_tile
from qplug_kernels.int8.cuda.gemm import prepare_gemm, tma_can_slide
from qplug_kernels.int8.cuda.held_images import HeldImagePass, image_share
from qplug_kernels.int8.cuda.images import ImagePass
from qplug_kernels.int8.cuda.norms import Norm, with_batch_norm
from qplug_kernels.int8.cuda.problem import VECTOR, Problem
from qplug_kernels.int8.cuda.tiles import Tile
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.weights import Int8Weights
from qplug_kernels.runtime import PlanCache, device_info
from qplug_kernels.steps import FusingRunner, Steps


def _is_planar(x: torch.Tensor) -> bool:
    if x.is_contiguous():
        return True
    if x.is_contiguous(memory_format=torch.channels_last):
        return False
    raise ValueError("the input must be contiguous, in either memory format")


def _strides(channels: int, height: int, width: int, planar: bool) -> tuple[int, ...]:
    image = channels * height * width
    return (image, height * width, width, 1) if planar else (image, 1, width * channels, channels)


class ConvRunner(FusingRunner):
    """Maps 16-byte aligned [images, C, H, W] to [images, N, H', W'], in the same dtype and memory format.

    A window that TMA cannot describe (a stride over 8, a reach over 127 pixels) runs on "sm80", and
    `implementation` says so. The rest is for fused blocks in a 16-bit dtype; see `can_fuse` and `can_add`:

    norm: a GroupNorm to apply first.
    addend (of a call): added to the output; either channels-last and like it, or a contiguous [images, N].

    With either, the output is channels-last whatever the input is.

    relu: applied last.

    `tile` overrides the cost model.
    """

    known_steps = frozenset({"norm", "activation", "batch_norm", "relu"})

    def __init__(
        self,
        weights: Int8Weights,
        geometry: ConvGeometry,
        kernel: str,
        norm: Norm | None = None,
        tile: Tile | None = None,
        relu: bool = False,
    ) -> None:
        self.relu = relu
        self.implementation = kernel if tma_can_slide(geometry) else "sm80"
        self.weights = weights
        self.geometry = geometry
        self.norm = norm
        self.tile = tile
        self.device = weights.values.device
        self._cache: PlanCache[_Plan] = PlanCache()

    @staticmethod
    def can_fuse(weights: Int8Weights, norm: Norm | None) -> bool:
        """Whether this layer can take an addend, and this norm."""
        return weights.out_features % VECTOR == 0 and (
            norm is None or len(norm.weight) == weights.in_features
        )

    def fuse_steps(self, dtype: torch.dtype, steps: Steps) -> Callable[..., torch.Tensor] | None:
        norm, activation, batch_norm = steps.norm, steps.activation, steps.batch_norm
        described = (
            Norm.of(norm, dtype, self.device, bool(activation)) if type(norm) is nn.GroupNorm else None
        )
        if ((norm or activation) and not described) or activation not in (None, "silu"):
            return None
        if not self.can_fuse(self.weights, described):
            return None
        weights = self.weights if batch_norm is None else with_batch_norm(self.weights, batch_norm)
        return ConvRunner(weights, self.geometry, self.implementation, described, relu=steps.relu).run_and_add

    def run_and_add(self, x: torch.Tensor, addend: torch.Tensor | None = None) -> torch.Tensor:
        """Like a call, but an addend that must be broadcast or cast is added afterwards."""
        if addend is None or self.can_add(x, addend):
            return self(x, addend)
        if self.relu:
            raise ValueError("an addend that comes before a ReLU must be like the output")
        return self(x) + (addend[:, :, None, None] if addend.ndim == 2 else addend)

    def can_add(self, x: torch.Tensor, addend: torch.Tensor) -> bool:
        """Whether `addend` has a shape, dtype and device that a call with the channels-last `x` can add."""
        leading = (x.shape[0], self.weights.out_features)
        shapes = (leading, (*leading, *self.geometry.output_size(x.shape[2], x.shape[3])))
        return addend.shape in shapes and (addend.dtype, addend.device) == (x.dtype, x.device)

    def __call__(self, x: torch.Tensor, addend: torch.Tensor | None = None) -> torch.Tensor:
        key = (x.shape, x.stride(), x.dtype, 0 if addend is None else addend.ndim)
        plan = self._cache.plans.get(key) or self._cache.add(key, _Plan(self, x, key[-1]))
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
            planar=self.norm is None and not addend and _is_planar(x),
            addend=addend,
            relu=self.relu,
        )


class _Plan:
    """The launches for one input shape, with everything but the addresses filled in."""

    def __init__(self, runner: ConvRunner, x: torch.Tensor, addend_axes: int) -> None:
        images, _, height, width = x.shape
        problem = runner.problem(x, addend_axes > 0)
        problem = replace(problem, addend=False, shift=True) if addend_axes == 2 else problem
        tile = runner.tile or choose_tile(problem, runner.implementation, device_info(x.device))
        self._gemm = prepare_gemm(problem, [runner.weights], tile)
        self._gemm.slide_over(runner.geometry, images, height, width)
        output = self._gemm.outputs[0]
        output.shared_span, output.shared_stride = problem.pixels, problem.channels
        output_size = runner.geometry.output_size(height, width)
        self._output_shape = (images, problem.channels, *output_size)
        self._output_strides = _strides(problem.channels, *output_size, problem.planar)

        self._transposes = runner.weights.rotated and _is_planar(x)
        self._quantize = _quantize_pass(runner, x, planar=_is_planar(x) and not self._transposes)
        code_bytes = images * height * width * problem.tap_features
        self._scratch_shape = ((self._quantize.scratch_bytes + code_bytes) // x.dtype.itemsize,)

    def run(self, x: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        if self._transposes:
            x = x.contiguous(memory_format=torch.channels_last)
        scratch = x.new_empty(self._scratch_shape)
        scales = scratch.data_ptr()
        codes = scales + self._quantize.scratch_bytes
        self._quantize.run(x.data_ptr(), scales, codes)
        self._gemm.read_codes(codes, scales)
        result = x.new_empty_strided(self._output_shape, self._output_strides)
        output = self._gemm.outputs[0]
        output.data = result.data_ptr()
        if addend is not None:
            output.addend = output.shared = addend.data_ptr()
        self._gemm.launch()
        return result


def _quantize_pass(runner: ConvRunner, x: torch.Tensor, planar: bool) -> ImagePass | HeldImagePass:
    weights = runner.weights
    can_hold = runner.implementation == "sm90" and runner.norm is None and not planar
    if can_hold and (share := image_share(x.shape, x.dtype, device_info(x.device))):
        return HeldImagePass(x, share, weights.input_scale, weights.rotated)
    return ImagePass(x, planar, weights.input_scale, runner.norm, True, weights.rotated)


_group_norms: PlanCache[ImagePass] = PlanCache()


def group_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    """A GroupNorm alone, which must suit `x`: 16-byte aligned [images, C, H, W] to channels-last."""
    key = (x.shape, x.stride(), x.dtype, x.device, norm.groups, norm.silu)
    plan = _group_norms.plans.get(key) or _group_norms.add(
        key, ImagePass(x, _is_planar(x), None, norm, encode=False)
    )
    plan.normalize_with(norm)
    scratch = x.new_empty(plan.scratch_bytes, dtype=torch.uint8)
    result = torch.empty_like(x, memory_format=torch.channels_last)
    plan.run(x.data_ptr(), scratch.data_ptr(), result.data_ptr())
    return result
