"""Runs a weight-only layer on a CPU: by torch's 4-bit kernel for few rows, and decoded in parts for many.

That kernel gives each group a scale and an offset. Narrow integers fit as they are. Wider ones, and tables of
integers or halves, fit as two digits of 4 bits, which both multiply the input.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.cpu_support import cpu_obstacle
from qplug_kernels.weight_only.layout import TILE_FEATURES, pack_codes, unpack_codes
from qplug_kernels.weight_only.unpacking import Tiles, Unpacking, codes_of, indices_of

_MIN_CODE = -8
_MIN_GROUP, _MAX_GROUP = 32, 256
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


class _Integers(NamedTuple):
    """A format's levels as numbers of 8 bits. Each level is its number times `unit`, plus `base`."""

    numbers: Sequence[int]
    unit: float = 1
    base: int = 0


def _as_integers(levels: Sequence[float]) -> _Integers | None:
    if isinstance(levels, range):
        middle = len(levels) // 2
        return _Integers(range(-middle, len(levels) - middle), base=levels[middle])
    for unit in (1, 0.5):
        if all(level % unit == 0 and -128 <= level / unit < 128 for level in levels):
            return _Integers([int(level / unit) for level in levels], unit)
    return None


def obstacle() -> str | None:
    """Why all layers must run on the reference."""
    return cpu_obstacle(_OPERATORS) or (None if _checked_layout() else f"{_OPERATORS[1]} failed its check")


def format_obstacle(unpacking: Unpacking) -> str | None:
    """Why layers of one format must run on the reference."""
    if _as_integers(unpacking.levels) is None:
        return "torch's kernel cannot hold this format's levels"
    return f"torch's kernel needs groups of {_MIN_GROUP}" if unpacking.scaling.group % _MIN_GROUP else None


