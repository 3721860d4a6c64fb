"""The decoder's kernels compile anywhere, and on a GPU agree with their references."""

import copy

import pytest
import torch
from compiling import H100, assert_compiles_cleanly
from torch import nn

from qplug_kernels.decoder import attention, delta_rule, reference, rows
from qplug_kernels.decoder.terms import DeltaRule, DeltaState, Heads, LayerCache, Pending, RmsNorm
from qplug_kernels.weight_only.float_product import FLOAT_FORMAT, FloatProduct
from qplug_kernels.weight_only.matvec import Matvec
from qplug_kernels.weight_only.product import Shape

HALF, BFLOAT = torch.float16, torch.bfloat16
# Query heads, key heads, their width, the rotated part, the window, what else they have, and the dtype.
LAYOUTS = [
    (32, 8, 128, 128, None, "", BFLOAT),
    (9, 3, 64, 64, None, "", HALF),
    (4, 4, 96, 48, 200, "", HALF),
    (4, 1, 256, 256, 1, "norms", BFLOAT),
    (22, 2, 16, 16, 700, "norms", HALF),
    (16, 2, 64, 64, 21, "sinks", BFLOAT),
    (16, 2, 256, 64, None, "norms gates", BFLOAT),
    (16, 2, 512, 512, None, "norms values", BFLOAT),
    (22, 2, 272, 64, 700, "sinks gates", HALF),
]


def noise(*shape, dtype, device="cuda"):
    return torch.randn(*shape, device=device).to(dtype)


def heads_of(layout, device):
    queries, keys, width, _, window, extras, dtype = layout
    norms = tuple(RmsNorm(0.2 * noise(width, dtype=dtype, device=device), 1e-6, 1) for _ in "qk")
    sinks = 2 * noise(queries, dtype=dtype, device=device) if "sinks" in extras else None
    norms = norms if "norms" in extras else None
    return Heads(
        queries, keys, width, width**-0.5, window, norms, "values" in extras, sinks, "gates" in extras
    )


def assert_rounds_like(actual, expected):
    rounding = 2 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.float(), expected.float(), rtol=rounding, atol=rounding)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_attention_compiles(layout):
    sizes = heads_of(layout, "cpu"), layout[3], layout[-1]
    step = attention.Step.fitting(sizes[0], 1, 768, H100)
    for spec in (attention.prompt_spec(*sizes), *attention.step_specs(*sizes, step)):
        assert_compiles_cleanly(spec, "sm_90a" if layout[-1] == BFLOAT else "sm_80")


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_90a", HALF), ("sm_80", BFLOAT)])
def test_the_other_kernels_compile(architecture, dtype):
    matvec = Matvec.fitting(FLOAT_FORMAT, Shape(2, 576, (1536, 1536), dtype, "silu"), H100, H100.shared_bytes)
    for spec in (
        rows.norm_spec(dtype, 5376, rows.PendingKind(2, True, dtype)),
        rows.gate_spec(dtype, "gelu"),
        matvec.spec(True),
    ):
        assert_compiles_cleanly(spec, architecture)


def random_cache(layout, padding, capacity):
    queries, keys, width, rotated, window, _, dtype = layout
    batch = len(padding)
    angles = torch.rand(batch, capacity, rotated // 2, device="cuda").repeat(1, 1, 2) * 7
    tensors = [
        noise(batch, keys, max(16, min(window or capacity, capacity)), width, dtype=dtype) for _ in "kv"
    ]
    tensors += [
        angles.cos().to(dtype),
        angles.sin().to(dtype),
        torch.tensor(padding).cuda(),
        torch.tensor(0).cuda(),
    ]
    return LayerCache(*tensors, torch.zeros(batch * queries, dtype=torch.int32, device="cuda"))


def assert_same_cache(ours, theirs, heads):
    assert_rounds_like(ours.keys.nan_to_num(9), theirs.keys.nan_to_num(9))
    values = [each.values.nan_to_num(9) for each in (ours, theirs)]
    assert_rounds_like(*values)
    assert heads.normalizes_values or torch.equal(*values)


def projections(layout, batch, tokens):
    """Slices of one tensor, as Phi-3 has them."""
    widths = [count * layout[2] for count in (layout[0] * (1 + ("gates" in layout[5])), layout[1], layout[1])]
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
    for prepared, wanted in zip(attention.store_prompt(*inputs, heads, ours), expected, strict=True):
        assert_rounds_like(prepared, wanted)
    assert_same_cache(ours, theirs, heads)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 3, 70])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_step_reads_only_the_filled_part(layout, batch):
    heads = heads_of(layout, "cuda")
    for slot in (0, 1, 16, 128, 129, 1000 if batch > 3 else 5003):
        ours = random_cache(layout, [index * 37 % (slot + 1) for index in range(batch)], slot + 2)
        ours.slot.fill_(slot)
        # This is the latest slot before the new one that each place of the ring has held.
        capacity = ours.keys.shape[2]
        held = slot - 1 - (slot - 1 - torch.arange(capacity, device="cuda")) % capacity
        is_unseen = (held < ours.padding[:, None]) | (held <= slot - (heads.window or slot + 1))
        for tensor in (ours.keys, ours.values):
            tensor.masked_fill_(is_unseen[:, None, :, None], torch.nan)
        theirs, inputs = copy.deepcopy(ours), projections(layout, batch, 1)
        expected = reference.attend(*inputs, heads, theirs)
        assert_rounds_like(attention.attend(*inputs, heads, ours), expected)
        assert_same_cache(ours, theirs, heads)
        assert not ours.arrivals.any()


