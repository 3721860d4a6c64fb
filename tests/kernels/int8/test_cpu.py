import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_int8 import random_weights

from qplug_kernels.int8 import cpu
from qplug_kernels.int8.packing import load_rows
from qplug_kernels.int8.reference import ExactProduct
from qplug_kernels.int8.weights import MOST_FEATURES

pytestmark = pytest.mark.skipif(not cpu.is_available(), reason="needs oneDNN on an x86 CPU with AVX2")


def expected_sums(product, codes, matrix):
    """Exact with VNNI. Without it, each weight's lowest bit is replaced by its mean over the row."""
    lowest_bits = (matrix & 1).double()
    if product.implementation != "cpu":
        matrix = matrix - lowest_bits + lowest_bits.mean(1, keepdim=True)
    return codes.double() @ matrix.double().T


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 1500), st.booleans())
def test_sums_match_for_any_shape(rows, outputs, features, sparse):
    weights = random_weights(outputs, features, sparse=sparse, device="cpu")
    matrix = load_rows(weights, slice(None))
    codes = torch.randint(-127, 128, (rows, features), dtype=torch.int8)
    product = cpu.OneDnnProduct(weights)
    expected = expected_sums(product, codes, matrix)
    torch.testing.assert_close(product(codes).double(), expected, rtol=2e-7, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 2, 100])
@pytest.mark.parametrize("features", [64, MOST_FEATURES])
def test_the_worst_case_does_not_saturate(rows, features):
    weights = random_weights(2, features, sparse=False, device="cpu")
    weights.values[0], weights.values[1] = 127, -127
    codes = torch.full((rows, features), 127, dtype=torch.int8)
    codes[1::2] = -127
    sums = cpu.OneDnnProduct(weights)(codes)
    torch.testing.assert_close(sums, ExactProduct(weights)(codes), rtol=2e-7, atol=0)


def test_zero_weights_do_not_drift_under_positive_inputs():
    weights = random_weights(8, 4096, sparse=False, device="cpu")
    weights.values[:, 64:] = 0
    codes = torch.randint(0, 128, (16, 4096), dtype=torch.int8)
    exact = ExactProduct(weights)(codes)
    assert (cpu.OneDnnProduct(weights)(codes) - exact).norm() < 0.01 * exact.norm()


def test_the_copy_is_counted_and_the_stored_weights_keep_their_range():
    weights = random_weights(256, 512, sparse=False, device="cpu")
    stored = weights.values.clone()
    assert 256 * 512 <= cpu.OneDnnProduct(weights).extra_bytes < 1.3 * 256 * 512
    assert torch.equal(weights.values, stored)


def test_a_limit_on_the_instruction_set_is_noticed():
    script = "from qplug_kernels.int8 import cpu; print(cpu.is_available(), cpu._sums_are_exact(127))"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == ["True", "False"]
