"""A formula's arithmetic in plain torch, for any device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.formulas.formula import Codes, Place, Rows, Segment
from qplug_kernels.int8.reference import quantize_groups
from qplug_kernels.int8.rotation import rotate

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum", "neg")},
    **{name: getattr(torch, name) for name in ("rsqrt", "sqrt", "tanh", "erf", "sigmoid")},
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "row_mean": lambda even, odd: (even + odd).mean((2, 3), keepdim=True).expand_as(even) / 2,
    "head_mean": lambda even, odd: (even + odd).mean(3, keepdim=True).expand_as(even) / 2,
}


class ReferenceKernel:
    """Is called like a `FormulaKernel`."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __call__(self, operands: Sequence[Tensor], output: Tensor | None, codes: Codes | None) -> None:
        rows, formula = self._rows, self._rows.formula
        result = torch.cat([self._segment(segment, operands) for segment in formula.segments], dim=2)
        if output is not None and rows.output is not None:
            heads = formula.segments[0].heads
            target = self._window(output, rows.output, heads, formula.width // heads, 1)
            target.copy_(result.view(target.shape))
        if codes is not None and formula.rounding is not None:
            smoothed = result if codes.input_scale is None else result * codes.input_scale
            padded = functional.pad(smoothed, (0, codes.values.shape[-1] - formula.width)).flatten(0, 1)
            values, scales = quantize_groups(rotate(padded) if formula.rounding.rotate else padded)
            for whole, part in ((codes.values, values), (codes.scales, scales)):
                target = whole.view(rows.outer, rows.all_tokens, -1).narrow(1, rows.first_token, rows.tokens)
                target.copy_(part.view(target.shape))

    def _segment(self, segment: Segment, operands: Sequence[Tensor]) -> Tensor:
        """float32 [outer, tokens, width]. Each term is [outer, tokens, heads, pairs]."""
        rows, pairs = self._rows, segment.head_width // 2
        values: list[Tensor] = []
        for term in segment.terms:
            number = term.arguments[0]
            if term.operation in ("even", "odd"):
                stride, skip = rows.formula.operands[number].pair_stride, term.operation == "odd"
                value = self._window(
                    operands[number], rows.places[number], segment.heads, pairs, stride, skip
                )
            elif term.operation == "constant":
                shape = (rows.outer, rows.tokens, segment.heads, pairs)
                value = operands[0].new_full(shape, rows.constants[number], dtype=torch.float32)
            else:
                value = FUNCTIONS[term.operation](*(values[each] for each in term.arguments))
            values.append(value.float())
        return torch.stack([values[segment.even], values[segment.odd]], dim=4).flatten(2)

    def _window(
        self, tensor: Tensor, place: Place, heads: int, count: int, stride: int, skip: int = 0
    ) -> Tensor:
        return tensor.as_strided(
            (self._rows.outer, self._rows.tokens, heads, count),
            (place.outer, place.token, place.head, stride),
            tensor.storage_offset() + place.offset + skip,
        )
