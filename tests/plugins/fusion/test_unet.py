"""A UNet is fused from its blocks' records. On a CPU the kernels are imitated, with their strides."""

import copy
import pickle

import pytest
import torch
from block_models import described, fuse_on_the_cpu, programs
from diffusers import UNet2DConditionModel, hooks
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.cache_utils import CacheMixin
from diffusers.models.resnet import ResnetBlock2D
from peft import LoraConfig

import qplug
from qplug.layers.base import QuantizedLayer, _Decoding
from qplug.variants.recipe import Recipe
from qplug_fusion import unet as old_names
from qplug_fusion.traced import block
from qplug_fusion.traced.classes import TracedBlock

pytestmark = pytest.mark.filterwarnings("error:.*unfused")

CONFIGURATIONS = {
    "linear projections": {"use_linear_projection": True},
    "convolution projections": {},
    "only cross-attention": {"only_cross_attention": True, "mid_block_scale_factor": 2.0},
    "scale and shift": {"resnet_time_scale_shift": "scale_shift"},
    "another activation": {"act_fn": "mish"},
    "resampling resnets": {
        "down_block_types": ("ResnetDownsampleBlock2D", "DownBlock2D"),
        "up_block_types": ("ResnetUpsampleBlock2D", "CrossAttnUpBlock2D"),
    },
}


def unet(device, dtype, **configuration):
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = UNet2DConditionModel(
        block_out_channels=(64, 128),
        layers_per_block=1,
        cross_attention_dim=48,
        attention_head_dim=2,
        **blocks | configuration,
    )
    # Fresh norms are the identity, which would hide a mix-up of them.
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval().to(device).type(dtype)


def inputs(device, dtype):
    sample, text = torch.randn(2, 4, 12, 10).to(device, dtype), torch.randn(2, 7, 48).to(device, dtype)
    return sample, torch.tensor(500, device=device), text


@torch.no_grad()
def run(model, arguments, **keywords):
    return model(*arguments, **keywords).sample.float()


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def quantized(model, variant, arguments):
    model = copy.deepcopy(model)
    qplug.quantize(model, variant, calibration=[arguments])
    return model


def fused_layers(model):
    return {
        name for name, layer in model.named_modules() if "fused" in getattr(layer, "qplug_implementation", "")
    }


@pytest.fixture
def runs(monkeypatch):
    """Lets blocks fuse on the CPU, and lists the programs that have run.

    No input is rounded, since in so deep a model one moved code moves many more, which would hide a fault.
    """
    fuse_on_the_cpu(monkeypatch)
    offer = QuantizedLayer.fused_runner
    monkeypatch.setattr(QuantizedLayer, "_new_runner", lambda layer: _Decoding(layer, "once"))
    monkeypatch.setattr(
        QuantizedLayer, "fused_runner", lambda *args, codes, **steps: None if codes else offer(*args, **steps)
    )
    ran, call = [], block.Program.__call__
    monkeypatch.setattr(block.Program, "__call__", lambda self, *args: ran.append(self) or call(self, *args))
    return ran


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    if request.param == "cuda":
        return "cuda", torch.float16
    fuse_on_the_cpu(monkeypatch)
    return "cpu", torch.float32


def pair_on_the_cpu(options="", **configuration):
    """A fused and an unfused model, and their arguments."""
    model, arguments = unet("cpu", torch.float32, **configuration), inputs("cpu", torch.float32)
    variants = (f"dense:kernel=reference{options}:fuse={fuse}" for fuse in ("true", "false"))
    return *(quantized(model, variant, arguments) for variant in variants), arguments


def assert_alike(fused, unfused, arguments, **keywords):
    """The second call replays what the first has recorded."""
    expected = run(unfused, arguments, **keywords)
    for _ in range(2):
        assert error(run(fused, arguments, **keywords), expected) < 1e-5


def has_run(module, runs):
    own = vars(module).get("_qplug_programs")
    return own is not None and any(program in runs for program in own.by_call.values())