@pytest.mark.gpu
@pytest.mark.parametrize(("features", "dtype", "offset"), [(8, HALF, 0), (576, HALF, 1), (5376, BFLOAT, 0)])
def test_norms_and_gates(features, dtype, offset):
    x, addend = (1000 * noise(2, 3, features, dtype=dtype) for _ in range(2))
    norm = RmsNorm(noise(features, dtype=dtype), 1e-6, offset)
    for pending in (None, Pending((addend,))):
        (total, output), expected = rows.rms_norm(x, norm, pending), reference.rms_norm(x, norm, pending)
        assert torch.equal(total, expected[0])
        assert_rounds_like(output, expected[1])
    others = [RmsNorm(noise(features, dtype=dtype), 1e-6, offset) for _ in range(3)]
    x, gain = noise(2, 3, features, dtype=dtype), noise(1, dtype=dtype)
    for pending in (Pending((addend,), others[0], 0.3), Pending((addend, x), others[0], 1, gain, others[1:])):
        for ours, theirs in zip(
            rows.rms_norm(x, norm, pending), reference.rms_norm(x, norm, pending), strict=True
        ):
            assert (ours.float() - theirs).norm() < torch.finfo(dtype).eps * theirs.float().norm()
    halves = (10 * noise(2, 3, 2 * features, dtype=dtype)).chunk(2, -1)
    for gate in ("silu", "gelu", "gelu_tanh"):
        assert_rounds_like(rows.apply_gate(*halves, gate), reference.apply_gate(*halves, gate))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "dtype"), [(1, HALF), (7, BFLOAT)])
@pytest.mark.parametrize(("widths", "gate"), [((4099, 24, 7), None), ((328, 328), "silu"), ((672,), "silu")])
def test_float_layers_with_their_steps(tokens, dtype, widths, gate):
    layers = [nn.Linear(584, width, device="cuda", dtype=dtype).requires_grad_(False) for width in widths]
    x, norm = noise(tokens, 1, 584, dtype=dtype), RmsNorm(noise(584, dtype=dtype), 1e-6, tokens % 7)
    normalized = reference.rms_norm(x, norm)[1].float()
    expected = torch.cat([normalized @ layer.weight.float().T + layer.bias for layer in layers], -1)
    fused = FloatProduct.of(layers, x, norm, gate)
    assert fused.takes(x) and not fused.takes(x.repeat(9, 1, 1))
    if gate:
        assert_rounds_like(fused(x), reference.apply_gate(*expected.chunk(2, -1), gate))
    else:
        assert_rounds_like(torch.cat(fused(x), -1), expected)


# Key heads, value heads, their widths, the convolution's taps, and the dtype.
RULES = [(2, 6, 128, 128, 4, BFLOAT), (3, 3, 24, 20, 2, HALF), (1, 2, 64, 96, 5, HALF)]


def rule_of(layout, device):
    key_heads, heads, key_width, width, taps, dtype = layout
    weights = noise(2 * key_heads * key_width + heads * width, taps, dtype=dtype, device=device)
    rates, biases = (
        noise(heads, dtype=torch.float32, device=device) - 3,
        noise(heads, dtype=dtype, device=device),
    )
    norm = RmsNorm(noise(width, dtype=dtype, device=device), 1e-6)
    return DeltaRule(key_heads, heads, key_width, width, weights, rates, biases, norm)


@pytest.mark.parametrize(
    ("layout", "is_prompt"), [(RULES[0], True), (RULES[0], False), (RULES[1], True)], ids=str
)
def test_the_delta_rule_compiles(layout, is_prompt):
    spec = delta_rule.spec(rule_of(layout, "cpu"), layout[-1], is_prompt)
    assert_compiles_cleanly(spec, "sm_90a" if layout[-1] == BFLOAT else "sm_80")


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 47])
@pytest.mark.parametrize("layout", RULES, ids=str)
def test_the_delta_rule_over_a_prompt_and_its_steps(layout, length):
    rule, (_, heads, key_width, width, taps, dtype) = rule_of(layout, "cuda"), layout
    history, state = (
        noise(3, taps, len(rule.taps), dtype=dtype),
        noise(3, heads, width, key_width, dtype=torch.float32),
    )
    # The last sequence is still in its padding for the first step.
    ours = DeltaState(
        history, state, torch.tensor([0, length // 2, length + 1]).cuda(), torch.tensor(0).cuda()
    )
    theirs = copy.deepcopy(ours)
    for slot in (0, *range(length, length + 7)):
        widths = (len(rule.taps), heads * width, heads, heads)
        inputs = [noise(3, 1 if slot else length, each, dtype=dtype) for each in widths]
        for each in (ours, theirs):
            each.slot.fill_(slot)
        expected = reference.apply_delta_rule(inputs, rule, theirs, slot == 0)
        assert_rounds_like(delta_rule.apply_delta_rule(inputs, rule, ours, slot == 0), expected)
        torch.testing.assert_close(ours.state, theirs.state, rtol=1e-3, atol=1e-4)
        assert torch.equal(ours.history, theirs.history)
