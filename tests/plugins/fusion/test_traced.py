"""Blocks of many families are fused from their record. On a CPU the kernels are their references."""

import copy
import pickle
import warnings

import pytest
import torch
from block_models import FAMILIES, build, described, fuse_on_the_cpu, output, programs
from compiling import assert_compiles_cleanly
from diffusers import hooks
from peft import LoraConfig
from tiny_models import relative_error
from torch import nn
from torch.nn import functional

import qplug
from qplug_fusion.traced import block, steps
from qplug_kernels.formulas.source import formula_spec

pytestmark = pytest.mark.filterwarnings("error:.*unfused", "ignore:.*no smaller")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """A device and a dtype on which blocks fuse."""
    if request.param == "cuda":
        return "cuda", torch.bfloat16
    fuse_on_the_cpu(monkeypatch)
    return "cpu", torch.float32


def fused_and_unfused(model, call, variant="dense"):
    kernel = "" if next(model.parameters()).is_cuda else ":kernel=reference"
    pair = copy.deepcopy(model), copy.deepcopy(model)
    for each, fuse in zip(pair, ("true", "false"), strict=True):
        qplug.quantize(each, f"{variant}{kernel}:fuse={fuse}", [call])
    return pair


def assert_alike(fused, unfused, call, **options):
    """In FP32 only a few codes move. BF16 rounds the unfused model's values between its steps too."""
    tolerance = 0.03 if next(fused.parameters()).is_cuda else 0.005
    assert relative_error(output(fused, call | options), output(unfused, call | options)) < tolerance


def operators(model):
    """What is left to torch, attention aside."""
    calls = (
        step for program in programs(model) for step in program.steps if isinstance(step, steps.CallStep)
    )
    return {step._call.name for step in calls if "attention" not in step._call.name}


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_blocks_are_as_close_to_float_as_unfused_ones(place, family):
    model, call = build(family, *place)
    fused, unfused = fused_and_unfused(model, call)
    floats = {name: x for name, x in call.items() if torch.is_tensor(x) and x.is_floating_point()}
    expected = output(copy.deepcopy(model).float(), call | {name: x.float() for name, x in floats.items()})
    first = output(fused, call)
    assert relative_error(first, expected) < 1.15 * relative_error(output(unfused, call), expected)
    assert programs(fused) and all(programs(fused)) and not programs(unfused)
    assert torch.equal(output(fused, call), first)
    other = call | {name: x.flip(0) * 0.7 for name, x in floats.items() if x.ndim > 2}
    assert_alike(fused, unfused, other)


@pytest.mark.parametrize("family", ["flux", "sd3", "vit", "dinov2", "clip"])
def test_nothing_but_attention_is_left_between_the_products(place, family):
    model, call = build(family, *place)
    fused, _ = fused_and_unfused(model, call)
    output(fused, call)
    assert operators(fused) == set()


def test_a_complex_rotary_embedding_joins_the_formula_of_its_norm(place):
    model, call = build("qwen-image", *place)
    fused, _ = fused_and_unfused(model, call)
    output(fused, call)
    assert operators(fused) == {"view_as_real"}
    for program in programs(fused):
        assert sum(isinstance(step, steps.FormulaStep) for step in program.steps) == 3


def test_a_division_by_one_does_not_keep_a_residual_out_of_its_product(place):
    model, call = build("pixart", *place)
    model.transformer_blocks[0].attn1.rescale_output_factor = 2.0
    fused, unfused = fused_and_unfused(model, call)
    assert_alike(fused, unfused, call)
    assert not any(isinstance(step, steps.FormulaStep) for step in programs(fused)[1].steps)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["sparse", "dense:kernel=sm80", "dense:rotate=false:smooth=false"])
@pytest.mark.parametrize("family", ["flux", "resnet"])
def test_other_kernels_in_fp16(family, variant):
    model, call = build(family, "cuda", torch.float16)
    fused, unfused = fused_and_unfused(model, call, variant)
    assert_alike(fused, unfused, call)
    assert all(programs(fused))


@pytest.mark.gpu
def test_another_backend_gets_the_arithmetic_fused_and_a_graph_replays_it():
    model, call = build("flux", "cuda", torch.bfloat16)
    qplug.quantize(model, "int4")
    fused = output(model, call)
    assert all(programs(model))
    assert torch.equal(output(qplug.graphed(model), call), fused)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert relative_error(fused, output(model, call)) < 0.03


