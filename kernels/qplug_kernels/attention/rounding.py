"""Launches the passes that compute queries, keys and values from formulas, and store them as codes."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from qplug_kernels.attention.reference import TILE
from qplug_kernels.formulas.formula import VECTOR, Formula, Operand, Place, Rows, Segment, Term
from qplug_kernels.formulas.launch import Places, inputs_type
from qplug_kernels.formulas.source import Share, formula_function, formula_macros, input_counts
from qplug_kernels.runtime import KernelSpec, Launch, load_kernel
from qplug_kernels.runtime.params import ceil_div, floats, integers, pointers, structure

SOURCES = Path(__file__).with_name("cuda")
Rounded = structure("Rounded", pointers("queries keys values query_scales tile_scales centers handed_on"))
# The queries, the keys and the values. Each has one stretch of tokens after another, which `can_round`.
Sources = Sequence[Sequence[Rows]]
# For each of those stretches, the tensors that its operands lie in.
Operands = Sequence[Sequence[Sequence[Tensor]]]
_ROLES = ("queries", "keys", "values")
_THREAD_TOKENS = 4


def stored_rows(tensor: Tensor) -> Rows:
    """Describe a [B, H, L, D] whose rows begin at multiples of 16 bytes as the formula that only loads it."""
    (batch, heads, tokens, width), (outer, head, token, _) = tensor.shape, tensor.stride()
    segment = Segment(heads, width, (Term("even", (0,)), Term("odd", (0,))), 0, 1)
    formula = Formula((segment,), (Operand(tensor.dtype, 2, True, "APART"),), 0, None, None)
    return Rows(formula, batch, tokens, (Place(0, outer, token, head),), (), None, 0, tokens)


def can_round(rows: Rows, in_tiles: bool) -> bool:
    """Whether a block that sees one head can compute these. Keys and values are rounded `in_tiles`."""
    segment, *others = rows.formula.segments
    spans_heads = others or any(term.operation == "row_mean" for term in segment.terms)
    return not (spans_heads or (in_tiles and rows.first_token % TILE))


def rounding_spec(entry: str, formulas: Sequence[Formula]) -> KernelSpec:
    formulas = list(map(_of_one_head, formulas))
    width = formulas[0].width
    share = Share(width // VECTOR, (1,))
    functions = (
        formula_function(f"compute_{role}", each, share) for role, each in zip(_ROLES, formulas, strict=True)
    )
    macros = formula_macros(formulas, share, _block_threads(width))
    return KernelSpec.of(SOURCES / "round.cu", entry, "".join(functions), HEAD_WIDTH=width, **macros)


def _of_one_head(formula: Formula) -> Formula:
    """The kernel moves each operand on to its block's head."""
    operands = tuple(replace(operand, heads="ADJACENT") for operand in formula.operands)
    return replace(formula, segments=(replace(formula.segments[0], heads=1),), operands=operands)


def _block_threads(width: int) -> int:
    return TILE // _THREAD_TOKENS * width // VECTOR


@functools.cache
def _params(inputs: type[ctypes.Structure]) -> type[ctypes.Structure]:
    source = structure("Source", [("inputs", inputs)], integers("heads tokens first_token all_tokens"))
    fields = [("sources", source * 3), ("rounded", Rounded)]
    return structure("RoundParams", fields, integers("batch"), floats("query_factor"))


def rounding_passes(sources: Sources, device: torch.device) -> list[RoundingPass]:
    """Give one pass for the centers, from the longest stretches, and then one for each stretch."""
    longest = [stretches.index(max(stretches, key=lambda rows: rows.tokens)) for stretches in sources]
    return [
        RoundingPass("find_centers", sources, longest, device),
        *(RoundingPass("round_tiles", sources, [each] * 3, device) for each in range(max(map(len, sources)))),
    ]


class RoundingPass:
    """Takes the stretch of each source that `numbers` names. A source without that one takes no part."""

    def __init__(self, entry: str, sources: Sources, numbers: Sequence[int], device: torch.device) -> None:
        self._numbers = [min(number, len(each) - 1) for number, each in zip(numbers, sources, strict=True)]
        chosen = [
            replace(each[own], tokens=each[own].tokens if own == number else 0)
            for each, own, number in zip(sources, self._numbers, numbers, strict=True)
        ]
        formulas, batch = [rows.formula for rows in chosen], chosen[0].outer
        queries, keys, _ = (formula.segments[0] for formula in formulas)
        tiles = ceil_div(max(rows.tokens for rows in chosen), TILE)
        self._launch = Launch(
            load_kernel(rounding_spec(entry, formulas), device),
            _params(inputs_type(*input_counts(formulas))),
            grid=(batch * keys.heads, 2, 1) if entry == "find_centers" else (batch * queries.heads, tiles, 3),
            block=_block_threads(keys.head_width),
            overlap=True,
        )
        self._launch.params.batch, self._places = batch, []
        for field, rows in zip(self._launch.params.sources, chosen, strict=True):
            field.heads, field.tokens = rows.formula.segments[0].heads, rows.tokens
            field.first_token, field.all_tokens = rows.first_token, rows.all_tokens
            self._places.append(Places(rows, field.inputs))

    def __call__(self, operands: Operands, rounded: ctypes.Structure, scale: float) -> None:
        for places, stretches, number in zip(self._places, operands, self._numbers, strict=True):
            places.point_at(stretches[number])
        self._launch.params.rounded, self._launch.params.query_factor = rounded, scale / math.log(2)
        self._launch()
