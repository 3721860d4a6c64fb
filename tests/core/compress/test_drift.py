"""Calibration's drift, checked against plain passes through a float and a changed model."""

import copy
import threading

import diffusers
import pytest
import torch
from expert_models import todays_model
from language_models import language_model
from pretrained_folders import tiny_transformer
from tiny_models import relative_error
from torch import nn

import qplug
from qplug.compress.calibration import drift
from qplug.compress.calibration.drift import bounded, difference
from qplug.compress.calibration.gather import gather_statistics
from qplug.compress.holders import opened
from qplug.compress.walk import find_layers


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(32, 64), nn.Linear(64, 32), gain

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, gain=1.0, repeats=1):
        super().__init__()
        self.blocks, self.repeats = nn.ModuleList(Residual(gain) for _ in range(3)), repeats

    def forward(self, x):
        for block in list(self.blocks) * self.repeats:
            x = block(x).mul_(0.9)
        return x


def drifts_while_shrinking(model, batches, **keywords):
    """Each layer's drift, where every layer is replaced by nine tenths of itself."""
    sites, drifts = find_layers(model), {}
    layers = {name: site.module for name, site in sites.items()}
    for batch in gather_statistics(model, layers, batches, ["hessian"], aimed=list(sites), **keywords):
        for name, statistics in batch.items():
            drifts[name] = statistics and statistics.drift
            shrunk = copy.deepcopy(sites[name].module)
            shrunk.weight = nn.Parameter(0.9 * shrunk.weight.detach())
            sites[name].put(shrunk)
    return drifts


def shrunk(model, is_shrunk):
    model = copy.deepcopy(model)
    for name, site in find_layers(model).items():
        if is_shrunk(name):
            site.module.weight = nn.Parameter(0.9 * site.module.weight.detach())
    return model


@torch.no_grad()
def seen_at(model, name, batch):
    """The arguments and the output of a module."""
    seen = []
    with model.get_submodule(name).register_forward_hook(
        lambda _, args, output: seen.extend(copy.deepcopy((args, output)))
    ):
        model(batch)
    return seen


def by_halves(rows, errors):
    return torch.stack([2 / len(rows) * x.T @ e for x, e in zip(rows.chunk(2), errors.chunk(2), strict=True)])


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize("gain", [1.0, -0.25])
def test_a_closer_takes_the_block_s_error_and_other_layers_their_inputs(count, gain):
    original, rows = Stack(gain), torch.randn(48, 32)
    with torch.inference_mode():
        drifts = drifts_while_shrinking(copy.deepcopy(original), rows.chunk(count))
    assert not drifts["blocks.0.up"].any()

    ours = shrunk(original, lambda name: name.startswith("blocks.0"))
    ((inputs,), actual), (_, wanted) = (seen_at(each, "blocks.1.up", rows) for each in (ours, original))
    assert relative_error(drifts["blocks.1.up"], by_halves(inputs, wanted - actual)) < 1e-4

    ours = shrunk(ours, lambda name: name == "blocks.1.up")
    (inputs,), _ = seen_at(ours, "blocks.1.down", rows)
    actual, wanted = (seen_at(each, "blocks.1", rows)[1] for each in (ours, original))
    assert relative_error(drifts["blocks.1.down"], by_halves(inputs, (wanted - actual) / gain)) < 1e-4


def test_experts_share_the_block_s_error_by_the_compressed_model_s_picks(monkeypatch):
    monkeypatch.setattr(drift, "_MAX_PULL", 1e9)
    original, tokens = language_model("granite", num_local_experts=4), torch.randint(96, (16, 48))
    block, experts = "model.layers.1", "model.layers.1.block_sparse_moe.experts"
    with opened(original, tables=False), torch.no_grad():
        drifts = drifts_while_shrinking(copy.deepcopy(original), tokens.chunk(2))
        ours = shrunk(original, lambda name: not (name.startswith(experts) and name.endswith("down_proj")))
        (inputs, picks, weights), _ = seen_at(ours, experts, tokens)
        assert not torch.equal(picks.sort().values, seen_at(original, experts, tokens)[0][1].sort().values)
        actual, wanted = (seen_at(each, block, tokens)[1].flatten(0, 1) for each in (ours, original))
        errors = difference(wanted, actual) / original.config.residual_multiplier
        holder = ours.get_submodule(experts)
        for index in range(4):
            shares = (weights * (picks == index)).sum(1) / weights.square().sum(1)
            rows = holder._activate(holder.expert(index).gate_up_proj(inputs))
            expected = by_halves(rows, errors * shares[:, None]) * len(rows) / shares.count_nonzero()
            assert relative_error(drifts[f"{experts}.{index}.down_proj"], expected) < 1e-3
            assert drifts[f"{experts}.{index}.gate_up_proj"] is None


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_what_stands_in_the_padding_changes_no_drift(family):
    model, mask = language_model(family), (torch.arange(24) < torch.tensor([[24], [9], [17], [13]])).long()
    tokens, drifts = torch.randint(2, 96, mask.shape), []
    with opened(model, tables=False):
        for filler in (0, 7):
            batch = {"input_ids": tokens.where(mask.bool(), filler), "attention_mask": mask}
            drifts.append(drifts_while_shrinking(copy.deepcopy(model), [batch]))
    names = [name for name, own in drifts[0].items() if own is not None and "layers.1" in name]
    assert len(names) >= 7
    for name in names:
        assert relative_error(drifts[1][name], drifts[0][name]) < 1e-3, name