def test_an_adapter_costs_its_own_products_and_follows_its_scale(place):
    model, call = build("flux", *place)
    pair = fused_and_unfused(model, call)
    before = output(pair[0], call)
    for each in pair:
        torch.manual_seed(1)
        targets = ["to_q", "to_v", "to_out.0", "proj_mlp", "net.2"]
        each.add_adapter(LoraConfig(r=8, lora_alpha=64, target_modules=targets, init_lora_weights=False))
    assert_alike(*pair, call)
    assert operators(pair[0]) == {"mm"}
    assert relative_error(output(pair[0], call), before) > 0.2
    assert_alike(*pair, call, joint_attention_kwargs={"scale": 0.3})
    pair[0].disable_adapters()
    assert torch.equal(output(pair[0], call), before)


def test_masks_and_controlnet_residuals(place):
    model, call = build("flux", *place)
    pair = fused_and_unfused(model, call)
    for hidden in (3, 20):
        mask = (torch.arange(26, device=place[0]) >= hidden).expand(2, 1, 26, 26).contiguous()
        assert_alike(*pair, call, joint_attention_kwargs={"attention_mask": mask})
    residuals = [torch.randn(2, 21, 64).to(*place)]
    assert_alike(*pair, call, controlnet_block_samples=residuals, controlnet_single_block_samples=residuals)
    assert all(programs(pair[0]))


def test_a_hook_within_a_block_unfuses_it_until_it_is_removed(place):
    model, call = build("vit", *place)
    fused, unfused = fused_and_unfused(model, call)
    before = output(fused, call)
    norms = (next(m for m in each.modules() if isinstance(m, nn.LayerNorm)) for each in (fused, unfused))
    handles = [norm.register_forward_hook(lambda module, args, result: result * 3) for norm in norms]
    assert_alike(fused, unfused, call)
    assert len(programs(fused)) == 1
    handles[0].remove()
    assert torch.equal(output(fused, call), before)


@pytest.mark.parametrize("family", ["vit", "resnet"])
@torch.inference_mode(False)
def test_new_values_copies_moves_and_inference_mode(place, family):
    model, call = build(family, *place)
    fused, unfused = fused_and_unfused(model, call)
    before = output(fused, call)
    for each in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), fused.cpu().to(place[0])):
        with torch.inference_mode():
            assert torch.equal(output(each, call), before)
        assert all(programs(each))
    with torch.no_grad():
        for module in (*fused.modules(), *unfused.modules()):
            if isinstance(module, nn.LayerNorm | nn.BatchNorm2d):
                module.bias += 0.5
    assert_alike(fused, unfused, call)


def test_other_smoothing_is_noticed(place):
    model, call = build("vit", *place)
    fused, unfused = fused_and_unfused(model, call)
    output(fused, call)
    other, _ = fused_and_unfused(model, call, "dense:unsmoothed=*.q_proj+*.query+*.fc2")
    for each in (fused, unfused):
        each.load_state_dict(other.state_dict())
    assert_alike(fused, unfused, call)


def test_diffusers_caches_and_layer_skipping(place):
    model, call = build("flux", *place)
    pair = fused_and_unfused(model, call)
    for each in pair:
        hooks.apply_layer_skip(
            each, hooks.LayerSkipConfig([1], fqn="transformer_blocks", skip_attention=False)
        )
        each.enable_cache(hooks.FirstBlockCacheConfig(threshold=10))
    with pair[0].cache_context("cond"), pair[1].cache_context("cond"):
        for factor in (1, 2):
            assert_alike(*pair, call | {"hidden_states": call["hidden_states"] * factor})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
def test_group_offloading(kind):
    model, call = build("flux", "cuda", torch.bfloat16)
    fused, unfused = fused_and_unfused(model, call)
    fused.cpu().enable_group_offload(torch.device("cuda"), offload_type=kind, num_blocks_per_group=1)
    for _ in range(3):
        assert relative_error(output(fused, call), output(unfused, call)) < 0.03
    assert max(vars(each)["_qplug_programs"].recordings for each in fused.transformer_blocks) <= 1


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(64, 64), nn.Linear(64, 64), between

    def forward(self, x):
        return (x + self.second(self.between(self, self.first(x))),)


def lone_block(between, place):
    blocks = nn.ModuleList([Block(between)]).to(*place).eval()
    qplug.quantize(blocks, "dense:protect=false" + (":kernel=reference" if place[0] == "cpu" else ""))
    return blocks[0], {"x": torch.randn(2, 5, 64).to(*place)}


def counting(block, y):
    block.calls = getattr(block, "calls", 0) + 1
    return y * block.calls


KEPT = []


