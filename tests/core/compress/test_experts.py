import copy
import pickle
import random
import weakref

import pytest
import torch
import transformers
from block_models import fuse_on_the_cpu
from command_line import Project
from expert_models import EXPERTS, TOKENS, logits, todays_model
from fake_backends import PlainInt8, install_backend
from pretrained_folders import CHARACTERS, character_tokenizer
from tiny_models import relative_error
from torch import nn

import qplug
from qplug.compress.calibration.closers import closer_for
from qplug.compress.calibration.stacked_inputs import StackedInputs
from qplug.compress.holders import opened
from qplug.layers.experts import Experts
from qplug.measure.capture import capture
from qplug.measure.memory import stored_bytes
from qplug.report import read_report

FAMILIES = ["Mixtral", "Qwen3Moe", "DeepseekV3", "GptOss", "Llama4Text", "Ergo", "Falcon", "Llava"]


def batches():
    return [torch.randint(2, 90, (4, 48))]


@pytest.mark.extended
@pytest.mark.parametrize("variant", ["dense:embeddings=true", "int4:embeddings=true"])
@pytest.mark.parametrize("family", FAMILIES)
def test_todays_models_are_taken_whole_and_generate_and_reload(tmp_path, family, variant):
    model = todays_model(family)
    expected = logits(model)
    assert qplug.quantize(model, variant, batches()).coverage >= 0.9
    assert relative_error(logits(model), expected) < (0.15 if "dense" in variant else 0.5)
    written = model.generate(TOKENS, max_new_tokens=2, do_sample=False)
    qplug.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "pretrained")
    loaded, report = type(model).from_pretrained(tmp_path / "pretrained", output_loading_info=True)
    assert not any(report.values())
    for again in (qplug.load(tmp_path / "saved"), loaded):
        assert torch.equal(logits(again), logits(model))
        assert stored_bytes(again) == stored_bytes(model)
    assert torch.equal(loaded.generate(TOKENS, max_new_tokens=2, do_sample=False), written)


@pytest.mark.parametrize("family", EXPERTS)
def test_separate_experts_compute_what_stacked_ones_do(family):
    model = todays_model(family)
    expected = logits(model)
    with opened(model, tables=True):
        assert not any(parameter.ndim == 3 for parameter in model.parameters())
        torch.testing.assert_close(logits(model), expected)


@pytest.mark.parametrize("family", ["GptOss", "Llama4Text"])
def test_a_strangers_backend_gets_plain_layers_and_only_picked_experts_run(monkeypatch, family):
    def quantize_layer(layer):
        assert type(layer) is nn.Linear
        assert layer.weight.is_contiguous()
        return PlainInt8(layer)

    install_backend(monkeypatch, "plain", quantize_layer=quantize_layer)
    model, calls = todays_model(family, num_local_experts=8), []
    stack = weakref.ref(next(each for each in model.parameters() if each.ndim == 3))
    names = [name for name in qplug.quantize(model, "plain").quantized if ".experts." in name]
    assert len(names) == 2 * 8 * 2
    assert stack() is None
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(lambda _, args: calls.append(len(args[0])))
    model(TOKENS[:1, :1])
    assert calls == [1] * (2 * 2 * 2)


def test_routers_stay_float():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(8, 2), nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])

    assert qplug.quantize(Block(), "dense").skipped == {"gate": "protected router"}
    summary = qplug.quantize(todays_model("Llama4Text"), "dense:protect=false")
    assert not [name for name in summary.quantized if "router" in name]


def anatomy(model):
    modules = [(name, type(each), id(each), sorted(vars(each))) for name, each in model.named_modules()]
    return modules, [(name, id(each), each.data_ptr()) for name, each in model.named_parameters()]


