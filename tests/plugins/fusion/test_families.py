"""A family is a description of parts, and each part keeps its own state."""

import contextlib

import pytest
import torch
import transformers
from clear_picks import LAST_BLOCK, asserting_clear_picks, with_clear_picks
from fake_backends import install_plugin
from language_models import SIZES, decode_with_references, language_model, prompts, varied
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb
from vision_language_models import gemma4, qwen

import qplug
from qplug.graphs.generation import DECODE_LOOP
from qplug_fusion.language.attention import Attention
from qplug_fusion.language.family import Family
from qplug_fusion.language.feed_forward import GatedMlp
from qplug_fusion.language.parts import LanguageModel, Layer
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder.terms import Heads, RmsNorm

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
TODAYS = [
    "mixtral",
    "qwen3 experts",
    "granite",
    "gpt-oss",
    "qwen3.5",
    "qwen3.5 experts",
    "gemma4",
    "gemma4 experts",
]


class Scaling(nn.RMSNorm):
    pass


class Turning(LlamaRotaryEmbedding):
    pass


class Stage(nn.Module):
    """This is Llama's arithmetic under other names."""

    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2, self.act = Scaling(128, 1e-6), Scaling(128, 1e-6), nn.SiLU()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(128, width) for width in (128, 64, 64, 128))
        self.w1, self.w3, self.w2 = nn.Linear(128, 192), nn.Linear(128, 192), nn.Linear(192, 128)

    def forward(self, x, angles):
        q, k, v = (
            w(self.ln_1(x)).unflatten(2, (-1, 32)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        q, k = apply_rotary_pos_emb(q, k, *angles)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.wo(mixed.transpose(1, 2).flatten(2))
        return x + self.w2(self.act(self.w1(self.ln_2(x))) * self.w3(self.ln_2(x)))


class OtherForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self, config):
        super().__init__(config)
        self.wte, self.turning = nn.Embedding(96, 128), Turning(config)
        self.stages = nn.ModuleList([Stage(), Stage()])
        self.ln_f, self.lm_head = Scaling(128, 1e-6), nn.Linear(128, 96)

    def forward(self, input_ids, **_):
        x = self.wte(input_ids)
        for stage in self.stages:
            x = stage(x, self.turning(x, torch.arange(x.shape[1])[None]))
        return CausalLMOutputWithPast(logits=self.lm_head(self.ln_f(x)))


def describe(model):
    def norm(module):
        return RmsNorm(module.weight.detach(), module.eps)

    layers = [
        Layer(
            Attention(Reading(norm(s.ln_1), [s.wq, s.wk, s.wv]), Heads(4, 2, 32, 32**-0.5), Writing(s.wo)),
            GatedMlp(norm(s.ln_2), [s.w1, s.w3], s.act, Writing(s.w2)),
        )
        for s in model.stages
    ]
    return LanguageModel(model.wte, model.turning, layers, Reading(norm(model.ln_f), [model.lm_head]))


def test_a_description_alone_brings_a_family_into_the_loop(monkeypatch):
    decode_with_references(monkeypatch)
    install_plugin(monkeypatch, "qplug.fusions", "other", Family(__name__, describe))
    model = varied(OtherForCausalLM(transformers.LlamaConfig(**SIZES)))
    fast = qplug.graphed(model)
    output = fast.generate(**prompts(7), max_new_tokens=9, **WITH_LOGITS)
    assert fast.generate.implementation == DECODE_LOOP
    expected = model(output.sequences[:, :-1]).logits[:, 6:]
    torch.testing.assert_close(torch.stack(output.logits, 1), expected, atol=2e-4, rtol=0)


def assert_same_writing(fast, model, **arguments):
    ours, theirs = (each.generate(**arguments, **WITH_LOGITS) for each in (fast, model))
    assert (fast.generate.implementation, fast.generate.reason) == (DECODE_LOOP, None)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=0)
    return ours