@pytest.mark.parametrize(
    "between",
    [
        counting,
        lambda block, y: y * 2 if y.sum() > 0 else y,
        lambda block, y: y * y.flatten()[:3].tolist()[0] if y.is_cuda else y * y.max().item(),
        lambda block, y: KEPT.append(y) or y,
        lambda block, y: y + torch.randn_like(y),
        lambda block, y: y[..., :8].zero_().sum() + y,
    ],
    ids=["state", "branch", "value", "kept tensor", "random", "change of a slice"],
)
def test_what_a_replay_would_get_wrong_runs_unfused(place, between):
    lone, call = lone_block(between, place)
    output(lone, call)
    assert programs(lone) == [None]


def halves(y):
    return torch.cat([-y[..., 32:], y[..., :32]], -1)


@pytest.mark.parametrize(
    "between",
    [
        lambda block, y: (y.relu_() * 2).add_(1) + y,
        lambda block, y: halves(y.view(2, 5, 64)) * y[:, :1] / (1 + y[..., :1].abs()),
        lambda block, y: (
            torch.view_as_real(torch.view_as_complex(y.float().view(2, 5, 32, 2)) * 1j).flatten(2).to(y.dtype)
        ),
        lambda block, y: (y.mT.contiguous().mT + 1).clamp(-0.5, 1.2).tanh(),
        lambda block, y: 1 - y.view(2, 5, 8, 8).transpose(2, 3).flatten(2).erf(),
        lambda block, y: (
            torch.cat([y[:, 3:], y[:, :3] * 3], 1) - y.mean(1, keepdim=True) + y.mean(-1, keepdim=True)
        ),
        lambda block, y: torch.stack([y[..., :32], y[..., 32:].sigmoid()], -1).flatten(2).add(y, alpha=3),
    ],
    ids=["in place", "halves", "complex", "transposed", "shuffled", "rolled", "interleaved"],
)
def test_odd_arithmetic(place, between):
    lone, call = lone_block(between, place)
    output(lone, call)
    assert all(programs(lone))
    x = torch.randn_like(call["x"])
    with torch.no_grad():
        assert relative_error(lone(x)[0] - x, Block.forward(lone, x)[0] - x) < 0.02


def geglu(y, approximate="none"):
    values, gates = y.chunk(2, -1)
    return values * functional.gelu(gates, approximate=approximate)


class Gated(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.Linear(64, 64)
        self.own_forward = forward

    def forward(self, x):
        return (self.own_forward(self, x),)


def assert_fuses_as(expected, lone, x, place):
    """The second call has other values than the recorded one. Return both models' results for it."""
    for name, parameter in lone.named_parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * ("norm" in name)
    blocks, x = nn.ModuleList([lone]).to(*place).eval(), x.to(*place)
    qplug.quantize(blocks, "dense:protect=false" + (":kernel=reference" if place[0] == "cpu" else ""))
    with torch.no_grad():
        lone(x)
        (fused,), (unfused,) = lone(1 - x), type(lone).own_class.forward(lone, 1 - x)
    assert described(*programs(lone)) == expected
    assert relative_error(fused.float(), unfused.float()) < (0.03 if x.is_cuda else 0.005)
    return fused, unfused


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda b, x: b.down(geglu(b.up(b.norm(x)))) + x, ["LayerNorm linear geglu", "linear add"]),
        (lambda b, x: b.down(geglu(b.up(x), "tanh")), ["linear", "formula linear"]),
        (
            lambda b, x: b.down(functional.gelu((y := b.up(x))[..., :64]) * y[..., 64:]),
            ["linear", "formula linear"],
        ),
        (lambda b, x: geglu(b.up(x)) + x, ["linear geglu", "add"]),
        (lambda b, x: b.down(b.norm(x * 2)), ["formula linear"]),
        (lambda b, x: b.down(y := b.norm(x)) * y, ["formula linear", "formula"]),
        (
            lambda b, x: b.down(functional.layer_norm(x, [64], b.norm.weight, b.norm.bias, eps=1.0)),
            ["formula linear"],
        ),
        (lambda b, x: b.down(b.norm(x)) * b.up(x)[..., :64], ["LayerNorm linear", "linear", "mul"]),
        (lambda b, x: b.down(x).mT + x.flip(0).mT, ["flip", "linear add"]),
    ],
    ids=[
        "geglu",
        "tanh",
        "gates first",
        "sum",
        "arithmetic",
        "shared",
        "epsilon",
        "two readers",
        "transposed",
    ],
)
def test_what_a_linear_layer_takes_on(place, forward, expected):
    assert_fuses_as(expected, Gated(forward), torch.randn(2, 64, 64), place)