class CpuRunner:
    """torch's kernel is quick only in BF16, so it gets every input, the scales and the offsets in that.

    `factors` gives the FP32 scales [N, groups], and what is subtracted from each level times its scale, or
    `None`. It must not hold the codes, which the layer frees.
    """

    implementation = "cpu"

    def __init__(
        self, weight: Tiles, factors: Callable[[], tuple[Tensor, Tensor | None]], bias: Tensor | None
    ) -> None:
        layout, integers = _checked_layout(), _as_integers(weight.unpacking.levels)
        assert layout is not None and integers is not None
        self._layout, self._factors, self._levels = layout, factors, weight.unpacking.levels
        self._outputs, self._features = weight.out_features, weight.in_features
        self._bias = None if bias is None else bias.detach()
        self._padding = -self._features % TILE_FEATURES
        self._stored_group = weight.unpacking.scaling.group
        self._group = math.gcd(self._stored_group, self._features + self._padding, _MAX_GROUP)
        self._integers = integers
        self._is_wide = integers.numbers[0] < _MIN_CODE or integers.numbers[-1] >= -_MIN_CODE

        places = indices_of(unpack_codes(weight.codes, self._outputs, self._features), self._levels)
        places = functional.pad(places, (0, self._padding, 0, -self._outputs % _CHANNELS))
        self._part = max(_PART_WEIGHTS // (places.shape[1] * _CHANNELS), 1) * _CHANNELS
        numbers = torch.tensor(integers.numbers, dtype=torch.int8, device="cpu")
        parts = (_look_up(numbers, part) for part in places.split(self._part))
        self._packed = torch.cat([_pack(self._digits(part)) for part in parts])
        scales, offsets = self._by_group()
        self._has_offsets = offsets is not None
        self._pairs = _paired(scales, torch.zeros_like(scales) if offsets is None else offsets)
        if self._is_wide:
            self._pairs = torch.cat([self._pairs, _paired(16 * scales, -_MIN_CODE * scales)])
        self._dtype = torch.bfloat16 if _has_bf16_products() else torch.float32
        self.extra_bytes = self._packed.nbytes + self._pairs.nbytes

    def __call__(self, input: Tensor) -> Tensor:
        rows = input.view(-1, self._features)
        if self._padding:
            rows = functional.pad(rows, (0, self._padding))
        if rows.shape[0] <= _FEW_ROWS[self._dtype]:
            rows = rows.bfloat16().repeat(1, 2) if self._is_wide else rows.bfloat16()
            output = torch._weight_int4pack_mm_for_cpu(rows, self._packed, self._group, self._pairs)
        else:
            output = self._multiply_decoded(rows.to(self._dtype))
        if output.shape[1] > self._outputs:
            output = output[:, : self._outputs].contiguous()
        output = output.to(input.dtype)
        return (output if self._bias is None else output.add_(self._bias)).view(*input.shape[:-1], -1)

    def restore(self) -> Tensor:
        """Rebuild the stored codes."""
        levels, by_byte = self._levels, torch.zeros(256, dtype=torch.uint8, device="cpu")
        stored = codes_of(torch.arange(len(levels), device="cpu").to(torch.uint8), levels)
        by_byte[list(self._integers.numbers)] = stored
        parts = (self._numbers(part).view(torch.uint8) for part in self._packed.split(self._part))
        codes = torch.cat([_look_up(by_byte, part) for part in parts], 1).T[: self._outputs, : self._features]
        zero = int(stored[levels.index(min(levels, key=abs))])
        return pack_codes(codes, (len(levels) - 1).bit_length(), zero)

    def _digits(self, numbers: Tensor) -> Tensor:
        """Split int8 [n, K] into digits from -8 to 7. A wide number is 8 + low + 16 x high."""
        return torch.cat([(numbers & 15) + _MIN_CODE, numbers >> 4], 1) if self._is_wide else numbers

    def _numbers(self, packed: Tensor) -> Tensor:
        """The int8 [K, n] of some channels that `_digits` was given."""
        digits = self._layout.unpack(packed)
        if not self._is_wide:
            return digits
        low, high = digits.chunk(2)
        return low.sub_(_MIN_CODE).add_(high, alpha=16)

    def _by_group(self) -> tuple[Tensor, Tensor | None]:
        """The numbers' scales and offsets, as FP32 [the kernel's groups, padded N]."""
        scales, subtracted = self._factors()
        offsets = None if subtracted is None else -subtracted
        if level := self._integers.base:
            offsets = level * scales if offsets is None else offsets.add_(scales, alpha=level)
        starts = torch.arange(0, self._features + self._padding, self._group, device="cpu")
        groups = (starts // self._stored_group).clamp_(max=scales.shape[1] - 1)

        def arranged(numbers: Tensor) -> Tensor:
            return functional.pad(numbers.T[groups], (0, len(self._packed) - self._outputs))

        return arranged(scales).mul_(self._integers.unit), None if offsets is None else arranged(offsets)

    def _by_group_in(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The kernel's pairs hold the BF16 ones. Keeping FP32 ones would add to the layer's size."""
        if dtype != torch.bfloat16:
            return self._by_group()
        pairs = self._pairs[: (self._features + self._padding) // self._group]
        return pairs[..., 0].contiguous(), pairs[..., 1].contiguous() if self._has_offsets else None

    def _multiply_decoded(self, rows: Tensor) -> Tensor:
        outputs, (scales, offsets) = [], self._by_group_in(rows.dtype)
        for start in range(0, len(self._packed), self._part):
            part = slice(start, start + self._part)
            weight = self._numbers(self._packed[part]).to(rows.dtype)
            groups = weight.view(len(scales), self._group, -1).mul_(scales[:, None, part])
            if offsets is not None:
                groups.add_(offsets[:, None, part])
            outputs.append(rows @ weight)
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.int().flatten()).view(places.shape)


def _pack(codes: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes.int().sub_(_MIN_CODE).contiguous(), 1)


def _paired(scales: Tensor, offsets: Tensor) -> Tensor:
    """From two of [groups, N] to the kernel's BF16 [groups, N, 2]."""
    return torch.stack([scales, offsets], 2).bfloat16()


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
        output = torch._weight_int4pack_mm_for_cpu(
            rows.bfloat16(), packed, group, _paired(scales, 0 * scales)
        )
        layouts = [layout for layout in _LAYOUTS if torch.equal(layout.unpack(packed), codes.T)]
    except RuntimeError:
        return None
    return layouts[0] if layouts and torch.equal(output, exact.bfloat16()) else None