@pytest.mark.filterwarnings("ignore:no layer was quantized")
def test_a_model_whose_experts_are_left_is_exactly_as_it_was(monkeypatch):
    install_backend(monkeypatch, "declines", quantize_layer=lambda: qplug.Skip("not today"))
    install_backend(monkeypatch, "fails", quantize_layer=lambda: 1 / 0)
    model = todays_model("Qwen3Moe")
    before, ties = anatomy(model), dict(model.all_tied_weights_keys)
    summary = qplug.quantize(model, "declines:embeddings=true:exclude=lm_head", batches())
    assert summary.skipped["model.layers.0.mlp.experts"] == "not today"
    assert summary.skipped["model.embed_tokens"] == "matched by exclude"
    with pytest.raises(qplug.QuantizeError):
        qplug.quantize(model, "fails")
    with pytest.raises(qplug.UsageError):
        qplug.quantize(model, "dense:embeddings=true", [])
    assert (anatomy(model), model.all_tied_weights_keys) == (before, ties)
    experts = anatomy(model.model.layers[0].mlp)
    qplug.quantize(model, "dense:exclude=*.0.mlp.experts.*")
    assert anatomy(model.model.layers[0].mlp) == experts


@pytest.mark.parametrize("family", ["Mixtral", "GptOss", "Ergo"])
def test_some_experts_may_stay_float(tmp_path, family):
    model = todays_model(family)
    qplug.quantize(model, "int4:include=*.1.mlp.experts.2.*")
    kept = model.model.layers[1].mlp.experts.get_parameter("0.down_proj.weight")
    assert kept.untyped_storage().nbytes() == kept.nbytes
    qplug.save(model, tmp_path)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for again in (*copies, qplug.load(tmp_path), type(model).from_pretrained(tmp_path)):
        assert torch.equal(logits(again), logits(model))
    assert qplug.quantize(model, "int4").coverage > 0.8


def test_a_refused_load_leaves_the_skeleton_as_it_was(tmp_path):
    model, skeleton = todays_model("Qwen3Moe"), todays_model("Qwen3Moe", moe_intermediate_size=64)
    qplug.quantize(model, "dense:embeddings=true")
    qplug.save(model, tmp_path)
    before = anatomy(skeleton)
    with pytest.raises(qplug.CheckpointError, match="was saved with the shape"):
        qplug.load(tmp_path, skeleton)
    assert anatomy(skeleton) == before


def recording_backend(monkeypatch, record):
    def quantize_layer(name, statistics):
        record(name, statistics)
        return qplug.Skip("only looks")

    described = qplug.Backend(statistics=("amax", "hessian"))
    install_backend(monkeypatch, "looks", describe_backend=lambda: described, quantize_layer=quantize_layer)


@pytest.mark.filterwarnings("ignore:no layer was quantized")
def test_an_expert_is_calibrated_on_its_own_tokens_and_a_rare_one_on_others_too(monkeypatch):
    model, seen, given = todays_model("GptOss", num_hidden_layers=1, layer_types=["full_attention"]), {}, []
    block = model.model.layers[0].mlp
    block.router.bias.data[3] = -1e4
    batch = {"input_ids": torch.randint(96, (16, 72)), "attention_mask": torch.ones(16, 72, dtype=torch.long)}
    batch["attention_mask"][:, 64:] = 0
    with block.experts.register_forward_pre_hook(lambda _, args: given.extend(args)), torch.no_grad():
        model(**batch)
    recording_backend(monkeypatch, seen.__setitem__)
    qplug.quantize(model, "looks", [batch])
    own = given[0][(given[1] == 0).any(1) & batch["attention_mask"].flatten().bool()]
    statistics = seen["model.layers.0.mlp.experts.0.gate_up_proj"]
    torch.testing.assert_close(statistics.mean, own.mean(0))
    torch.testing.assert_close(statistics.hessian.diagonal(), 2 * own.square().mean(0))
    for layer in ("gate_up_proj", "down_proj"):
        assert 250 <= seen[f"model.layers.0.mlp.experts.3.{layer}"].samples <= 256


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:no layer was quantized")
@pytest.mark.parametrize("family", ["Mixtral", "Llama4Text"])
def test_calibrating_128_experts_holds_few_hessians_and_takes_few_passes(monkeypatch, family):
    storages, held, passes = weakref.WeakSet(), [], []
    add = StackedInputs.add

    def noting(self, *args):
        add(self, *args)
        storages.add(self._upper.untyped_storage())

    def record(name, statistics):
        held.append((sum(each.nbytes() for each in storages) / (4 * 64 * 64), statistics.samples))

    monkeypatch.setattr(StackedInputs, "add", noting)
    recording_backend(monkeypatch, record)
    model = todays_model(family, num_local_experts=128, num_hidden_layers=1)
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: passes.append(1))
    qplug.quantize(model, "looks", [torch.randint(96, (8, 64))])
    assert len(held) > 256
    assert 2 < max(count for count, _ in held) <= 24
    assert min(samples for _, samples in held[4:]) >= 200
    assert len(passes) == 2


