"""Runs a 4-bit layer on a CPU: torch's kernel for few rows, and a product of decoded weights for many."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.cpu_support import cpu_obstacle
from qplug_kernels.weight_only.layout import TILE_FEATURES, pack_codes, unpack_codes
from qplug_kernels.weight_only.unpacking import Tiles

_MIN_CODE = -8
_OPERATORS = ("aten::_convert_weight_to_int4pack_for_cpu", "aten::_weight_int4pack_mm_for_cpu")
# A multiple of every layout's block, so that no block is short and packed in another way.
_CHANNELS = 64
# Weights are packed and decoded in parts of about this many, which stay in the processor's cache.
_PART_WEIGHTS = 2**20
# The most rows for torch's kernel, which decodes anew for every four, by the dtype of the other product.
_FEW_ROWS = {torch.bfloat16: 64, torch.float32: 256}


class _Layout(NamedTuple):
    """torch packs as [N / block, K, block / 2]. A byte holds channels half a block apart, or neighbours."""

    block: int
    halves: bool

    def unpack(self, packed: Tensor) -> Tensor:
        """From uint8 [n, K / 2] to the codes as int8 [K, n]."""
        blocks = packed.view(len(packed) // self.block, -1, self.block // 2)
        nibbles = [(blocks & 15).transpose(0, 1), (blocks >> 4).transpose(0, 1)]
        return torch.stack(nibbles, 2 if self.halves else 3).flatten(1).view(torch.int8).add_(_MIN_CODE)


# Those of AVX-512, of AVX2, and of builds without either.
_LAYOUTS = (_Layout(64, True), _Layout(32, True), *(_Layout(block, False) for block in (64, 32, 16)))


def obstacle() -> str | None:
    """Why 4-bit layers must run on the reference."""
    return cpu_obstacle(_OPERATORS) or (None if _checked_layout() else f"{_OPERATORS[1]} failed its check")


class CpuRunner:
    """torch's kernel is quick only in BF16, so it gets every input, and the scales, in that."""

    implementation = "cpu"

    def __init__(self, weight: Tiles, bias: Tensor | None) -> None:
        layout = _checked_layout()
        assert layout is not None
        self._layout, self._group = layout, weight.unpacking.scaling.group
        self._outputs, self._features = weight.out_features, weight.in_features
        self._bias = None if bias is None else bias.detach()
        self._padding = -self._features % TILE_FEATURES
        codes = unpack_codes(weight.codes, self._outputs, self._features).view(torch.int8) + _MIN_CODE
        codes = functional.pad(codes, (0, self._padding, 0, -self._outputs % _CHANNELS))
        self._part = max(_PART_WEIGHTS // (codes.shape[1] * _CHANNELS), 1) * _CHANNELS
        self._packed = torch.cat([_pack(part) for part in codes.split(self._part)])
        self._scales = weight.scales
        self._pairs = _with_zeros(self._scales_by_group())
        self._dtype = torch.bfloat16 if _has_bf16_products() else torch.float32
        self.extra_bytes = self._packed.nbytes + self._pairs.nbytes

    def __call__(self, input: Tensor) -> Tensor:
        rows = input.view(-1, self._features)
        if self._padding:
            rows = functional.pad(rows, (0, self._padding))
        if rows.shape[0] <= _FEW_ROWS[self._dtype]:
            output = torch._weight_int4pack_mm_for_cpu(
                rows.bfloat16(), self._packed, self._group, self._pairs
            )
        else:
            output = self._multiply_decoded(rows.to(self._dtype))
        if output.shape[1] > self._outputs:
            output = output[:, : self._outputs].contiguous()
        output = output.to(input.dtype)
        return (output if self._bias is None else output.add_(self._bias)).view(*input.shape[:-1], -1)

    def restore(self) -> Tensor:
        """Rebuild the stored codes."""
        codes = self._layout.unpack(self._packed).T[: self._outputs, : self._features]
        return pack_codes((codes - _MIN_CODE).view(torch.uint8), 4, -_MIN_CODE)

    def _scales_by_group(self) -> Tensor:
        """The scales as FP16 [groups, padded N]."""
        scales = self._scales.transpose(0, 1).flatten(1)
        return functional.pad(scales, (0, len(self._packed) - scales.shape[1]))

    def _multiply_decoded(self, rows: Tensor) -> Tensor:
        outputs, all_scales = [], self._scales_by_group().to(rows.dtype)
        for packed, scales in zip(
            self._packed.split(self._part), all_scales.split(self._part, 1), strict=True
        ):
            weight = self._layout.unpack(packed).to(rows.dtype)
            weight.view(len(scales), self._group, -1).mul_(scales[:, None])
            outputs.append(rows @ weight)
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _pack(codes: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes.int().sub_(_MIN_CODE).contiguous(), 1)


def _with_zeros(scales: Tensor) -> Tensor:
    """From [groups, N] to the kernel's BF16 [groups, N, 2], where an offset stands beside each scale."""
    return torch.stack([scales, torch.zeros_like(scales)], 2).bfloat16()


def _has_bf16_products() -> bool:
    # oneDNN also claims BF16 where it only emulates it, and the processor's flags miss ONEDNN_MAX_CPU_ISA.
    flags = torch.cpu.get_capabilities()
    native = any(flags.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@functools.cache
def _checked_layout() -> _Layout | None:
    """The layout in which this torch packs, if its kernel also gives the exact product of small integers."""
    generator, group = torch.Generator().manual_seed(0), 32

    def draw(least: int, most: int, *shape: int) -> Tensor:
        return torch.randint(least, most + 1, shape, generator=generator, dtype=torch.int8, device="cpu")

    codes, rows = draw(-8, 7, 2 * _CHANNELS, 2 * group), draw(-1, 1, 5, 2 * group)
    scales = draw(-2, 2, 2, 2 * _CHANNELS)
    exact = rows.double() @ (codes.T * scales.repeat_interleave(group, 0)).double()
    try:
        packed = _pack(codes)
        output = torch._weight_int4pack_mm_for_cpu(rows.bfloat16(), packed, group, _with_zeros(scales))
        layouts = [layout for layout in _LAYOUTS if torch.equal(layout.unpack(packed), codes.T)]
    except RuntimeError:
        return None
    return layouts[0] if layouts and torch.equal(output, exact.bfloat16()) else None