TIME = ["silu", "addmm", "GroupNorm silu conv shift"]
RESNET, WIDENING_RESNET = [*TIME, "GroupNorm silu conv add"], [*TIME, "conv", "GroupNorm silu conv add"]
TRANSFORMER = [
    *("LayerNorm linear linear linear", "attention", "linear add"),
    *("LayerNorm linear", "linear linear", "attention", "linear add"),
    *("LayerNorm linear geglu", "linear add"),
]
BLOCKS = "mid_block.attentions.0.transformer_blocks"


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("name", "transformer"),
    [
        ("linear projections", ["GroupNorm", "linear", *TRANSFORMER, "linear add"]),
        ("convolution projections", ["GroupNorm conv", *TRANSFORMER, "conv add"]),
    ],
    ids=["Stable Diffusion 2", "Stable Diffusion 1.5"],
)
def test_the_steps_of_each_block(place, name, transformer, batch):
    sample, time, text = inputs(*place)
    arguments = sample[:batch], time, text[:batch]
    variant = "dense:kernel=reference" if place[0] == "cpu" else "dense"
    model = quantized(unet(*place, **CONFIGURATIONS[name]), variant, arguments)
    run(model, arguments)
    expected = {
        # Only the two that read the first convolution's planar output copy anything.
        "down_blocks.0.resnets.0": ["copy", *RESNET],
        "up_blocks.1.resnets.1": ["copy", *WIDENING_RESNET],
        **dict.fromkeys(["mid_block.resnets.0", "mid_block.resnets.1"], RESNET),
        **dict.fromkeys(["down_blocks.1.resnets.0", "up_blocks.1.resnets.0"], WIDENING_RESNET),
        **dict.fromkeys(["up_blocks.0.resnets.0", "up_blocks.0.resnets.1"], WIDENING_RESNET),
        **dict.fromkeys(["down_blocks.0.attentions.0", "mid_block.attentions.0"], transformer),
        **dict.fromkeys(["up_blocks.1.attentions.0", "up_blocks.1.attentions.1"], transformer),
    }
    assert {path: described(*programs(model.get_submodule(path))) for path in expected} == expected


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_fused_blocks_compute_what_diffusers_does(runs, name):
    fused, unfused, arguments = pair_on_the_cpu(**CONFIGURATIONS[name])
    assert_alike(fused, unfused, arguments)
    assert all(has_run(each, runs) for each in fused.modules() if isinstance(each, ResnetBlock2D))
    assert has_run(fused.mid_block.attentions[0], runs)


def test_ten_blocks_within_one_are_one_record_as_in_sdxl(runs):
    fused, _, arguments = pair_on_the_cpu(use_linear_projection=True, transformer_layers_per_block=(1, 10))
    run(fused, arguments)
    steps = described(*programs(fused.mid_block.attentions[0]))
    assert steps.count("LayerNorm linear geglu") == 10
    # The keys and values of two blocks read the same text.
    assert steps.count("linear linear linear linear") == 5


def test_float_convolutions_pass_channels_last_images_on(runs):
    model, arguments = unet("cpu", torch.float32), inputs("cpu", torch.float32)
    qplug.quantize(model, Recipe({"*.conv2": "dense:kernel=reference"}))
    run(model, arguments)
    assert described(*programs(model.up_blocks[0].resnets[0])) == [
        *("GroupNorm silu", "convolution", "silu", "addmm", "add", "convolution", "GroupNorm silu conv add")
    ]


@torch.no_grad()
def test_8_bit_attention_runs_within_a_fused_block(runs):
    fused, unfused, _ = pair_on_the_cpu(":attention=int8", use_linear_projection=True)
    x, text = torch.randn(1, 128, 32, 32), torch.randn(1, 7, 48)
    ours, theirs = (each.mid_block.attentions[0] for each in (fused, unfused))
    assert error(ours(x, text).sample, theirs(x, text).sample) < 1e-3
    (program,) = programs(ours)
    assert described(program) == ["copy", "GroupNorm", "linear", *TRANSFORMER, "linear add"]
    assert program.steps[4]._call.name == "int8_attention"


