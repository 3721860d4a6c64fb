from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_int8 import random_weights

from qplug_int8.pruning import largest_pairs
from qplug_kernels.int8.packing import check_contents, dequantize, empty_weights, load_rows, store_rows


def stored(outputs, channels, taps, sparse):
    """Random weights, and their codes as a plain [outputs, taps, channels]."""
    width = channels + -channels % 4 if sparse else channels
    codes = torch.randint(-127, 128, (outputs, taps, width), dtype=torch.int8)
    kept = largest_pairs(torch.rand(codes.shape)) if sparse else None
    weights = empty_weights(outputs, taps, channels, sparse, "cpu")
    store_rows(weights, slice(outputs), codes, torch.rand(outputs), kept)
    return weights, (codes * kept if sparse else codes)[:, :, :channels]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 9), st.integers(1, 200), st.sampled_from([1, 2, 9]), st.booleans())
def test_rows_come_back_as_they_were_stored(outputs, channels, taps, sparse):
    weights, codes = stored(outputs, channels, taps, sparse)
    check_contents(weights)
    assert torch.equal(load_rows(weights, slice(None)), codes.flatten(1))
    assert torch.equal(load_rows(weights, slice(outputs // 2, outputs)), codes[outputs // 2 :].flatten(1))


def test_the_sparse_layout_is_the_documented_one():
    weights, codes = stored(3, 70, taps=2, sparse=True)
    assert weights.values.shape == (3, 128)
    assert weights.positions.shape == (4, 4, 2)
    decoded = torch.zeros(3, 256, dtype=torch.int8)
    for output in range(3):
        for group in range(64):
            nibble = int(weights.positions[group // 16, output, group // 8 % 2]) >> 4 * (group % 8) & 15
            decoded[output, 4 * group + (nibble & 3)] = weights.values[output, 2 * group]
            decoded[output, 4 * group + (nibble >> 2)] = weights.values[output, 2 * group + 1]
    assert torch.equal(decoded.view(3, 2, 128)[:, :, :70], codes)
    assert not decoded.view(3, 2, 128)[:, :, 72:].any()
    assert (weights.positions[:, 3] == 0x44444444).all()


def test_positions_follow_the_mask_where_a_kept_weight_is_zero():
    weights = empty_weights(1, 1, 4, True, "cpu")
    codes = torch.tensor([[[0, 0, 0, -5]]], dtype=torch.int8)
    store_rows(weights, slice(1), codes, torch.ones(1), torch.tensor([[[False, True, False, True]]]))
    assert weights.values[0, :2].tolist() == [0, -5]
    assert weights.positions[0, 0, 0] & 15 == 1 | 3 << 2


def test_dequantizing_undoes_the_smoothing():
    weights, codes = stored(5, 12, taps=3, sparse=False)
    weights = replace(weights, input_scale=torch.rand(12))
    torch.testing.assert_close(
        dequantize(weights), codes * weights.scale[:, None, None] * weights.input_scale
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale", torch.nan),
        ("scale", -1),
        ("input_scale", torch.inf),
        ("positions", 0x44444445),
        ("positions", 0x14444444),
    ],
)
def test_impossible_contents_are_refused(name, value):
    weights = random_weights(4, 64, sparse=True, smooth=True, device="cpu")
    altered = getattr(weights, name).clone()
    altered.view(-1)[-1] = value
    with pytest.raises(ValueError, match=f'"{name}"'):
        check_contents(replace(weights, **{name: altered}))
