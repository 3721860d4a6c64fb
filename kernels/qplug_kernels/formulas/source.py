"""Writes the part of a kernel that is a formula's own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from qplug_kernels.formulas.formula import VECTOR, Formula, Operand, Term
from qplug_kernels.int8.weights import aligned
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec
from qplug_kernels.runtime.params import ceil_div

TYPES = {**ELEMENT_TYPES, torch.float64: "double"}
_BLOCK_THREADS = 128
_ROW_THREADS = (8, 16, 32, *range(64, 1025, 32))
# With fewer a thread has too few loads in flight, and with more a multiprocessor too few threads.
_BEST_VECTORS = 3.5


@dataclass(frozen=True)
class Share:
    """`threads` hold a row, each with `vectors[i]` times 8 columns of segment i."""

    threads: int
    vectors: tuple[int, ...]

    @property
    def rows(self) -> int:
        """A block takes this many rows."""
        return max(_BLOCK_THREADS // self.threads, 1)


@functools.cache
def row_share(formula: Formula) -> Share:
    """Choose a share that wastes few lanes and keeps each head within a warp."""
    widths = [aligned(each.width) if formula.rounding else each.width for each in formula.segments]
    averaged = [
        each for each in formula.segments if any(term.operation == "head_mean" for term in each.terms)
    ]
    least = max((each.head_width // VECTOR for each in averaged), default=0)
    shares = [
        Share(threads, tuple(ceil_div(width, VECTOR * threads) for width in widths))
        for threads in _ROW_THREADS
        if threads >= least
    ]

    def cost(share: Share) -> float:
        vectors = sum(share.vectors)
        return vectors * share.threads * (1 + 0.02 * (vectors - _BEST_VECTORS) ** 2)

    return min(shares, key=cost)


@functools.cache
def formula_spec(formula: Formula) -> KernelSpec:
    share, rounding = row_share(formula), formula.rounding
    return KernelSpec.of(
        Path(__file__).with_name("formula.cu"),
        "formula",
        formula_function("compute", formula, share),
        **formula_macros([formula], share, share.threads * share.rows),
        ROUND=rounding is not None,
        SMOOTH=rounding is not None and rounding.smooth,
        ROTATE=rounding is not None and rounding.rotate,
    )


def input_counts(formulas: Sequence[Formula]) -> tuple[int, int]:
    """Give the numbers of operands and of constants for which a kernel with these formulas has room."""
    return max(len(each.operands) for each in formulas), max(1, *(each.constant_count for each in formulas))


def formula_macros(formulas: Sequence[Formula], share: Share, block_threads: int) -> dict[str, int]:
    """Give the macros of `formula.cuh`, for formulas of one width."""
    operands, constants = input_counts(formulas)
    return {
        "ROW_THREADS": share.threads,
        "ROW_VECTORS": sum(share.vectors),
        "BLOCK_THREADS": block_threads,
        "OPERANDS": operands,
        "CONSTANTS": constants,
        "COLUMNS": formulas[0].width,
        "CODES_ONLY": all(each.output is None for each in formulas),
    }


def formula_function(function: str, formula: Formula, share: Share) -> str:
    """All loads come first and all stores last, so that the loads are in flight together."""
    types, loads, terms, stores = [], [], [], []
    column = vector = 0
    for index, (segment, vectors) in enumerate(zip(formula.segments, share.vectors, strict=True)):
        name = f"S{index}"
        types.append(
            f"using {name} = Segment<{column}, {segment.width}, {segment.head_width}, {vector}, {vectors}>;"
        )
        column, vector = column + segment.width, vector + vectors
        for number in sorted(
            {term.arguments[0] for term in segment.terms if term.operation in ("even", "odd")}
        ):
            kind = _operand_type(formula.operands[number])
            loads.append(
                f"const auto s{index}x{number} = {name}::load<{kind}>(inputs.operands[{number}], row);"
            )
        for number, term in enumerate(segment.terms):
            terms.append(f"const auto s{index}t{number} = {_expression(term, index)};")
        results = f"s{index}t{segment.even}, s{index}t{segment.odd}"
        stores.append(f"{name}::keep({results}, share);")
        if formula.output:
            stores.append(f"{name}::store<{_operand_type(formula.output)}>(share, output, row);")
    body = "\n  ".join([*types, *loads, *terms, *stores])
    parameters = "const Inputs& inputs, const Place& output, Row row, float* scratch, RowShare& share"
    return f"DEVICE void {function}({parameters}) {{\n  {body}\n}}\n"


def _operand_type(operand: Operand) -> str:
    facts = (TYPES[operand.dtype], operand.pair_stride, int(operand.whole_vectors), operand.heads)
    return f"Operand<{', '.join(map(str, facts))}>"


def _expression(term: Term, segment: int) -> str:
    if term.operation in ("even", "odd"):
        return f"s{segment}x{term.arguments[0]}.{term.operation}"
    if term.operation == "constant":
        return f"S{segment}::filled(inputs.constants[{term.arguments[0]}])"
    arguments = ", ".join(f"s{segment}t{number}" for number in term.arguments)
    if term.operation.endswith("_mean"):
        return f"S{segment}::{term.operation}({arguments}, scratch)"
    return f"each<op::{term.operation}>({arguments})"
