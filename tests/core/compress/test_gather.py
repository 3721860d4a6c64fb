import contextlib
import copy
import gc
import threading
import weakref
from collections import Counter

import pytest
import torch
from language_models import language_model
from pretrained_folders import build, tiny_transformer
from torch import nn

import qplug
from qplug.compress.calibration.blocks import find_blocks
from qplug.compress.calibration.gather import gather_statistics
from qplug.compress.holders import opened

BOTH = ("amax", "hessian")


def layers_of(model):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) or type(module).__name__ == "Conv1D"
    }


def each_layer(*args, **keywords):
    batches = gather_statistics(*args, **keywords)
    del args
    with contextlib.closing(batches):
        for batch in batches:
            yield from batch.items()


def gathered(model, batches, **keywords):
    return dict(each_layer(model, layers_of(model), batches, BOTH, **keywords))


def inputs_of(model, name, batches):
    """What a layer reads in plain forward passes, one batch after another."""
    seen = []
    hook = model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))
    with hook, torch.no_grad():
        for batch in copy.deepcopy(batches):
            model(**batch) if isinstance(batch, dict) else model(batch)
    return seen


def assert_describes(statistics, layer, inputs):
    """Checks the Hessian by what it is for: W H W' is twice the mean outer product of the layer's outputs."""
    axis = 1 if isinstance(layer, nn.Conv2d) else -1
    channels = torch.cat([each.movedim(axis, -1).flatten(0, -2) for each in inputs])
    torch.testing.assert_close(statistics.amax, channels.abs().amax(0))
    if isinstance(layer, nn.Conv2d):
        weight = layer.weight.flatten(1)
        outputs = [layer._conv_forward(each, layer.weight, None) for each in inputs]
        outputs = torch.cat([each.movedim(1, -1).flatten(0, -2) for each in outputs])
        actual, expected = weight @ statistics.hessian @ weight.T, 2 * outputs.T @ outputs / len(outputs)
    else:
        actual, expected = statistics.hessian, 2 * channels.T @ channels / len(channels)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())


def assert_sees_compressed_blocks(model, batches, every=1):
    """Replaces each layer by a changed copy, and checks against the model as its block found it."""
    block_of = {name: block for block in find_blocks(model, layers_of(model)) for name in block.layers}
    shadow, waiting, current = copy.deepcopy(model), {}, None
    for index, (name, statistics) in enumerate(each_layer(model, layers_of(model), batches, BOTH)):
        if block_of[name] != current:
            current = block_of[name]
            while waiting:
                shadow.set_submodule(*waiting.popitem())
        if index % every == 0:
            assert_describes(statistics, shadow.get_submodule(name), inputs_of(shadow, name, batches))
        changed = copy.deepcopy(model.get_submodule(name))
        changed.weight = nn.Parameter(changed.weight.detach() * 0.8)
        model.set_submodule(name, changed)
        waiting[name] = copy.deepcopy(changed)
    assert index + 1 == len(block_of)


def pair(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(pair() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


class Backwards(Stack):
    def forward(self, x):
        skips = []
        for block in reversed(self.blocks):
            skips.append(x := block(x))
        return sum(skips)


class InPlace(Stack):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.insert(0, nn.LeakyReLU(0.5, inplace=True))

    def forward(self, x):
        for block in self.blocks:
            x += block(x)
        return x


class KeepsSkipsOnItself(Stack):
    def forward(self, x):
        self.skips = [x]
        for block in self.blocks:
            x = block(x) + self.skips[0]
        return x


class Looped(Stack):
    def forward(self, x):
        x = self.blocks[1](self.blocks[0](x))
        for _ in range(3):
            x = self.blocks[2](3 * x)
        return x


class Sideways(Stack):
    def forward(self, x):
        x = self.blocks[1].forward(self.blocks[0](x))
        return self.blocks[2][2](self.blocks[2][0](x))


class Branching(Stack):
    def forward(self, x):
        return self.blocks[2](self.blocks[len(x) % 2](x))


class Autocasting(Stack):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x.bfloat16())


def plain_sequence():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))