@pytest.fixture
def growing(monkeypatch):
    """Caches start small, and recording a step runs it, as on a GPU."""
    decode_with_references(monkeypatch)
    monkeypatch.setattr("qplug.graphs.generation._capture_for", lambda model: lambda step: (step(), step)[1])
    monkeypatch.setattr("qplug.graphs.capacity._FIRST_ROOM", 4)
    monkeypatch.setattr("qplug.graphs.capacity._CAPACITY_STEP", 4)


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss", "qwen3.5 experts", "gemma4 experts"])
def test_states_grow_wrap_around_and_start_anew(growing, family):
    model = language_model(family)
    fast = qplug.graphed(model)
    for lengths, new_tokens in [((3, 2), 24), ((37, 7), 3), ((2, 5), 3)]:
        assert_same_writing(fast, model, **prompts(*lengths), max_new_tokens=new_tokens)


def test_a_sliding_layer_holds_only_its_window(growing):
    fast = qplug.graphed(language_model("gpt-oss", sliding_window=20))
    cache = fast.generate(**prompts(70), max_new_tokens=2, **WITH_LOGITS).past_key_values
    assert [layer.keys.shape[2] for layer in cache.layers] == [19, 71]
    assert [state.cache.keys.shape[2] for state in fast.generate._built[DECODE_LOOP]._states] == [20, 72]


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5", "gemma4"])
def test_states_go_to_transformers_and_come_from_it(growing, family):
    model, inputs = language_model(family), prompts(21)
    fast = qplug.graphed(model)
    assert_same_writing(fast, model, **inputs, max_new_tokens=5, prefill_chunk_size=8)
    # It stops early, with a step perhaps under way.
    end = int(model.generate(**inputs, max_new_tokens=3)[0, -1])
    first = assert_same_writing(fast, model, **inputs, max_new_tokens=9, eos_token_id=end)
    arguments = WITH_LOGITS | {"input_ids": first.sequences, "max_new_tokens": 3}
    arguments["attention_mask"] = torch.ones_like(first.sequences)
    resumed, fresh = (
        model.generate(**arguments, past_key_values=first.past_key_values),
        model.generate(**arguments),
    )
    torch.testing.assert_close(resumed.logits, fresh.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("make", [qwen, gemma4])
def test_a_prompt_with_an_image_decodes_in_the_loop(growing, make):
    model, inputs = make()
    assert_same_writing(qplug.graphed(model), model, **inputs, max_new_tokens=12)


@pytest.mark.parametrize("family", ["granite", "gpt-oss", "qwen3.5 experts"])
def test_compressed_experts_take_the_loop(growing, family):
    model = language_model(family)
    qplug.quantize(model, "int4:method=nearest")
    fast = qplug.graphed(model)
    ours = fast.generate(**prompts(9), max_new_tokens=4, **WITH_LOGITS)
    assert fast.generate.implementation == DECODE_LOOP
    # On a CPU the layers themselves multiply in BF16.
    expected = model(ours.sequences[:, :-1]).logits[:, 8:]
    assert (torch.stack(ours.logits, 1) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_change_to_one_expert_reaches_the_first_token(monkeypatch, device):
    if device == "cpu":
        decode_with_references(monkeypatch)
    model = language_model("mixtral", device, torch.bfloat16, num_experts_per_tok=4)
    qplug.quantize(model, "int4:method=nearest")
    fast, arguments = qplug.graphed(model), prompts(9, device=device) | WITH_LOGITS | {"max_new_tokens": 2}
    before = fast.generate(**arguments).logits
    layer = model.model.layers[0].mlp.experts.expert(2).down_proj
    layer.scales.data = layer.scales * -8
    after = fast.generate(**arguments).logits
    assert fast.generate.implementation == DECODE_LOOP and not torch.equal(after[0], before[0])
    torch.testing.assert_close(after, qplug.graphed(model).generate(**arguments).logits, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes", "variant", "reason"),
    [
        ("llama", {"is_causal": False}, None, "not causal"),
        ("llama", {"sliding_window": 4}, None, "other windows"),
        (
            "gemma4",
            {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 96},
            None,
            "for each layer",
        ),
        ("qwen3.5", {"linear_key_head_dim": 6}, None, "no multiple of 4"),
        ("mixtral", {}, "sparse", "no grouped kernel"),
    ],
)
def test_a_model_that_the_parts_would_get_wrong_steps_aside(growing, family, changes, variant, reason):
    model, arguments = language_model(family, **changes), prompts(7) | {"max_new_tokens": 4}
    if variant:
        qplug.quantize(model, variant)
    fast = qplug.graphed(model)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(fast.generate(**arguments), model.generate(**arguments))


@torch.no_grad()
def relative_errors(fast, model, inputs, checking=contextlib.nullcontext):
    """Of the logits for each token that the loop writes, against one eager call on the whole text."""
    output = fast.generate(**inputs, **WITH_LOGITS, max_new_tokens=30, min_new_tokens=30, do_sample=True)
    assert (fast.generate.implementation, fast.generate.reason) == (DECODE_LOOP, None)
    mask = nn.functional.pad(inputs["attention_mask"], (0, 30), value=1)
    with checking(model):
        whole = model(output.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    expected = whole.logits[:, -31:-1].float()
    return (torch.stack(output.logits, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_the_loop_predicts_what_eager_mode_does(family, variant, device, monkeypatch):
    monkeypatch.setattr("qplug.graphs.capacity._FIRST_ROOM", 4)
    model = with_clear_picks(language_model(family, device, torch.float16))
    if variant:
        qplug.quantize(model, variant)
    fast = qplug.graphed(model)
    limit = {"dense": 0.1, "fp8": 0.06}.get(str(variant).partition(":")[0], 0.01)
    for lengths in [(240,), (3, 14, 1) * 4, (5,)]:
        errors = relative_errors(fast, model, prompts(*lengths, device=device), asserting_clear_picks)
        assert errors.quantile(0.8) < limit and errors.max() < 3 * limit


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("qwen3 experts", "int4"),
        ("qwen3.5 experts", "int3:zero_point=true"),
        ("mixtral", f"fp8:block=128:{LAST_BLOCK}"),
        ("gpt-oss", None),
        ("gemma4 experts", "dense"),
    ],
)
def test_the_references_predict_in_16_bits_what_eager_mode_does(family, variant, monkeypatch):
    decode_with_references(monkeypatch)
    monkeypatch.setattr("qplug_kernels.weight_only.cpu.obstacle", lambda: "torch's kernel multiplies in BF16")
    assert_the_loop_predicts_what_eager_mode_does(family, variant, "cpu", monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *((family, variant) for family in TODAYS for variant in (None, "int4")),
        *((family, "dense") for family in ("gpt-oss", "qwen3.5 experts", "gemma4 experts")),
        ("wider shared expert", "int4"),
        *(("mixtral", variant) for variant in ("nvfp4", "q4_k:embeddings=same")),
        *(("mixtral", f"{variant}:{LAST_BLOCK}") for variant in ("fp8", "fp8:block=128")),
        ("gpt-oss", "mxfp4"),
        ("qwen3.5 experts", "int3:zero_point=true"),
    ],
)
def test_the_kernels_predict_what_eager_mode_does(family, variant, monkeypatch):
    assert_the_loop_predicts_what_eager_mode_does(family, variant, "cuda", monkeypatch)


@pytest.mark.hub
@pytest.mark.extended
@pytest.mark.parametrize(
    ("device", "dtype", "variant", "limit"),
    [
        ("cpu", torch.float32, None, 1e-4),
        pytest.param("cuda", torch.float16, None, 0.01, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, "int4:method=nearest", 0.01, marks=pytest.mark.gpu),
    ],
)
def test_the_first_blocks_of_a_real_granite_agree(monkeypatch, device, dtype, variant, limit):
    if device == "cpu":
        decode_with_references(monkeypatch)
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2, dtype=dtype).to(
        device
    )
    if variant:
        qplug.quantize(model, variant)
    fast = qplug.graphed(model)
    for lengths in [(40,), (3, 14, 9)]:
        assert relative_errors(fast, model, prompts(*lengths, device=device)).quantile(0.8) < limit