@pytest.mark.extended
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe", "GptOss", "Llama4Text", "Ergo"])
@pytest.mark.parametrize("options", ["", ":exclude=*.experts.1.*"])
def test_compressing_while_loading_gives_the_same_model(tmp_path, family, options):
    model, variant = todays_model(family), f"int4:embeddings=true{options}"
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=qplug.hf.QplugConfig(variant))
    summary, streamed = qplug.quantize(model, variant), loaded.hf_quantizer.summary
    assert (sorted(streamed.quantized), streamed.skipped) == (sorted(summary.quantized), summary.skipped)
    assert torch.equal(logits(loaded), logits(model))


def test_the_decode_loop_says_why_it_cannot_take_experts_on_a_cpu():
    model = todays_model("Mixtral")
    qplug.quantize(model, "dense")
    with pytest.warns(UserWarning, match="eager loop: the model is not on an NVIDIA GPU"):
        written = qplug.graphed(model).generate(TOKENS, max_new_tokens=2)
    assert torch.equal(written, model.generate(TOKENS, max_new_tokens=2))


@pytest.mark.extended
def test_run_and_tune_take_experts_and_tables(tmp_path):
    project, variant = Project(tmp_path), "dense:embeddings=true:kernel=reference"
    todays_model("Mixtral", vocab_size=len(CHARACTERS), num_hidden_layers=1).save_pretrained(tmp_path / "moe")
    character_tokenizer().save_pretrained(tmp_path / "moe")
    for name in ("data", "calibration"):
        (tmp_path / f"{name}.txt").write_text("".join(random.Random(name).choices("abcdefgh ", k=600)))
    flags = f"--model moe --backends {variant} --seq-len 32 --data data.txt --calibration calibration.txt"
    for command in ("run --out ran", "tune --objective size --max-kl 0.1 --out tuned"):
        done = project.call(f"{command} {flags} --repeats 1")
        assert done.returncode == 0, done.stderr
        assert "never reach" not in done.stdout
    for folder in ("ran", "tuned"):
        assert read_report(tmp_path / folder).results[-1].metrics["coverage"].value > 0.98
    model = qplug.load(tmp_path / "tuned").model
    for name in ("embed_tokens.rows", "layers.0.mlp.experts.3.down_proj"):
        assert isinstance(model.get_submodule(name), qplug.QuantizedLinear)


@torch.no_grad()
def test_fusion_never_replays_one_calls_routing(monkeypatch):
    body = todays_model("Mixtral").model
    qplug.quantize(body, "dense:kernel=reference")
    expected = body(TOKENS + 30, use_cache=False)[0]
    fuse_on_the_cpu(monkeypatch)
    body(TOKENS, use_cache=False)
    assert torch.equal(body(TOKENS + 30, use_cache=False)[0], expected)