@pytest.fixture
def rows():
    return [torch.randn(count, 8) for count in (5, 2, 7)]


@pytest.mark.parametrize(
    "make", [Stack, Backwards, InPlace, KeepsSkipsOnItself, Looped, Sideways, Branching, plain_sequence]
)
def test_own_classes(make, rows):
    before = copy.deepcopy(rows)
    assert_sees_compressed_blocks(make(), rows)
    assert all(map(torch.equal, rows, before))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_transformers_models_with_their_cache_left_on(kind):
    model = tiny_transformer(kind)
    names = ["input_ids", "decoder_input_ids"] if kind == "t5" else ["input_ids"]
    assert_sees_compressed_blocks(model, [{key: torch.randint(99, (2, n)) for key in names} for n in (5, 9)])
    assert model.config.use_cache


def test_layers_that_a_model_applies_again_and_again():
    model, batches = tiny_transformer("albert"), [torch.randint(99, (1, 6)) for _ in range(2)]
    name = "encoder.albert_layer_groups.0.albert_layers.0.ffn"
    inputs = inputs_of(model, name, batches)
    assert len(inputs) == 4
    assert_describes(gathered(model, batches)[name], model.get_submodule(name), inputs)


def test_unet_with_skip_connections():
    workload = build("unet-small:size=4", seq_len=3, calibration_samples=2)
    assert_sees_compressed_blocks(workload.model, workload.calibration().batches, every=9)


def test_unet_costs_two_passes_and_one_trace():
    workload = build("unet-small:size=4", seq_len=3)
    layers, calls = layers_of(workload.model), Counter()
    for name, layer in layers.items():
        layer.register_forward_hook(lambda *_, name=name: calls.update([name]))
    batches = workload.calibration().batches
    assert all(dict(each_layer(workload.model, layers, batches, ["amax"])).values())
    assert max(calls.values()) == 2 * len(batches) + 1


@pytest.mark.parametrize(
    "keywords",
    [
        {"kernel_size": 1},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 3), "dilation": 2, "padding": "same"},
        {"kernel_size": 3, "padding": (1, 2), "padding_mode": "reflect"},
    ],
)
def test_convolutions(keywords):
    # 32 channels of 3x3 patches span two panels of the Hessian.
    layer, images = nn.Conv2d(32, 300, **keywords), [torch.randn(2, 32, 7, 9), torch.randn(1, 32, 5, 5)]
    statistics = gathered(nn.Sequential(layer), images)["0"]
    assert_describes(statistics, layer, images)
    assert torch.equal(statistics.hessian, statistics.hessian.T)
    assert torch.equal(statistics.weight_amax, layer.weight.abs().amax((0, 2, 3)))


def test_grouped_convolution_averages_its_groups():
    layer, image = nn.Conv2d(4, 6, 1, groups=2), torch.randn(4, 5, 5)
    statistics = gathered(nn.Sequential(layer), [image])["0"]
    patches = torch.cat([group.flatten(1).T for group in image.chunk(2)])
    torch.testing.assert_close(statistics.hessian, 2 * patches.T @ patches / len(patches))
    assert statistics.weight_amax[2] == layer.weight[3:, 0].abs().max()


def test_query_key_and_value_share_their_statistics():
    model = tiny_transformer("llama")
    statistics = gathered(model, [torch.randint(99, (1, 6))])
    names = [f"model.layers.1.self_attn.{letter}_proj" for letter in "qkv"]
    weights = torch.cat([model.get_submodule(name).weight for name in names])
    for name in names:
        assert statistics[name].hessian is statistics[names[0]].hessian
        assert torch.equal(statistics[name].weight_amax, weights.abs().amax(0))
    assert statistics["model.layers.1.self_attn.o_proj"].amax is not statistics[names[0]].amax


def test_layers_outside_any_block_share_too(rows):
    class Gated(Stack):
        def __init__(self):
            super().__init__()
            self.gate, self.value = nn.Linear(8, 4), nn.Linear(8, 4)

        def forward(self, x):
            x = super().forward(x)
            return self.gate(input=x) * self.value(x)

    model = Gated()
    statistics = gathered(model, rows)
    assert statistics["gate"].weight_amax is statistics["value"].weight_amax
    assert_describes(statistics["gate"], model.gate, inputs_of(model, "value", rows))