def add_adapter(model):
    torch.manual_seed(1)
    model.add_adapter(
        LoraConfig(r=4, lora_alpha=32, target_modules=["to_v", "conv2"], init_lora_weights=False)
    )


def add_hooks(model):
    for name, module in model.named_modules():
        if name.endswith(("norm2", "ff.net.0")):
            module.register_forward_hook(lambda module, args, output: output * 2)


def patch_forwards(model):
    for name, module in model.named_modules():
        if name.endswith(("norm2", "attn1")):
            module.forward = lambda x, *args, **kwargs: x


@pytest.mark.parametrize("change", [add_adapter, add_hooks, patch_forwards])
def test_a_later_change_counts_and_only_an_adapter_stays_fused(runs, change):
    fused, unfused, arguments = pair_on_the_cpu()
    before = run(fused, arguments)
    runs.clear()
    change(fused)
    change(unfused)
    assert error(before, run(unfused, arguments)) > 0.05
    assert_alike(fused, unfused, arguments)
    for each in (fused.mid_block.resnets[0], fused.mid_block.attentions[0]):
        assert has_run(each, runs) == (change is add_adapter)


def test_a_mask_fuses_and_a_processor_that_reads_an_empty_tensor_does_not(runs):
    fused, unfused, arguments = pair_on_the_cpu()
    assert_alike(fused, unfused, arguments, encoder_attention_mask=torch.tensor([[1, 1, 0, 0, 0, 0, 0]] * 2))
    assert has_run(fused.mid_block.attentions[0], runs)
    for model in (fused, unfused):
        model.set_attn_processor(AttnProcessor())
    runs.clear()
    assert_alike(fused, unfused, arguments)
    assert not any(has_run(each, runs) for each in fused.mid_block.attentions.modules())


@pytest.mark.parametrize("skip_ff", [True, False], ids=["whole block", "attention"])
def test_diffusers_skips_layers_and_fusion_returns_afterwards(runs, skip_ff):
    fused, unfused, arguments = pair_on_the_cpu()
    before = run(fused, arguments)
    for model in (fused, unfused):
        hooks.apply_layer_skip(model, hooks.LayerSkipConfig([0], fqn=BLOCKS, skip_ff=skip_ff))
    assert error(run(unfused, arguments), before) > 1e-3
    assert_alike(fused, unfused, arguments)
    hooks.HookRegistry.check_if_exists_or_initialize(fused).remove_hook("layer_skip_hook")
    runs.clear()
    assert torch.equal(run(fused, arguments), before)
    assert has_run(fused.mid_block.attentions[0], runs)


def test_diffusers_caches_inner_blocks_which_then_fuse_on_their_own(runs):
    def outputs(model):
        torch.manual_seed(1)
        transformer, x, text = model.mid_block.attentions[0], torch.randn(2, 128, 4, 4), torch.randn(2, 7, 48)
        hooks.apply_first_block_cache(transformer, hooks.FirstBlockCacheConfig(threshold=10))
        with torch.no_grad(), CacheMixin.cache_context(transformer, "cond"):
            return [transformer(x + shift, text).sample for shift in (0, torch.randn_like(x))]

    fused, unfused, _ = pair_on_the_cpu(use_linear_projection=True, transformer_layers_per_block=2)
    torch.testing.assert_close(outputs(fused), outputs(unfused), rtol=1e-4, atol=1e-4)
    inner = [program for each in fused.get_submodule(BLOCKS) for program in programs(each)]
    assert list(map(runs.count, inner)) == [2, 1]
    assert list(map(described, inner)) == [TRANSFORMER] * 2


def test_the_names_in_old_pickles_are_the_classes_of_fused_blocks():
    middle = pair_on_the_cpu()[0].mid_block
    for each in (middle.resnets[0], middle.attentions[0], middle.attentions[0].transformer_blocks[0]):
        assert getattr(old_names, type(each).__name__) is type(each)