def test_experts_with_no_gate():
    @transformers.integrations.use_experts_implementation(has_gate=False)
    class Ungated(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, nn.ReLU()
            self.up_proj, self.down_proj = (
                nn.Parameter(torch.randn(3, 16, 8)),
                nn.Parameter(torch.randn(3, 8, 16)),
            )

    experts = Ungated(transformers.MixtralConfig(experts_implementation="batched_mm"))
    inputs, picks, weights = torch.randn(5, 8), torch.randint(3, (5, 2)), torch.rand(5, 2)
    expected = experts(inputs, picks, weights)
    assert len(qplug.quantize(experts, "dense").quantized) == 6
    assert relative_error(experts(inputs, top_k_weights=weights, top_k_index=picks), expected) < 0.05
    assert experts(inputs[:0], picks[:0], weights[:0]).shape == (0, 8)
    assert not experts(inputs, torch.full_like(picks, 3), weights).any()


def test_experts_with_a_norm_after_each_take_masked_picks_and_are_not_aimed():
    model, name = todays_model("Ergo"), "model.layers.1.mlp.experts"
    experts, inputs, weights = model.get_submodule(name), torch.randn(5, 64), torch.rand(5, 2)
    picks = torch.tensor([[0, 1], [8, 7], [3, 8], [8, 8], [5, 2]])
    expected = experts(inputs, picks.clamp(max=7), weights * (picks < 8))
    with opened(model, tables=False):
        torch.testing.assert_close(experts(inputs, picks, weights), expected)
        torch.testing.assert_close(experts.run_all(inputs, picks, weights), expected)
        assert experts(inputs[:0], picks[:0], weights[:0]).shape == (0, 64)
        assert closer_for(model, f"{name}.0.down_proj") is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "variant"), [("Mixtral", "int4"), ("Llama4Text", "int4"), ("Mixtral", "int4:kernel=reference")]
)
def test_on_a_gpu_the_row_has_a_graph_or_says_why_not(family, variant):
    model = todays_model(family).to("cuda", torch.bfloat16)
    arguments = {"input_ids": TOKENS.cuda(), "use_cache": False}
    row = qplug.compare(model, arguments, [f"{variant}:embeddings=true"], repeats=1).results[1]
    assert row.status == "ok"
    assert row.metrics["rel_error"].value < 0.6
    assert any("CUDA graph" in reason for reason in row.absent.values()) == ("reference" in variant)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["int4", "dense", "int4:exclude=*.experts.*.down_proj"])
@pytest.mark.parametrize("family", EXPERTS)
@torch.no_grad()
def test_grouped_experts_give_what_the_loop_does_and_can_be_captured(family, variant):
    model = todays_model(family).to("cuda", torch.float16)
    qplug.quantize(model, variant)
    block = next(module for module in model.modules() if isinstance(module, Experts))
    calls = []
    with block.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True
    ):
        logits(model)
    args, kwargs = calls[0]
    # This raises unless a replay gives what the call did.
    capture([lambda: block(*args, **kwargs)], 1)
    grouped = block(*args, **kwargs)
    # A hook must see its layer's calls, so the experts go back to running one by one.
    seen = []
    for index in range(block.num_experts):
        block.expert(index).down_proj.register_forward_hook(lambda *_: seen.append(1))
    looped = block(*args, **kwargs)
    assert seen
    assert (grouped - looped).float().norm() < (0.02 if variant == "dense" else 0.003) * looped.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["int4", "iq4_nl"])
def test_calibration_runs_compressed_experts_as_one_and_loses_no_more_for_it(monkeypatch, variant):
    model = todays_model("Qwen3Moe").to("cuda", torch.float16)
    *calibration, held_out = torch.randint(96, (5, 32, 48), device="cuda")

    @torch.no_grad()
    def error_after_quantizing():
        qplug.quantize(compressed := copy.deepcopy(model), variant, calibration)
        return relative_error(compressed(held_out).logits, model(held_out).logits)

    def noting(experts, index, inputs):
        ran_alone.add(type(experts.expert(index).gate_up_proj))
        return run_expert(experts, index, inputs)

    ran_alone, run_expert = set(), Experts.run_expert
    monkeypatch.setattr(Experts, "run_expert", noting)
    grouped = error_after_quantizing()
    assert ran_alone == {nn.Linear}
    monkeypatch.setattr(Experts, "_run_grouped", lambda *_: None)
    assert grouped == pytest.approx(error_after_quantizing(), rel=0.1) and len(ran_alone) == 2
