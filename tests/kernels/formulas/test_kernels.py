"""Generated kernels against the reference, at the widths of real models."""

import pytest
import torch

from qplug_kernels.formulas.formula import Codes, Formula, Operand, Place, Rounding, Rows, Segment, Term
from qplug_kernels.formulas.launch import FormulaKernel
from qplug_kernels.formulas.reference import FUNCTIONS, ReferenceKernel

pytestmark = pytest.mark.gpu
OUTER, TOKENS = 2, 37
BINARY = ("add", "sub", "mul", "div", "maximum", "minimum", "row_mean", "head_mean")


def segment(operand, heads, head_width, operation):
    """The even columns become `operation(even, odd)`, and the odd ones are multiplied by a constant."""
    loads = (Term("even", (operand,)), Term("odd", (operand,)), Term("constant", (0,)))
    terms = (*loads, Term(operation, (0, 1) if operation in BINARY else (0,)), Term("mul", (1, 2)))
    return Segment(heads, head_width, terms, 3, 4)


def assert_agrees(shapes, operation, dtype, rounding):
    segments = tuple(segment(number, *shape, operation) for number, shape in enumerate(shapes))
    kind, width = Operand(dtype, 2, True, "ADJACENT"), sum(each.width for each in segments)
    formula = Formula(segments, (kind,) * len(shapes), 1, kind, rounding)
    *places, whole = (
        Place(0, TOKENS * heads * size, heads * size, size)
        for heads, size in (*shapes, (shapes[0][0], width // shapes[0][0]))
    )
    rows = Rows(formula, OUTER, TOKENS, tuple(places), (-1.5,), whole, 3, TOKENS + 3)
    inputs = [torch.randn(OUTER, TOKENS, each.width, device="cuda").to(dtype) for each in segments]
    inputs = [x.abs() + 0.1 for x in inputs] if operation in ("div", "sqrt", "rsqrt") else inputs
    input_scale = torch.rand(width, device="cuda") if rounding.smooth else None
    results = []
    for kernel in (FormulaKernel, ReferenceKernel):
        floats = inputs[0].new_zeros(OUTER, TOKENS, width)
        values = floats.new_full((OUTER, TOKENS + 3, width + -width % 64), 99, dtype=torch.int8)
        scales = floats.new_zeros(OUTER, TOKENS + 3, dtype=torch.float32)
        kernel(rows)(inputs, floats, Codes(values, scales, input_scale))
        results.append((floats, scales, values.int()))
    torch.testing.assert_close(results[0][0], results[1][0])
    # A rotation runs partly in TF32.
    torch.testing.assert_close(results[0][1], results[1][1], rtol=2**-9 if rounding.rotate else 1e-5, atol=0)
    moved = (results[0][2] - results[1][2]).abs()
    assert moved.max() <= 1
    assert moved.float().mean() < (0.03 if rounding.rotate else 0.001)


@pytest.mark.parametrize("operation", FUNCTIONS)
def test_each_operation(operation):
    assert_agrees([(3, 64)], operation, torch.float32, Rounding(smooth=False, rotate=False))


@pytest.mark.parametrize(
    ("shapes", "operation"),
    [
        ([(1, 8)], "row_mean"),
        ([(1, 200)], "row_mean"),
        ([(1, 2432)], "row_mean"),
        ([(1, 8960)], "gelu_tanh"),
        ([(1, 32768)], "row_mean"),
        ([(24, 128)], "head_mean"),
        ([(5, 256)], "head_mean"),
        ([(1, 3072), (1, 12288)], "gelu"),
        ([(1, 64), (1, 72)], "row_mean"),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_widths_heads_and_segments(shapes, operation, dtype):
    assert_agrees(shapes, operation, dtype, Rounding(smooth=True, rotate=True))
