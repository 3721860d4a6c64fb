"""The arithmetic of `weights.py` in plain torch, for any device."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.int8.geometry import ConvGeometry, is_channels_last
from qplug_kernels.int8.packing import load_rows, row_blocks
from qplug_kernels.int8.rotation import rotate
from qplug_kernels.int8.weights import MAX_CODE, MIN_PEAK, Int8Weights
from qplug_kernels.runtime import fallback_name

# FP32 holds every integer up to 2^24, which is just above 1024 * 127 * 127.
_EXACT_FEATURES = 1024
# Bounds the unfolded copy of a convolution's input.
_PATCH_ELEMENTS = 2**23


def quantize_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Round float32 [G, ...] to int8 codes. Also gives the value of one code in each group, [G, 1, ...]."""
    peak = groups.abs().amax(tuple(range(1, groups.ndim)), keepdim=True).clamp_(min=MIN_PEAK)
    # Beside a Python number torch multiplies by a reciprocal, which rounds differently from a division.
    largest = torch.full_like(peak, MAX_CODE)
    codes = (groups * (largest / peak)).round_().nan_to_num_(0)
    return codes.to(torch.int8), peak / largest


class ExactProduct:
    """Multiplies int8 codes [M, taps * C] with a layer's weights, and gives the sums as float32 [M, N].

    They are exact, at the speed of an FP32 product. `torch._int_mm` is 30 times slower on some CPUs.
    """

    def __init__(self, weights: Int8Weights) -> None:
        self.weights = weights

    def __call__(self, codes: Tensor) -> Tensor:
        inputs, features = codes.float(), codes.shape[1]
        chunks = -(-features // _EXACT_FEATURES)
        sums = inputs.new_empty(len(inputs), self.weights.out_features)
        for rows in row_blocks(self.weights.out_features, features, codes.device):
            block = load_rows(self.weights, rows).float()
            if chunks == 1:
                torch.mm(inputs, block.T, out=sums[:, rows])
            else:
                pairs = zip(inputs.chunk(chunks, 1), block.chunk(chunks, 1), strict=True)
                first, *others = ((left @ right.T).int() for left, right in pairs)
                sums[:, rows] = sum(others, first)
        return sums


class TorchRunner:
    """Quantizes the input and scales the output around the product. `reason` is why no kernel runs."""

    extra_bytes = 0

    def __init__(self, weights: Int8Weights, reason: str | None = None) -> None:
        self.weights = weights
        self.product = ExactProduct(weights)
        self.implementation = f"reference ({reason})" if reason else fallback_name(weights.values.device)

    def _quantize(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """`groups` has its features or channels last."""
        input_scale = self.weights.input_scale
        smoothed = groups.float() if input_scale is None else groups * input_scale
        return quantize_groups(rotate(smoothed) if self.weights.rotated else smoothed)

    def _scale(self, sums: Tensor, step: Tensor) -> Tensor:
        output = sums.mul_(step).mul_(self.weights.scale)
        return output if self.weights.bias is None else output.add_(self.weights.bias.float())


class TorchLinear(TorchRunner):
    def __call__(self, input: Tensor) -> Tensor:
        codes, step = self._quantize(input.reshape(-1, self.weights.in_features))
        output = self._scale(self.product(codes), step)
        return output.to(input.dtype).view(*input.shape[:-1], -1)


class TorchConv(TorchRunner):
    """Multiplies unfolded patches, since torch's own convolutions may use inexact transforms."""

    def __init__(self, weights: Int8Weights, geometry: ConvGeometry, reason: str | None = None) -> None:
        super().__init__(weights, reason)
        self.geometry = geometry

    def __call__(self, input: Tensor) -> Tensor:
        codes, step = self._quantize(input.permute(0, 2, 3, 1))
        patches = self._patches(codes)
        batch, height, width = patches.shape[:3]
        output = torch.empty(
            (batch, self.weights.out_features, height, width),
            dtype=input.dtype,
            device=input.device,
            memory_format=torch.channels_last if is_channels_last(input) else torch.contiguous_format,
        )
        lines = max(_PATCH_ELEMENTS // patches[0, 0].numel(), 1)
        images = max(lines // height, 1)
        for image in range(0, batch, images):
            for line in range(0, height, lines):
                part = (slice(image, image + images), slice(line, line + lines))
                sums = self.product(patches[part].flatten(3).flatten(0, 2))
                sums = sums.unflatten(0, patches[part].shape[:3])
                output.permute(0, 2, 3, 1)[part] = self._scale(sums, step[part[0]])
        return output

    def _patches(self, codes: Tensor) -> Tensor:
        """A view of [B, H, W, C] as [B, output height, output width, kernel height, kernel width, C]."""
        geometry = self.geometry
        (top, left), (bottom, right) = geometry.padding_before, geometry.padding_after
        windows = functional.pad(codes, (0, 0, left, right, top, bottom)).contiguous()
        for axis in (0, 1):
            windows = windows.unfold(1 + axis, geometry.span(axis), geometry.stride[axis])
        return windows[..., :: geometry.dilation[0], :: geometry.dilation[1]].movedim(3, 5)
