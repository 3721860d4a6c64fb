import pytest
import torch
from bsr_weights import PATTERNS, patterned_weight, whole_numbers
from torch.nn import functional

from qplug_kernels.bsr.dispatch import BsrRunner
from qplug_kernels.bsr.reference import reference_linear
from qplug_kernels.bsr.weight import BLOCK_SIZES

needs_mkl = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="torch's BSR needs MKL on a CPU")


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("block", BLOCK_SIZES)
@pytest.mark.parametrize("kernel", ["auto", "reference", pytest.param("torch", marks=needs_mkl)])
def test_every_path_equals_the_dense_product(pattern, block, kernel):
    for shape, rows, dtype in [((256, 384), (128,), torch.float32), ((130, 257), (3, 50), torch.bfloat16)]:
        weight, dense = patterned_weight(pattern, shape, block, dtype)
        input, bias = whole_numbers(*rows, shape[1], dtype=dtype), whole_numbers(shape[0], dtype=dtype)
        expected = functional.linear(input.float(), dense.float(), bias.float()).to(dtype)
        torch.testing.assert_close(BsrRunner(weight, bias, kernel)(input), expected, rtol=0, atol=0)


def test_the_reference_takes_one_row_and_none():
    weight, dense = patterned_weight("random", (70, 90), 16)
    for input in (whole_numbers(90), whole_numbers(0, 90)):
        assert torch.equal(reference_linear(input, weight), input @ dense.T)


@pytest.mark.parametrize(
    ("pattern", "kernel", "implementation"),
    [("full", "auto", "dense"), ("full", "sparse", "reference"), ("diagonal", "auto", "reference")],
)
def test_the_runner_names_its_path_and_counts_its_copies(pattern, kernel, implementation):
    weight, dense = patterned_weight(pattern, (256, 256), 32)
    runner = BsrRunner(weight, None, kernel)
    assert (runner.implementation, runner.extra_bytes) == (implementation, 0)
    runner(torch.ones(4, 256))
    runner(torch.ones(5, 256))
    assert runner.implementation == implementation
    assert runner.extra_bytes == (dense.nbytes if implementation == "dense" else 0)


def test_indices_changed_in_place_never_reach_a_kernel():
    weight, _ = patterned_weight("diagonal", (64, 64), 16)
    weight.col_indices[-1] = 4
    with pytest.raises(ValueError, match="col_indices"):
        BsrRunner(weight, None)