def test_transposed_weights_of_gpt2():
    model = tiny_transformer("gpt2")
    statistics = gathered(model, [torch.randint(99, (1, 6))])["transformer.h.0.mlp.c_fc"]
    assert torch.equal(statistics.weight_amax, model.transformer.h[0].mlp.c_fc.weight.abs().amax(1))


def test_layers_that_are_never_called_get_none():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model.spare = nn.Linear(8, 8)
    statistics = gathered(model, [torch.randn(2, 3, 8)])
    unseen = {name for name, each in statistics.items() if each is None}
    assert unseen == {"spare", "layers.0.self_attn.out_proj", "layers.1.self_attn.out_proj"}


def test_only_one_block_is_held_at_a_time(rows):
    model, hessians, originals = Stack(6), [], []
    for name, statistics in each_layer(model, layers_of(model), rows, ["hessian"]):
        assert statistics.amax is None
        hessians.append(weakref.ref(statistics.hessian))
        originals.append(weakref.ref(model.get_submodule(name)))
        model.set_submodule(name, nn.Linear(8, 8))
        assert sum(each() is not None for each in hessians) <= 2
        assert sum(each() is not None for each in originals) <= 2


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_autocast_inside_the_model_and_modes_around_it(mode, rows):
    model = Autocasting()
    with mode():
        statistics = gathered(model, rows)["blocks.2.2"]
    assert_describes(statistics, None, [each.float() for each in inputs_of(model, "blocks.2.2", rows)])


@pytest.mark.parametrize("ending", ["finished", "closed", "failed"])
def test_nothing_is_left_behind(ending, rows):
    model = nn.Sequential(nn.BatchNorm1d(8), Stack(), nn.Dropout().eval())
    gc.collect()
    before = threading.active_count(), torch.get_num_threads()
    batches = [*rows, torch.randn(2, 9)] if ending == "failed" else rows
    generator = each_layer(model, layers_of(model), batches, BOTH)
    if ending == "failed":
        with pytest.raises(qplug.UsageError, match="failed on a calibration batch: RuntimeError"):
            next(generator)
    else:
        list(generator) if ending == "finished" else next(generator)
        generator.close()
    assert (threading.active_count(), torch.get_num_threads()) == before
    assert [part.training for part in model] == [True, True, False]
    assert model[0].num_batches_tracked == 0
    assert not any("forward" in vars(part) or part._forward_pre_hooks for part in model.modules())


def test_no_batches():
    with pytest.raises(qplug.UsageError, match="at least one batch"):
        gathered(Stack(), [])


def test_overflow_names_the_layer():
    with pytest.raises(qplug.QplugError, match=r"NaN or inf at the input of blocks\.0\.0"):
        gathered(Stack(), [torch.full((1, 8), torch.inf)])


@pytest.mark.gpu
@pytest.mark.parametrize("make", [Stack, Looped, plain_sequence])
def test_blocks_visit_the_gpu_one_by_one(make, rows):
    model = make()
    expected = gathered(model, rows)
    for name, statistics in each_layer(model, layers_of(model), rows, BOTH, device="cuda"):
        assert model.get_submodule(name).weight.is_cuda
        assert sum(layer.weight.is_cuda for layer in layers_of(model).values()) <= 2
        torch.testing.assert_close(statistics.hessian, expected[name].hessian.cuda())
        model.set_submodule(name, copy.deepcopy(model.get_submodule(name)))
    assert not any(weight.is_cuda for weight in model.parameters())


def test_a_table_that_is_the_head_too_is_calibrated_as_the_head():
    model, batches = language_model("llama", tie_word_embeddings=True), [torch.randint(90, (2, 6))]
    with opened(model, tables=True):
        inputs, name = inputs_of(model, "lm_head", batches), "model.embed_tokens.rows"
        assert_describes(gathered(model, batches)[name], model.lm_head, inputs)
