"""8-bit attention against FP32 attention, by its reference and by Hopper's kernel."""

import math

import pytest
import torch
from compiling import H100, assert_compiles_cleanly
from tiny_models import relative_error
from torch.nn import functional

from qplug_kernels.attention import launch, reference, rounding
from qplug_kernels.attention.dispatch import HEAD_WIDTHS
from qplug_kernels.runtime import compile_kernel


def on_hopper(query, key, value, scale):
    return launch.attend(query.cuda(), key.cuda(), value.cuda(), scale).cpu()


@pytest.fixture(params=[reference.attend, pytest.param(on_hopper, marks=pytest.mark.hopper)])
def attend(request):
    return lambda query, key, value, scale=None: request.param(
        query, key, value, query.shape[3] ** -0.5 if scale is None else scale
    )


def inputs(queries=70, keys=300, width=64, heads=(2, 2), batch=1, dtype=torch.float16):
    """They lie as a projection leaves them, with the heads of a token side by side."""
    shapes = ((queries, heads[0]), (keys, heads[1]), (keys, heads[1]))
    return [torch.randn(batch, *shape, width).to(dtype).transpose(1, 2) for shape in shapes]


def exact(query, key, value, scale=None):
    floats = (each.float() for each in (query, key, value))
    return functional.scaled_dot_product_attention(*floats, scale=scale, enable_gqa=True)


# Each of the four roundings costs about 1% on normal noise.
TOLERANCE = 0.025
SHAPES = [
    {"queries": 1, "keys": 1},
    {"queries": 64, "keys": 128, "width": 128},
    {"queries": 193, "keys": 131, "batch": 2, "dtype": torch.bfloat16},
    {"queries": 200, "keys": 701, "width": 128, "heads": (4, 2), "batch": 2, "dtype": torch.bfloat16},
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_lengths_give_float_attention(attend, shape):
    tensors = inputs(**shape)
    output = attend(*tensors)
    assert relative_error(output.float(), exact(*tensors)) < TOLERANCE
    assert output.dtype == tensors[0].dtype and output.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.02])
def test_any_scale(attend, scale):
    tensors = inputs()
    assert relative_error(attend(*tensors, scale).float(), exact(*tensors, scale)) < TOLERANCE


def test_a_large_common_offset_costs_nothing(attend):
    query, key, value = inputs()
    key, value = key + 200 * torch.randn(64).half(), value + 20
    assert (
        relative_error(attend(query, key, value).float() - 20, exact(query, key, value) - 20) < 3 * TOLERANCE
    )
    assert relative_error(attend(query, key, value - 20).float(), exact(query, key, value - 20)) < TOLERANCE


def test_a_large_channel_of_the_values_leaves_the_others_exact(attend):
    query, key, value = inputs()
    value[..., 5] *= 300
    output, expected = attend(query, key, value).float(), exact(query, key, value)
    assert relative_error(output[..., 6:], expected[..., 6:]) < TOLERANCE


def test_outliers_in_the_queries_and_keys(attend):
    query, key, value = inputs(keys=4000)
    query[:, :, 3] *= 100
    key[..., 7] *= 8
    key[:, :, 1234] *= 20
    assert (
        functional.cosine_similarity(*(f(query, key, value).float().flatten() for f in (attend, exact)), 0)
        > 0.99
    )


def test_100_000_keys_do_not_drift(attend):
    """The peaks rise all along, and most of the weight lies in keys that are far below the largest."""
    query, key, value = inputs(queries=8, keys=100_000, heads=(1, 1))
    ramp = torch.linspace(0, 1, 100_000)[:, None].half()
    query, key, value = 2 * query + 0.5, key + 4 * ramp, value + ramp
    output, expected = attend(query, key, value).float(), exact(query, key, value)
    assert relative_error(output, expected) < TOLERANCE
    assert abs((output - expected).mean()) < 0.002


def test_huge_scores_pick_their_key(attend):
    _, key, value = inputs(keys=700, dtype=torch.bfloat16)
    assert relative_error(attend(key * 1e4, key * 1e4, value).float(), value.float()) < TOLERANCE


def test_constant_inputs(attend):
    query, key, value = inputs()
    assert torch.equal(attend(query * 0, key * 0, value * 0 + 3), torch.full_like(query, 3))


@pytest.mark.parametrize("place", range(3))
def test_a_nan_reaches_its_own_head_alone(attend, place):
    tensors = inputs()
    tensors[place][0, 1, 9, 4] = torch.nan
    output = attend(*tensors)
    assert output[0, 1, 9, 4].isnan() and output[0, 0].isfinite().all()


def test_a_result_does_not_depend_on_the_batch_or_the_layout(attend):
    tensors = inputs(batch=2)
    moved = [each[1:].mT.contiguous().mT for each in tensors]
    assert torch.equal(attend(*moved), attend(*tensors)[1:])


@pytest.mark.hopper
@pytest.mark.parametrize("width", HEAD_WIDTHS)
def test_a_job_that_two_blocks_share_gives_the_same_bits(width):
    """A head alone has too few jobs for any to be cut."""
    tensors = inputs(queries=1900, keys=700, width=width, heads=(31, 31))
    alone = [on_hopper(*(each[:, [head]] for each in tensors), 0.1) for head in range(31)]
    assert torch.equal(on_hopper(*tensors, 0.1), torch.cat(alone, 1))


@pytest.mark.hopper
@pytest.mark.parametrize("shape", [*SHAPES, {"queries": 4000, "keys": 1500, "heads": (24, 24)}], ids=str)
def test_the_kernel_follows_the_reference(shape):
    """The kernel rotates in TF32, which is exact for these queries and keys, so that no code moves."""
    query, key, value = inputs(**shape)
    call = (4 * query).round(), key.round().clamp(-1, 1), value, math.log(2) / 16
    output = on_hopper(*call)
    assert relative_error(output.float(), reference.attend(*call).float()) < 0.001
    assert torch.equal(on_hopper(*call), output)


@pytest.mark.parametrize(
    ("width", "dtype"), list(zip(HEAD_WIDTHS, (torch.half, torch.bfloat16), strict=True))
)
def test_the_kernels_compile(width, dtype):
    formulas = [rounding.stored_rows(each).formula for each in inputs(width=width, dtype=dtype)]
    assert_compiles_cleanly(rounding.rounding_spec("round_tiles", formulas), "sm_90a")
    spec = launch.attention_spec(width, dtype)
    assert_compiles_cleanly(spec, "sm_90a")
    assert launch.shared_bytes(width) <= H100.shared_bytes
    # The teams claim registers from what the block starts with, and would wait for ever if it had fewer.
    assert "Used 128 registers" in compile_kernel(spec, "sm_90a").log
