import copy
import functools
import pickle

import pytest
import torch
from diffusers import UNet2DConditionModel, hooks
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.cache_utils import CacheMixin
from peft import LoraConfig

import qplug
from qplug.variants.recipe import Recipe
from qplug_fusion import unet as blocks

CONFIGURATIONS = {
    "linear projections": {"use_linear_projection": True},
    "convolution projections": {},
    "only cross-attention": {"only_cross_attention": True, "mid_block_scale_factor": 2.0},
    "scale and shift": {"resnet_time_scale_shift": "scale_shift"},
}


def unet(device, dtype, **configuration):
    model = UNet2DConditionModel(
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=48,
        attention_head_dim=2,
        **configuration,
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
def steps(monkeypatch):
    """Lets the fused forwards run on the CPU, where each step calls its modules, and counts those steps."""
    taken = []
    monkeypatch.setattr(blocks, "can_fuse", lambda x: True)

    def counted(step, layer, *args, **kwargs):
        taken.append(layer)
        return step(layer, *args, **kwargs)

    for name in ("convolve", "project"):
        monkeypatch.setattr(blocks, name, functools.partial(counted, getattr(blocks, name)))
    return taken


def float_model_with_fused_forwards(**configuration):
    stock = unet("cpu", torch.float32, **configuration)
    fused = copy.deepcopy(stock)
    for block in fused.modules():
        block.__class__ = blocks.FUSED_CLASSES.get(type(block), type(block))
    return stock, fused


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_fused_forwards_compute_what_diffusers_does(steps, name):
    stock, fused = float_model_with_fused_forwards(**CONFIGURATIONS[name])
    arguments = inputs("cpu", torch.float32)
    assert error(run(fused, arguments), run(stock, arguments)) < 1e-5
    assert fused.mid_block.attentions[0].transformer_blocks[0].ff.net[2] in steps
    assert (fused.mid_block.resnets[0].conv1 in steps) == (name != "scale and shift")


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


CHANGES = pytest.mark.parametrize("change", [add_adapter, add_hooks, patch_forwards])


@CHANGES
def test_a_later_change_unfuses_its_block(steps, change):
    stock, fused = float_model_with_fused_forwards()
    arguments = inputs("cpu", torch.float32)
    before = run(fused, arguments)
    steps.clear()
    change(stock)
    change(fused)
    expected = run(stock, arguments)
    assert error(before, expected) > 0.05
    assert error(run(fused, arguments), expected) < 1e-5
    assert fused.mid_block.resnets[0].conv1 not in steps


def test_a_mask_or_another_processor_keeps_attention_unfused(steps):
    stock, fused = float_model_with_fused_forwards()
    arguments = inputs("cpu", torch.float32)
    mask = {"encoder_attention_mask": torch.tensor([[1, 1, 0, 0, 0, 0, 0]] * 2)}
    assert error(run(fused, arguments, **mask), run(stock, arguments, **mask)) < 1e-5
    fused.set_attn_processor(AttnProcessor())
    run(fused, arguments)
    assert fused.mid_block.attentions[0].transformer_blocks[0].ff.net[2] not in steps


BLOCKS = "mid_block.attentions.0.transformer_blocks"


@pytest.mark.parametrize("skip_ff", [True, False], ids=["whole block", "attention"])
def test_diffusers_skips_layers_and_fusion_returns_afterwards(steps, skip_ff):
    stock, fused = float_model_with_fused_forwards()
    arguments = inputs("cpu", torch.float32)
    before = run(stock, arguments)
    for model in (stock, fused):
        hooks.apply_layer_skip(model, hooks.LayerSkipConfig([0], fqn=BLOCKS, skip_ff=skip_ff))
    expected = run(stock, arguments)
    assert error(expected, before) > 1e-3
    assert error(run(fused, arguments), expected) < 1e-5
    hooks.HookRegistry.check_if_exists_or_initialize(fused).remove_hook("layer_skip_hook")
    steps.clear()
    assert error(run(fused, arguments), before) < 1e-5
    assert fused.get_submodule(BLOCKS)[0].ff.net[2] in steps


def test_diffusers_caches_blocks(steps):
    def outputs(model):
        torch.manual_seed(1)
        transformer, x, text = model.mid_block.attentions[0], torch.randn(2, 128, 4, 4), torch.randn(2, 7, 48)
        hooks.apply_first_block_cache(transformer, hooks.FirstBlockCacheConfig(threshold=10))
        with torch.no_grad(), CacheMixin.cache_context(transformer, "cond"):
            return [transformer(x + shift, text).sample for shift in (0, torch.randn_like(x))]

    stock, fused = float_model_with_fused_forwards(transformer_layers_per_block=2)
    torch.testing.assert_close(outputs(fused), outputs(stock), rtol=1e-4, atol=1e-4)
    assert [steps.count(block.ff.net[2]) for block in fused.get_submodule(BLOCKS)] == [2, 1]


def test_diffusers_knows_each_fused_class_whose_parent_it_knows():
    known = TransformerBlockRegistry._registry
    assert all((stock in known) == (fused in known) for stock, fused in blocks.FUSED_CLASSES.items())


def test_fusion_leaves_state_and_checkpoints_alone(tmp_path):
    model, arguments = unet("cpu", torch.float32), inputs("cpu", torch.float32)
    fused, unfused = quantized(model, "dense", arguments), quantized(model, "dense:fuse=false", arguments)
    assert type(unfused.mid_block.resnets[0]) is blocks.ResnetBlock2D.__base__
    torch.testing.assert_close(fused.state_dict(), unfused.state_dict(), rtol=0, atol=0)
    qplug.save(fused, tmp_path / "model")
    for same in (fused, qplug.load(tmp_path / "model"), pickle.loads(pickle.dumps(fused))):
        assert type(same.mid_block.resnets[0]) is blocks.ResnetBlock2D
        assert torch.equal(run(same, arguments), run(unfused, arguments))


def test_fused_blocks_compile_as_one_graph():
    arguments = inputs("cpu", torch.float32)
    block = quantized(unet("cpu", torch.float32), "dense", arguments).mid_block
    x, embedding, text = torch.randn(2, 128, 4, 4), torch.randn(2, 256), arguments[2]
    with torch.no_grad():
        compiled = torch.compile(block, fullgraph=True, backend="eager")
        assert torch.equal(compiled(x, embedding, text), block(x, embedding, text))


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
    block = "mid_block.attentions.0.transformer_blocks.0"
    assert {"mid_block.resnets.0.conv1", f"{block}.attn1.to_q", f"{block}.ff.net.0.proj"} <= fused_layers(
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
        assert not any(type(block) in blocks.FUSED_CLASSES.values() for block in each.mid_block.modules())
        assert type(each.down_blocks[0].resnets[0]) is blocks.ResnetBlock2D
        if device == "cuda":
            run(each, inputs(device, dtype))
            assert "down_blocks.0.resnets.0.conv1" in fused_layers(each)
            assert fused_layers(each).isdisjoint(unfused)
