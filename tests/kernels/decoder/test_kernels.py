"""The decoder's kernels compile anywhere, and on a GPU agree with their references."""

import copy

import pytest
import torch
from compiling import H100, assert_compiles_cleanly
from torch import nn

from qplug_kernels.decoder import attention, reference, rows
from qplug_kernels.decoder.terms import Heads, LayerCache, RmsNorm
from qplug_kernels.weight_only.float_product import FLOAT_FORMAT, FloatProduct
from qplug_kernels.weight_only.matvec import Matvec
from qplug_kernels.weight_only.product import Shape

HALF, BFLOAT = torch.float16, torch.bfloat16
# Query heads, key heads, their width, the rotated part, the window, whether they have norms, and the dtype.
LAYOUTS = [
    (32, 8, 128, 128, None, False, BFLOAT),
    (9, 3, 64, 64, None, False, HALF),
    (4, 4, 96, 48, 200, False, HALF),
    (4, 1, 256, 256, 1, True, BFLOAT),
    (22, 2, 16, 16, 700, True, HALF),
]


def noise(*shape, dtype, device="cuda"):
    return torch.randn(*shape, device=device).to(dtype)


def heads_of(layout, device):
    queries, keys, width, _, window, has_norms, dtype = layout
    norms = tuple(RmsNorm(0.2 * noise(width, dtype=dtype, device=device), 1e-6, 1) for _ in "qk")
    return Heads(queries, keys, width, width**-0.5, window, norms if has_norms else None)


def assert_rounds_like(actual, expected):
    rounding = 2 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.float(), expected.float(), rtol=rounding, atol=rounding)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_attention_compiles(layout):
    for spec in attention.specs(heads_of(layout, "cpu"), layout[3], layout[-1]):
        assert_compiles_cleanly(spec, "sm_90a" if layout[-1] == BFLOAT else "sm_80")


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_90a", HALF), ("sm_80", BFLOAT)])
def test_the_other_kernels_compile(architecture, dtype):
    matvec = Matvec.fitting(FLOAT_FORMAT, Shape(2, 576, (1536, 1536), dtype, "silu"), H100, H100.shared_bytes)
    for spec in (rows.norm_spec(dtype, 5376, True), rows.gate_spec(dtype, "gelu"), matvec.spec(True)):
        assert_compiles_cleanly(spec, architecture)


def random_cache(layout, padding, capacity):
    queries, keys, width, rotated, *_, dtype = layout
    batch = len(padding)
    angles = torch.rand(batch, capacity, rotated // 2, device="cuda").repeat(1, 1, 2) * 7
    tensors = [noise(batch, keys, capacity, width, dtype=dtype) for _ in "kv"]
    tensors += [
        angles.cos().to(dtype),
        angles.sin().to(dtype),
        torch.tensor(padding).cuda(),
        torch.tensor(0).cuda(),
    ]
    return LayerCache(*tensors, torch.zeros(batch * queries, dtype=torch.int32, device="cuda"))


def projections(layout, batch, tokens):
    """Slices of one tensor, as Phi-3 has them."""
    widths = [count * layout[2] for count in (layout[0], layout[1], layout[1])]
    return noise(batch, tokens, sum(widths), dtype=layout[-1]).split(widths, -1)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_prompt_is_stored_as_the_reference_stores_it(layout):
    heads, ours, inputs = (
        heads_of(layout, "cuda"),
        random_cache(layout, [0, 0], 40),
        projections(layout, 2, 33),
    )
    theirs = copy.deepcopy(ours)
    expected = reference.store_prompt(*inputs, heads, theirs)
    assert_rounds_like(attention.store_prompt(*inputs, heads, ours), expected)
    assert_rounds_like(ours.keys, theirs.keys)
    assert torch.equal(ours.values, theirs.values)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 3, 70])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_step_reads_only_the_filled_part(layout, batch):
    heads = heads_of(layout, "cuda")
    for slot in (0, 1, 16, 128, 129, 1000 if batch > 3 else 5003):
        ours = random_cache(layout, [index * 37 % (slot + 1) for index in range(batch)], slot + 2)
        ours.slot.fill_(slot)
        for tensor in (ours.keys, ours.values):
            tensor[:, :, slot:] = torch.nan
            for index, padding in enumerate(ours.padding.tolist()):
                tensor[index, :, :padding] = torch.nan
        theirs, inputs = copy.deepcopy(ours), projections(layout, batch, 1)
        expected = reference.attend(*inputs, heads, theirs)
        assert_rounds_like(attention.attend(*inputs, heads, ours), expected)
        assert_rounds_like(ours.keys.nan_to_num(9), theirs.keys.nan_to_num(9))
        assert torch.equal(ours.values.nan_to_num(9), theirs.values.nan_to_num(9))
        assert not ours.arrivals.any()


@pytest.mark.gpu
@pytest.mark.parametrize(("features", "dtype", "offset"), [(8, HALF, 0), (576, HALF, 1), (5376, BFLOAT, 0)])
def test_norms_and_gates(features, dtype, offset):
    x, addend = (1000 * noise(2, 3, features, dtype=dtype) for _ in range(2))
    norm = RmsNorm(noise(features, dtype=dtype), 1e-6, offset)
    for pending in (None, addend):
        (total, output), expected = rows.rms_norm(x, norm, pending), reference.rms_norm(x, norm, pending)
        assert torch.equal(total, expected[0])
        assert_rounds_like(output, expected[1])
    halves = (10 * noise(2, 3, 2 * features, dtype=dtype)).chunk(2, -1)
    for gate in ("silu", "gelu", "gelu_tanh"):
        assert_rounds_like(rows.apply_gate(*halves, gate), reference.apply_gate(*halves, gate))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "dtype"), [(1, HALF), (7, BFLOAT)])
@pytest.mark.parametrize(("widths", "gate"), [((4099, 24, 7), None), ((328, 328), "silu"), ((672,), "silu")])
def test_float_layers_with_their_steps(tokens, dtype, widths, gate):
    layers = [nn.Linear(584, width, device="cuda", dtype=dtype).requires_grad_(False) for width in widths]
    x, norm = noise(tokens, 1, 584, dtype=dtype), RmsNorm(noise(584, dtype=dtype), 1e-6)
    normalized = reference.rms_norm(x, norm)[1].float()
    expected = torch.cat([normalized @ layer.weight.float().T + layer.bias for layer in layers], -1)
    fused = FloatProduct.of(layers, x, norm, gate)
    assert fused.takes(x) and not fused.takes(x.repeat(9, 1, 1))
    if gate:
        assert_rounds_like(fused(x), reference.apply_gate(*expected.chunk(2, -1), gate))
    else:
        assert_rounds_like(torch.cat(fused(x), -1), expected)