def test_fusion_leaves_state_and_checkpoints_alone(tmp_path):
    model, arguments = unet("cpu", torch.float32), inputs("cpu", torch.float32)
    fused, unfused = quantized(model, "dense", arguments), quantized(model, "dense:fuse=false", arguments)
    assert type(unfused.mid_block.resnets[0]) is ResnetBlock2D
    torch.testing.assert_close(fused.state_dict(), unfused.state_dict(), rtol=0, atol=0)
    qplug.save(fused, tmp_path / "model")
    for same in (fused, qplug.load(tmp_path / "model"), pickle.loads(pickle.dumps(fused))):
        assert isinstance(same.mid_block.resnets[0], TracedBlock)
        assert torch.equal(run(same, arguments), run(unfused, arguments))


def test_fused_blocks_compile_as_one_graph():
    arguments = inputs("cpu", torch.float32)
    middle = quantized(unet("cpu", torch.float32), "dense", arguments).mid_block
    x, embedding, text = torch.randn(2, 128, 4, 4), torch.randn(2, 256), arguments[2]
    with torch.no_grad():
        compiled = torch.compile(middle, fullgraph=True, backend="eager")
        assert torch.equal(compiled(x, embedding, text), middle(x, embedding, text))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "dtype", "name"),
    [
        ("dense", torch.float16, "linear projections"),
        ("dense:kernel=sm80", torch.bfloat16, "convolution projections"),
        ("dense:min_k=100", torch.float16, "only cross-attention"),
    ],
)
def test_fused_kernels_are_as_close_to_float_as_unfused_ones(variant, dtype, name):
    model, arguments = unet("cuda", dtype, **CONFIGURATIONS[name]), inputs("cuda", dtype)
    fused, unfused = (
        quantized(model, variant, arguments),
        quantized(model, f"{variant}:fuse=false", arguments),
    )
    expected = run(model, arguments)
    quantization_error = error(run(unfused, arguments), expected)
    assert error(run(fused, arguments), expected) < 1.15 * quantization_error
    inner = f"{BLOCKS}.0"
    assert {"mid_block.resnets.0.conv1", f"{inner}.attn1.to_q", f"{inner}.ff.net.0.proj"} <= fused_layers(
        fused
    )
    assert not fused_layers(unfused)


@pytest.mark.gpu
def test_fused_kernels_follow_moves_and_new_norm_weights():
    arguments = inputs("cuda", torch.float16)
    model = quantized(unet("cuda", torch.float16, use_linear_projection=True), "dense", arguments)
    before = run(model, arguments)
    assert torch.equal(run(model.cpu().cuda(), arguments), before)
    for module in model.modules():
        if isinstance(module, torch.nn.GroupNorm | torch.nn.LayerNorm):
            module.weight = torch.nn.Parameter(module.weight * 2)
    after = run(model, arguments)
    assert error(after, before) > 0.1
    assert torch.equal(after, run(copy.deepcopy(model), arguments))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fuse_false_holds_for_its_own_lines_of_a_recipe_also_after_loading(device, tmp_path):
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = unet(device, dtype)
    lines = {"*": "dense", "mid_block.*": "dense:fuse=false", "*.conv2+*.to_k": "dense:fuse=false"}
    names = qplug.quantize(model, Recipe(lines)).quantized
    unfused = {name for name in names if name.startswith("mid_block.") or name.endswith((".conv2", ".to_k"))}
    qplug.save(model, tmp_path)
    for each in (model, qplug.load(tmp_path, device=device)):
        assert {name for name in names if not each.get_submodule(name).fusable} == unfused
        assert not any(isinstance(module, TracedBlock) for module in each.mid_block.modules())
        assert isinstance(each.down_blocks[0].resnets[0], TracedBlock)
        if device == "cuda":
            run(each, inputs(device, dtype))
            assert "down_blocks.0.resnets.0.conv1" in fused_layers(each)
            assert fused_layers(each).isdisjoint(unfused)
