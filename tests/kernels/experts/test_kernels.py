"""The experts' kernels compile anywhere, and on a GPU agree with their reference."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from compiling import H100, assert_compiles_cleanly
from torch import nn
from torch.nn import functional

import qplug
from qplug_kernels.decoder.reference import rms_norm
from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.experts import by_expert, fp8, reference, routing, runner
from qplug_kernels.experts.by_expert import ExpertTile
from qplug_kernels.experts.by_token import TokenTile
from qplug_kernels.experts.gates import gate_of
from qplug_kernels.experts.projection import Projection
from qplug_kernels.experts.runner import GroupedExperts, matrix_of
from qplug_kernels.experts.terms import GivenPicks, Matrix, RouterRule, ScoredPicks
from qplug_kernels.runtime import device_info

HALF, BFLOAT = torch.float16, torch.bfloat16


def halves(function):
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def clamped(x, limit=7):
    gates, values = x[..., ::2].clamp(max=limit), x[..., 1::2].clamp(-limit, limit)
    return (values + 1) * gates * torch.sigmoid(gates * 1.702)


ACTIVATIONS = {
    "silu": halves(functional.silu),
    "gelu_tanh": halves(nn.GELU("tanh")),
    "gelu": halves(nn.GELU()),
    "clamped": clamped,
    None: halves(torch.tanh),
}
# The storage, the features, the inner width, the gate, whether there are biases, and the dtype.
BLOCKS = [
    ("int4", 1152, 384, "silu", False, BFLOAT),
    ("int4", 328, 96, "clamped", True, HALF),
    ("int4:kernel=sm80", 192, 72, "silu", True, HALF),
    ("dense", 1160, 208, "gelu_tanh", True, BFLOAT),
    ("dense:rotate=false", 256, 128, None, False, HALF),
    ("float", 840, 80, "silu", True, HALF),
    ("transposed", 200, 88, "clamped", True, BFLOAT),
    ("transposed", 128, 64, "gelu", False, HALF),
    ("nvfp4", 1168, 96, "silu", True, BFLOAT),
    ("mxfp4", 320, 160, "clamped", True, BFLOAT),
    ("q2_k", 1280, 256, "silu", False, HALF),
    ("q6_k", 512, 512, "silu", False, BFLOAT),
    ("int3:zero_point=true", 1152, 192, "gelu", False, HALF),
    ("int8-weights", 384, 128, "silu", True, BFLOAT),
    ("iq4_xs:kernel=sm80", 256, 256, "silu", False, BFLOAT),
    ("fp8", 1168, 80, None, True, HALF),
    ("fp8:block=128", 400, 192, "clamped", True, HALF),
    ("fp8:block=128", 1280, 256, "silu", False, HALF),
    ("fp8:block=128", 1280, 256, None, False, HALF),
    ("fp8", 1168, 80, "silu", True, BFLOAT),
    ("fp8:block=128", 400, 192, "clamped", True, BFLOAT),
]
blocks = pytest.mark.parametrize("block", BLOCKS, ids=str)


def matrices(storage, count, features, outputs, has_bias, dtype, device):
    layers = nn.ModuleList(nn.Linear(features, outputs, has_bias) for _ in range(count)).to(device, dtype)
    for layer in layers.requires_grad_(False):
        layer.weight.normal_(std=features**-0.5)
    if storage == "transposed":
        return [Matrix.of_floats(each.weight.T.contiguous().T, each.bias) for each in layers]
    if storage != "float":
        qplug.quantize(layers, f"{storage}:protect=false")
    for layer in layers[1:] if storage == "dense" else ():
        layer.register_buffer("input_scale", 0.5 + torch.rand(features, device=device))
    return [matrix_of(layer) for layer in layers]


def arguments(block, count, device="cuda"):
    storage, features, inner, gate, has_bias, dtype = block
    widening = matrices(storage, count, features, 2 * inner, has_bias, dtype, device)
    narrowing = matrices(storage, count, inner, features, has_bias, dtype, device)
    return [[each] for each in widening], narrowing, ACTIVATIONS[gate], dtype


def scored(tokens, experts, top, dtype, device="cuda", shared=False, **rule):
    logits, gates = (torch.randn(tokens, width, device=device).to(dtype) for width in (experts, 1))
    return ScoredPicks(RouterRule(top, **rule), logits, gates if shared else None)


def assert_near(actual, expected, block):
    """Row by row, so that one wrong pick shows. INT8 experts may round an input the other way."""
    allowed = 0.03 if block[0].startswith("dense") else 3 * torch.finfo(actual.dtype).eps
    errors = (actual.float() - expected.float()).norm(dim=1)
    assert (errors <= allowed * expected.float().norm(dim=1)).all(), errors.max()


def assert_agrees(ours, theirs, block, x, picks, norm=None, addend=None):
    """Give our output. Each FP8 product is compared on the input that ours had, which is checked too.

    An input that differs in its last bit can get the next FP8 code, which lies up to an eighth away.
    """
    with mock.patch.object(runner, "rounded_for", wraps=runner.rounded_for) as rounding:
        output = ours(x, picks, norm, addend)
    if block[0].startswith("fp8"):
        first, second = (call.args[1] for call in rounding.call_args_list)
        assert_near(first, x if norm is None else rms_norm(x, norm)[1], block)
        experts = (reference.choose(picks) if isinstance(picks, ScoredPicks) else picks).experts.flatten()
        # The reference takes the picked experts in this order.
        inputs, own_activate = (second[experts == each] for each in experts.unique()), theirs.activate

        def activate(widened):
            assert_near(activated := next(inputs), own_activate(widened), block)
            return activated

        x, norm, theirs = first, None, replace(theirs, activate=activate)
    assert_near(output, theirs(x, picks, norm, addend), block)
    return output


@pytest.mark.parametrize("gate", ACTIVATIONS)
def test_a_gate_is_known_by_what_it_gives(gate):
    assert gate_of(ACTIVATIONS[gate], 96) == gate


def test_a_gate_that_differs_only_for_large_inputs_is_another():
    assert gate_of(lambda x: clamped(x, limit=10), 5760) is None
    assert gate_of(halves(lambda x: functional.silu(x.clamp(max=100))), 64) is None
    assert gate_of(functional.relu, 64) is None


@pytest.mark.parametrize(("groups", "stages"), [(32, 3), (64, 2), (128, 3)])
def test_a_ring_is_shortened_only_if_all_blocks_then_run_at_once(groups, stages):
    experts = matrices("int4", 1, 2048, 1024, False, BFLOAT, "cpu")
    assert ExpertTile.fitting(Projection([experts], "silu", BFLOAT), 8, groups, True, H100).stages == stages


@pytest.mark.parametrize("index", [0, 1, 3, 5, 6, 10, 16])
def test_the_products_compile(index):
    widening, narrowing, _, dtype = arguments(BLOCKS[index], 2, "cpu")
    first, second = Projection(widening, BLOCKS[index][3], dtype), Projection([narrowing[:1]], None, dtype)
    picks, has_wgmma = scored(1, 70, 3, dtype, "cpu", shared=True), index in (0, 1, 5)
    specs = [
        TokenTile.fitting(first, 1, 4, False, H100).spec(first, picks, with_norm=True),
        TokenTile.fitting(second, 1, 4, True, H100).spec(second, picks.blank(), with_norm=False),
        ExpertTile.fitting(first, 8, 64, has_wgmma, H100).spec(first, is_early=False),
        ExpertTile.fitting(second, 144 if has_wgmma else 32, 64, has_wgmma, H100).spec(second, is_early=True),
    ]
    if first.storage.rounds_inputs:
        specs.append(by_expert.round_spec(first)[0])
    if first.storage.is_fp8:
        assert_compiles_cleanly(fp8.round_spec(first.storage, dtype), "sm_89")
    for spec in specs:
        assert_compiles_cleanly(spec, "sm_90a" if has_wgmma else "sm_80")


def test_the_routing_compiles():
    macros = routing.pick_macros(scored(1, 256, 8, BFLOAT, "cpu"))
    for spec in (routing.choose_spec(BFLOAT, macros), routing.SORT, routing.combine_spec(HALF, 9)):
        assert_compiles_cleanly(spec, "sm_80")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "top", "dtype", "rule"),
    [
        (256, 8, BFLOAT, {"shared": True}),
        (5, 5, HALF, {"gain": 0.3}),
        (70, 2, HALF, {"normalizes": False, "logit_scale": 0.1}),
    ],
)
def test_experts_are_chosen_as_the_reference_chooses_them(experts, top, dtype, rule):
    scales = torch.rand(experts, device="cuda").to(dtype)
    picks = scored(301, experts, top, dtype, expert_scales=scales, **rule)
    picks.logits[0] = -1
    ours, theirs = routing.choose(picks), reference.choose(picks)
    assert torch.equal(ours.experts, theirs.experts)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=1e-4, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("picks", "count", "size"), [(1, 1, 8), (5000, 1000, 8), (3333, 7, 144)])
def test_each_pick_is_in_one_group_of_its_expert(picks, count, size):
    experts = torch.randint(-1, count + 1, (picks,), device="cuda")
    order, groups, _ = routing.sort(experts, count, size)
    members = [(expert, order[first : first + length]) for expert, first, length, _ in groups.tolist()]
    assert all(len(own) <= size and (experts[own] == expert).all() for expert, own in members)
    sorted_picks = torch.cat([own for _, own in members]).sort().values
    assert torch.equal(sorted_picks, ((experts >= 0) & (experts < count)).nonzero()[:, 0].int())


@pytest.mark.gpu
@blocks
def test_any_number_of_tokens_with_given_picks(block):
    given, dtype = arguments(block, 24), block[-1]
    ours, theirs = GroupedExperts(*given), reference.ReferenceExperts(*given)
    for tokens in (1, 2, 9, 150, 1000):
        x = 3 * torch.randn(tokens, block[1], device="cuda").to(dtype)
        # Expert 24 does not exist, and the low ones are the most wanted.
        experts = (25 * torch.rand(tokens, 3, device="cuda") ** 1.5).long()
        experts[0, 0] = 24
        picks = GivenPicks(experts, torch.rand(tokens, 3, device="cuda"))
        output = assert_agrees(ours, theirs, block, x, picks)
        assert torch.equal(ours(x, picks), output)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize("storage", ["fp8", "fp8:block=128"])
def test_one_fp8_product_in_bf16(storage, size):
    """Its inputs span many powers of two."""
    experts = matrices(storage, 3, 1168, 208, True, BFLOAT, "cuda")
    projection, picks = Projection([[each] for each in experts], None, BFLOAT), torch.arange(90).cuda() % 3
    x = (torch.randn(90, 1168) * torch.rand(1168) ** 4).to("cuda", BFLOAT)
    tile = ExpertTile.fitting(projection, size, 14, False, device_info(x.device))
    rounded = fp8.rounded_for(projection.storage, x)
    output = tile.run(projection, rounded, picks, routing.sort(picks, 3, size), is_early=False)
    for index, expert in enumerate(experts):
        assert_near(output[index::3], expert.reference(x[index::3]), [storage])


@pytest.mark.gpu
@pytest.mark.parametrize("block", [BLOCKS[0], BLOCKS[3], BLOCKS[5], BLOCKS[17]], ids=str)
def test_a_router_a_norm_a_shared_expert_and_the_residual(block):
    storage, features, inner, _, has_bias, dtype = block
    widening, *others = arguments(block, 25)
    widening[-1] = matrices(
        storage.replace("dense", "dense:smooth=false"), 2, features, inner, has_bias, dtype, "cuda"
    )
    ours, theirs = GroupedExperts(widening, *others), reference.ReferenceExperts(widening, *others)
    norm = RmsNorm(0.2 * torch.randn(features, device="cuda").to(dtype), 1e-6, offset=1)
    for tokens in (1, 2, 40):
        x, addend = (torch.randn(tokens, features, device="cuda").to(dtype) * size for size in (30, 0.1))
        picks = scored(tokens, 24, 2, dtype, shared=True)
        assert_agrees(ours, theirs, block, x, picks, norm, addend)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("block", [BLOCKS[0], BLOCKS[3]], ids=str)
def test_overlapping_launches_wait_for_their_input(block, tokens):
    run, norm = (
        GroupedExperts(*arguments(block, 24)),
        RmsNorm(torch.ones(block[1], device="cuda").to(block[-1]), 1e-6),
    )
    x = torch.randn(tokens, block[1], device="cuda").to(block[-1])

    def chain(wait):
        y = x
        for _ in range(12):
            y = run(y, ScoredPicks(RouterRule(4), y[:, :24].contiguous()), norm, y)
            wait()
        return y

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)
    assert torch.equal(chain(lambda: None), expected)