def test_other_tokens_and_rows_that_overflowed_are_not_compared():
    actual = torch.randn(4, 64)
    wanted = actual * torch.tensor([[1.1], [3], [torch.inf], [0.8]])
    torch.testing.assert_close(difference(wanted, actual), actual * torch.tensor([[0.1], [2], [0], [-0.2]]))
    assert not difference(actual.roll(1, 0), actual).any()
    assert not difference(wanted[:3], actual).any()


def test_a_huge_error_counts_only_if_its_input_is_huge_too():
    rows, errors = torch.ones(7, 4), torch.ones(7, 9)
    rows[0], errors[:2], errors[2] = 1000, 1000, 0
    assert bounded(errors, rows)[:, 0].tolist() == pytest.approx([1000, 3, 0, 1, 1, 1, 1])


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_is_aimed_unless_it_is_the_table_too(is_tied):
    model = language_model("llama", tie_word_embeddings=is_tied, num_hidden_layers=1)
    with opened(model, tables=True):
        drifts = drifts_while_shrinking(model, [torch.randint(96, (2, 16))])
    assert drifts["model.embed_tokens.rows"] is None if is_tied else drifts["lm_head"].any()


def test_blocks_that_run_again_and_again_are_said_not_to_be_aimed():
    threads, batches = threading.active_count(), [torch.randn(64, 32)]
    assert not any("aiming" in note for note in qplug.quantize(Stack(), "int4", batches).notes)
    assert any(
        "6 of the layers" in note and "without aiming" in note
        for note in qplug.quantize(Stack(repeats=2), "int4", batches).notes
    )
    assert threading.active_count() == threads


def diffusion_transformer():
    model = diffusers.DiTTransformer2DModel(2, 16, 4, num_layers=3, sample_size=8, num_embeds_ada_norm=10)
    batch = {"timestep": torch.randint(1000, (96,)), "class_labels": torch.randint(10, (96,))}
    return model.eval(), batch | {"hidden_states": torch.randn(96, 4, 8, 8)}


def with_tokens(model, *names):
    return model, {name: torch.randint(3, 90, (96, 24)) for name in ("input_ids", *names)}


MODELS = {
    "llama": lambda: with_tokens(language_model("llama")),
    "gemma3": lambda: with_tokens(language_model("gemma3")),
    "granite": lambda: with_tokens(language_model("granite")),
    "llama4": lambda: with_tokens(todays_model("Llama4Text")),
    "t5": lambda: with_tokens(tiny_transformer("t5"), "decoder_input_ids"),
    "bert": lambda: with_tokens(tiny_transformer("bert")),
    "vit": lambda: (tiny_transformer("vit").vit, {"pixel_values": torch.randn(384, 3, 16, 16)}),
    "dit": diffusion_transformer,
}


def error_after(model, variant, batch, **keywords):
    *calibration, held_out = ({name: each.chunk(3)[at] for name, each in batch.items()} for at in range(3))
    compressed = copy.deepcopy(model)
    qplug.quantize(compressed, variant, calibration, **keywords)
    with torch.no_grad():
        return relative_error(*(qplug.run_batch(each, held_out)[0] for each in (compressed, model)))


@pytest.mark.extended
@pytest.mark.parametrize("kind", MODELS)
def test_the_default_comes_nearer_the_float_model_than_gptq(kind):
    model, batch = MODELS[kind]()
    assert error_after(model, "int3", batch) < error_after(model, "int3:method=gptq", batch)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "granite", "dit"])
def test_aiming_on_a_gpu_in_place_and_block_by_block(kind):
    model, batch = MODELS[kind]()
    expected = error_after(model, "int4", batch)
    assert error_after(model, "int4", batch, device="cuda") == pytest.approx(expected, rel=0.15)
    assert error_after(model.cuda(), "int4", batch) == pytest.approx(expected, rel=0.15)


def test_a_capped_closer_counts_a_huge_row_as_twice_the_median():
    model, rows, name = Stack(), torch.randn(33, 32), "blocks.0.down"
    model.blocks[0].up.register_forward_hook(lambda _, args, output: output * (args[0][:, :1].abs() / 100))
    rows[0, 0] = 1000
    (inputs,), _ = seen_at(model, name, rows)
    lengths = inputs.norm(dim=1, keepdim=True)
    assert lengths[0] > 100 * lengths.median()
    inputs = inputs * (2 * lengths.median() / lengths).clamp(max=1)
    layers = {name: model.get_submodule(name)}
    (batch,) = gather_statistics(model, layers, [rows], ["hessian"], aimed=[name], capped=[name])
    assert relative_error(batch[name].hessian, 2 * inputs.T @ inputs / 33) < 1e-5