class Images(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.norm, self.wide, self.narrow = (
            nn.GroupNorm(4, 64),
            nn.Conv2d(64, 64, 3, padding=1),
            nn.Conv2d(64, 64, 1),
        )
        self.row = nn.Parameter(torch.randn(2, 64, 1, 1))
        self.own_forward = forward

    def forward(self, x):
        return (self.own_forward(self, x),)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (
            lambda b, x: b.narrow(x) + b.wide(functional.silu(b.norm(x), inplace=True)),
            ["copy", "conv", "GroupNorm silu conv add", "copy"],
        ),
        (lambda b, x: b.wide(b.norm(x)) + b.row, ["copy", "GroupNorm conv shift", "copy"]),
        (lambda b, x: b.wide(b.norm(x)) + b.row[:1], ["copy", "GroupNorm conv", "add", "copy"]),
        (
            lambda b, x: b.wide(y := functional.silu(b.norm(x))) + y,
            ["copy", "GroupNorm silu", "conv add", "copy"],
        ),
        (lambda b, x: b.wide(b.norm(x).relu()), ["copy", "GroupNorm", "relu", "conv", "copy"]),
        (lambda b, x: b.wide(b.norm(x[:, :, 1:])).flatten(1), ["copy", "GroupNorm conv", "copy"]),
        (lambda b, x: b.norm(b.wide(x)).flip(2), ["conv", "copy", "GroupNorm", "copy", "flip"]),
        (lambda b, x: b.wide(b.norm(x.flatten(2)).view_as(x)), ["GroupNorm", "conv"]),
    ],
    ids=["resnet", "rows", "one row", "shared", "relu", "slice", "other operator", "no image"],
)
def test_images_are_channels_last_within_a_block_and_leave_it_as_they_would(place, forward, expected):
    fused, unfused = assert_fuses_as(expected, Images(forward), torch.randn(2, 64, 6, 5), place)
    assert fused.stride() == unfused.stride()


def test_a_wrong_program_is_dropped_with_a_warning(place, monkeypatch):
    monkeypatch.setattr(block.Program, "__call__", lambda self, tensors, like: (like,))
    lone, call = lone_block(lambda block, y: y.tanh() * 9, place)
    with pytest.warns(UserWarning, match="Block gives another result when it is fused"):
        first = output(lone, call)
    with torch.no_grad():
        assert torch.equal(first, Block.forward(lone, **call)[0].float())
    assert programs(lone) == [None]
    assert "fused" not in lone.second.qplug_implementation


def test_a_block_gives_up_on_ever_new_shapes(place, monkeypatch):
    monkeypatch.setattr(block, "MAX_RECORDINGS", 2)
    lone, call = lone_block(lambda block, y: y.tanh(), place)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (1, 2, 1, 3):
            output(lone, {"x": call["x"][:, :tokens].contiguous()})
    assert ["further ones run unfused" in str(each.message) for each in caught] == [True]
    assert len(programs(lone)) == 2


def test_fused_blocks_compile_as_one_graph():
    model, call = build("vit")
    qplug.quantize(model, "dense")
    assert torch.equal(
        output(torch.compile(model, fullgraph=True, backend="eager"), call), output(model, call)
    )


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.extended
def test_the_kernels_compile(monkeypatch, architecture):
    fuse_on_the_cpu(monkeypatch)
    formulas = set()
    make = steps.FormulaKernel
    monkeypatch.setattr(steps, "FormulaKernel", lambda rows: formulas.add(rows.formula) or make(rows))
    for family in ("flux", "qwen-image"):
        model, call = build(family, dtype=torch.bfloat16)
        output(fused_and_unfused(model, call)[0], call)
    for formula in formulas:
        assert_compiles_cleanly(formula_spec(formula), architecture)


def test_attentions_are_collected_when_asked_for_and_blocks_fuse_in_between(place, monkeypatch):
    model, call = build("bert", *place)
    model.set_attn_implementation("eager")
    fused, unfused = fused_and_unfused(model, call)
    runs, run = [], block.Program.__call__
    monkeypatch.setattr(block.Program, "__call__", lambda *args: runs.append(1) or run(*args))
    for asked in (True, False, True, False):
        runs.clear()
        with torch.no_grad():
            result = fused(**call, output_attentions=asked, output_hidden_states=asked)
            expected = unfused(**call, output_attentions=asked, output_hidden_states=asked)
        assert bool(runs) is not asked
        if asked:
            assert (len(result.attentions), len(result.hidden_states)) == (2, 3)
            torch.testing.assert_close(result.attentions, expected.attentions)
            torch.testing.assert_close(result.hidden_states, expected.hidden_states)
