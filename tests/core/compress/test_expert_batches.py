"""Experts that are compressed side by side must come out as they would one at a time."""

import copy
import weakref

import pytest
import torch
import transformers
from expert_models import todays_model
from fake_backends import PlainInt8, install_backend
from tiny_models import relative_error

import qplug
from qplug.compress import batching
from qplug.compress.calibration.gather import gather_statistics
from qplug.compress.calibration.observer import Observer
from qplug.compress.holders import opened
from qplug.compress.walk import find_layers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BOTH = ("amax", "hessian")


def expert_layers(model):
    return {name: site.module for name, site in find_layers(model).items() if ".experts." in name}


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_each_expert_gets_the_statistics_of_its_own_tokens_however_uneven(device):
    model = todays_model("GptOss", num_hidden_layers=1, layer_types=["full_attention"]).to(device)
    block, given = model.model.layers[0].mlp, []
    block.router.bias[2] = 1e4
    tokens = torch.randint(96, (32, 64), device=device)
    with block.experts.register_forward_pre_hook(lambda _, args: given.extend(args)):
        model(tokens)
    with opened(model, tables=False):
        layers = expert_layers(model)
        batches = list(gather_statistics(model, layers, [tokens], BOTH))
        assert [len(batch) for batch in batches] == [4, 4]
        alone = Observer(layers, BOTH, None)
        with alone.watching():
            for index in range(4):
                own = given[0][(given[1] == index).any(1)]
                assert len(own) >= 256
                block.experts.run_expert(index, own)
    for name, statistics in (batches[0] | batches[1]).items():
        expected = alone.take(name)
        assert statistics.samples == pytest.approx(expected.samples, rel=0.01)
        for field in ("amax", "weight_amax", "mean", "hessian"):
            assert relative_error(getattr(statistics, field), getattr(expected, field)) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "variant", "sizes"),
    [
        ("GptOss", "int4", {}),
        ("Qwen3Moe", "int4:method=nearest", {}),
        ("Qwen3Moe", "int4:exclude=*.1.gate_up_proj", {"moe_intermediate_size": 36}),
    ],
)
def test_a_batch_gives_the_layers_that_single_experts_do(monkeypatch, device, family, variant, sizes):
    together = todays_model(family, **sizes).to(device)
    alone, data = copy.deepcopy(together), [torch.randint(96, (8, 64), device=device)]
    variant += ":include=*.0.mlp.experts.*"
    names = qplug.quantize(together, variant, data).quantized
    monkeypatch.setattr(batching, "_MAX_EXPERTS", 1)
    assert sorted(qplug.quantize(alone, variant, data).quantized) == sorted(names)
    is_exact = "nearest" in variant and device == "cpu"
    for name in names:
        ours, theirs = together.get_submodule(name), alone.get_submodule(name)
        # Products of another shape round differently, which can tip a code and those after it.
        assert relative_error(ours.dequantize(), theirs.dequantize()) <= (0 if is_exact else 0.03)
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in ours.buffers())


def test_a_backend_gets_stacked_statistics_and_may_hand_a_batch_back(monkeypatch):
    shapes, singles = [], []

    def quantize_layers(layers, names, statistics):
        shapes.append(tuple(statistics.hessian.shape))
        assert statistics.amax is None
        return None if "down" in names[0] else [qplug.Skip("first"), *map(PlainInt8, layers[1:])]

    def quantize_layer(layer, name):
        singles.append(name)
        return PlainInt8(layer)

    hooks = {"quantize_layer": quantize_layer, "quantize_layers": quantize_layers}
    install_backend(
        monkeypatch, "many", describe_backend=lambda: qplug.Backend(statistics=("hessian",)), **hooks
    )
    summary = qplug.quantize(todays_model("Qwen3Moe"), "many:include=*.0.mlp.*", [torch.randint(96, (8, 64))])
    assert shapes == [(4, 64, 64), (4, 32, 32)]
    assert singles == [f"model.layers.0.mlp.experts.{index}.down_proj" for index in range(4)]
    assert summary.skipped["model.layers.0.mlp.experts.0.gate_up_proj"] == "first"
    assert len(summary.quantized) == 7


def test_too_few_results_are_refused(monkeypatch):
    install_backend(monkeypatch, "few", quantize_layer=lambda: None, quantize_layers=lambda: [None])
    with pytest.raises(qplug.QuantizeError, match="one result for each layer"):
        qplug.quantize(todays_model("Qwen3Moe"), "few")


def test_one_bad_expert_is_named_and_costs_the_others_nothing():
    model, name = todays_model("Qwen3Moe"), "model.layers.1.mlp.experts.2.down_proj"
    stack = model.model.layers[1].mlp.experts.down_proj.data
    stack[2, 0, 0] = torch.nan
    with pytest.raises(qplug.UsageError, match=f"exclude={name}"):
        qplug.quantize(model, "int4")
    stack[2, 0, 0] = 1e6
    summary = qplug.quantize(model, "int4")
    assert [each for each in summary.skipped if ".experts." in each] == [name]


def test_inputs_that_are_not_finite_name_an_expert():
    model = todays_model("Qwen3Moe")
    model.model.layers[0].post_attention_layernorm.weight.data[0] = torch.nan
    with pytest.raises(qplug.QuantizeError, match=r"NaN or inf at the input of model.layers.0.mlp.experts"):
        qplug.quantize(model, "int4:include=*.experts.*", [torch.randint(96, (2, 16))])


@pytest.mark.parametrize("variant", ["int4", "int4:method=nearest", "dense"])
def test_a_blocks_float_experts_are_freed_before_the_next_blocks_are_done(variant):
    model, alive = todays_model("Qwen3Moe"), []
    stack = weakref.ref(model.model.layers[0].mlp.experts.gate_up_proj.untyped_storage())
    qplug.quantize(
        model, variant, [torch.randint(96, (2, 16))], progress=lambda *_: alive.append(bool(stack()))
    )
    # Each block has four layers of attention and two batches of experts.
    assert alive == [True] * 5 + [False] * 7


@pytest.mark.parametrize(("free", "sizes"), [(20e9, [64] * 2), (3e9, [16] * 8), (0, [1] * 128)])
def test_a_gpu_takes_as_many_experts_as_it_has_room_for(monkeypatch, free, sizes):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free), 85 * 10**9))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(num_hidden_layers=1))
    with opened(model, tables=False):
        parts = list(batching.batches_by_part(model, expert_layers(model), torch.device("cuda")))
    assert [list(map(len, part)) for part in parts] == [[size, size] for size in sizes]


@pytest.mark.parametrize("is_grouped", [False, True])
def test_the_summary_says_when_experts_have_no_grouped_kernel(monkeypatch, is_grouped):
    kind = type("Layer", (PlainInt8,), {"experts_runner": lambda *_: None} if is_grouped else {})
    install_backend(monkeypatch, "plain", quantize_layer=lambda layer: kind(layer))
    notes = qplug.quantize(todays_model("Qwen3Moe"), "plain").notes
    assert any("one after another" in note for note in notes) != is_grouped
