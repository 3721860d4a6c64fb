"""Runs a formula's kernel.

Blocks take the rows from the last to the first, to meet what the product before them has left in L2.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from qplug_kernels.formulas.formula import Codes, Rows
from qplug_kernels.formulas.source import formula_spec, input_counts, row_share
from qplug_kernels.runtime import Launch, PlanCache, load_kernel
from qplug_kernels.runtime.params import address_of, ceil_div, integers, pointers, structure

_Place = structure("Place", pointers("data"), [(name, ctypes.c_int64) for name in ("outer", "token", "head")])


@functools.cache
def inputs_type(operands: int, constants: int) -> type[ctypes.Structure]:
    return structure("Inputs", [("operands", _Place * operands), ("constants", ctypes.c_float * constants)])


@functools.cache
def _params(inputs: type[ctypes.Structure]) -> type[ctypes.Structure]:
    return structure(
        "FormulaParams",
        [("inputs", inputs), ("output", _Place)],
        pointers("codes scales input_scale"),
        integers("outer tokens all_tokens"),
    )


class Places:
    """Fills in a launch's `Inputs`, and the `Place` of its output if there is one, but for the addresses."""

    def __init__(self, rows: Rows, inputs: Any, output: Any = None) -> None:
        formula = rows.formula
        inputs.constants[: len(rows.constants)] = rows.constants
        tensors = list(zip(inputs.operands, formula.operands, rows.places, strict=False))
        if formula.output and rows.output:
            tensors.append((output, formula.output, rows.output))
        for field, _, place in tensors:
            field.outer, field.token, field.head = place.outer, place.token, place.head
        self._fields = [(field, place.offset * operand.dtype.itemsize) for field, operand, place in tensors]

    def point_at(self, tensors: Sequence[Tensor]) -> None:
        for (field, offset), tensor in zip(self._fields, tensors, strict=True):
            field.data = tensor.data_ptr() + offset


class FormulaKernel:
    """Takes the tensors that the operands lie in, and those to write that the formula calls for."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._cache: PlanCache[_Plan] = PlanCache()

    def __call__(self, operands: Sequence[Tensor], output: Tensor | None, codes: Codes | None) -> None:
        key = operands[0].device
        plan = self._cache.plans.get(key) or self._cache.add(key, _Plan(self._rows, operands[0]))
        plan.run(operands if output is None else [*operands, output], codes)


class _Plan:
    def __init__(self, rows: Rows, like: Tensor) -> None:
        formula, share = rows.formula, row_share(rows.formula)
        self._launch = Launch(
            load_kernel(formula_spec(formula), like.device),
            _params(inputs_type(*input_counts([formula]))),
            grid=ceil_div(rows.outer * rows.tokens, share.rows),
            block=share.threads * share.rows,
            overlap=True,
        )
        params = self._launch.params
        params.outer, params.tokens, params.all_tokens = rows.outer, rows.tokens, rows.all_tokens
        self._first_token, self._places = rows.first_token, Places(rows, params.inputs, params.output)

    def run(self, tensors: Sequence[Tensor], codes: Codes | None) -> None:
        self._places.point_at(tensors)
        if codes is not None:
            params = self._launch.params
            params.codes = codes.values.data_ptr() + self._first_token * codes.values.shape[-1]
            params.scales = codes.scales.data_ptr() + self._first_token * 4
            params.input_scale = address_of(codes.input_scale)
        self._launch()
