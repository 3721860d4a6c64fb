"""A model without a description is replayed from its own step. A CPU replays a tape of torch's operators."""

import contextlib

import pytest
import torch
from clear_picks import LAST_BLOCK, asserting_clear_picks, with_clear_picks
from expert_models import todays_model
from language_models import language_model, prompts
from peft import LoraConfig, get_peft_model
from replaying import UNDESCRIBED, WITH_MORE_THAN_KEYS, Replaying
from transformers import cache_utils

import qplug
from qplug.graphs.generation import EAGER_LOOP, REPLAYED_STEPS
from qplug.graphs.model_state import ModelState
from qplug.graphs.prompt import cache_names
from qplug.layers.experts import Experts

pytestmark = pytest.mark.filterwarnings("ignore:qplug.graphed used")
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
QUICK = ("Glm4MoeLite", "Qwen3Next", "Gemma2")


@pytest.fixture(autouse=True)
def replaying(request, monkeypatch):
    monkeypatch.setattr("qplug.graphs.capacity._FIRST_ROOM", 6)
    monkeypatch.setattr("qplug.graphs.capacity._CAPACITY_STEP", 8)
    return None if request.node.get_closest_marker("gpu") else Replaying(monkeypatch)


def undescribed(family, *place, **changes):
    return language_model(family, *place, **UNDESCRIBED[family] | changes)


def assert_same(model, fast, implementation=REPLAYED_STEPS, fused=True, **arguments):
    ours, theirs = (each.generate(**arguments, **WITH_LOGITS) for each in (fast, model))
    assert fast.generate.implementation == implementation, fast.generate.reason
    assert implementation == EAGER_LOOP or ("not fused" not in fast.generate.reason) == fused
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=0)
    return ours


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=[] if each in QUICK else pytest.mark.extended) for each in UNDESCRIBED],
)
def test_logits_agree_with_padding_as_the_cache_grows_and_on_later_calls(family, replaying):
    model = undescribed(family)
    fast, state = qplug.graphed(model), ModelState(model)
    assert_same(model, fast, **prompts(3, 10), max_new_tokens=12)
    captures = len(replaying.tapes)
    assert captures == (1 if family in ("Mamba2", "Rwkv") else 2)
    assert_same(model, fast, **prompts(4, 2), max_new_tokens=6)
    assert len(replaying.tapes) == captures
    # These two change themselves in eager mode too.
    assert state.holds() or family in ("RecurrentGemma", "Rwkv")


@pytest.mark.parametrize("family", ["Gemma2", "FalconH1"])
def test_a_returned_cache_can_be_continued(family):
    model = undescribed(family)
    arguments = prompts(12) | {"max_new_tokens": 9, "return_dict_in_generate": True}
    end = int(model.generate(**arguments).sequences[0, -3])
    first = qplug.graphed(model).generate(**arguments, eos_token_id=end)
    arguments = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    arguments |= WITH_LOGITS | {"max_new_tokens": 3}
    continued = model.generate(**arguments, past_key_values=first.past_key_values)
    torch.testing.assert_close(continued.logits, model.generate(**arguments).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", WITH_MORE_THAN_KEYS)
def test_indexers_pooled_tokens_and_convolved_keys_are_replayed_and_returned(family):
    if family in ("DeepseekV4", "Qwen4ExpText") and not hasattr(cache_utils, "DynamicCompressedLayer"):
        pytest.skip("its step goes by counts on the host in this transformers")
    model, inputs = language_model(family, **WITH_MORE_THAN_KEYS[family]), prompts(3, 11)
    # If the pad token is generated, its embedding of zeros would tie all of an indexer's scores.
    model.get_input_embeddings().weight.data[0].normal_(std=0.08)
    fast, longer = qplug.graphed(model), torch.nn.functional.pad(inputs["attention_mask"], (0, 14), value=1)
    ours = assert_same(model, fast, **inputs, max_new_tokens=14)
    assert_same(model, fast, **prompts(9, 2), max_new_tokens=7)
    arguments = {"input_ids": ours.sequences, "attention_mask": longer, "max_new_tokens": 6} | WITH_LOGITS
    theirs = model.generate(**inputs, **WITH_LOGITS, max_new_tokens=14)
    continued = (model.generate(**arguments, past_key_values=each.past_key_values) for each in (ours, theirs))
    torch.testing.assert_close(*(each.logits for each in continued), atol=2e-4, rtol=0)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["MiniMax", "RecurrentGemma", "Rwkv"])
def test_state_outside_the_caches_layers_is_returned_and_taken_from_embeddings(family):
    model, inputs, continued = undescribed(family), prompts(7), []
    fast, name = qplug.graphed(model), "state" if family == "Rwkv" else "past_key_values"
    embeddings = model.get_input_embeddings()(inputs["input_ids"]).detach()
    assert_same(model, fast, inputs_embeds=embeddings, max_new_tokens=6)
    for each in (model, fast):
        first = each.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True)
        given = {"attention_mask": torch.ones_like(first.sequences), name: first.past_key_values}
        continued.append(each.generate(first.sequences, **given, **WITH_LOGITS, max_new_tokens=3).logits)
    assert "a cache of its own" in fast.generate.reason
    torch.testing.assert_close(*continued, atol=2e-4, rtol=0)


def test_a_sliding_layer_holds_only_its_window_under_eager_attention_too():
    model = undescribed("Gemma2", attn_implementation="eager")
    fast = qplug.graphed(model)
    assert_same(model, fast, **prompts(17, 2), max_new_tokens=7)
    assert [layer.keys.shape[2] for layer in fast.generate._built[REPLAYED_STEPS]._cache.layers] == [8, 24]


def test_a_compressed_block_with_latent_attention_takes_few_launches(replaying):
    counts = []
    for layers in (2, 3):
        model = undescribed("Glm4MoeLite", num_hidden_layers=layers)
        qplug.quantize(model, "int4:method=nearest:kernel=reference")
        assert_same(model, qplug.graphed(model), **prompts(5), max_new_tokens=5)
        counts.append(len(replaying.tapes[-1].calls))
    # No products are joined on a CPU, and the experts count as one.
    assert counts[1] - counts[0] <= 28


@pytest.mark.parametrize("family", ["Olmoe", "Llama4Text"])
def test_a_few_experts_without_a_grouped_kernel_all_run(family, monkeypatch):
    # The tape cannot see into a fused step's experts.
    monkeypatch.setattr("qplug_fusion.traced.chains.step.can_fuse", lambda x: False)
    monkeypatch.setattr(Experts, "is_grouped", lambda experts: False)
    model = language_model(
        family,
        num_local_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        head_dim=32,
        intermediate_size_mlp=64,
    )
    qplug.quantize(model, "int4:method=nearest:kernel=reference")
    assert_same(model, qplug.graphed(model), **prompts(5, 3), max_new_tokens=6)
    monkeypatch.setattr("qplug.layers.experts.MAX_UNGROUPED_EXPERTS", 3)
    assert_same(model, fast := qplug.graphed(model), EAGER_LOOP, **prompts(5), max_new_tokens=2)
    assert "picked on the host" in fast.generate.reason


@pytest.mark.parametrize("is_grouped", [True, False])
def test_experts_with_a_norm_after_each_are_replayed(is_grouped, monkeypatch):
    monkeypatch.setattr("qplug_fusion.traced.chains.step.can_fuse", lambda x: is_grouped)
    monkeypatch.setattr(Experts, "is_grouped", lambda experts: is_grouped)
    model = todays_model("Ergo")
    assert "model.layers.1.mlp.experts.0.up_proj" in qplug.quantize(model, "float").quantized
    assert_same(model, qplug.graphed(model), **prompts(5, 3), max_new_tokens=6)


def test_a_step_that_updates_a_buffer_does_so_once():
    model = undescribed("GPT2", num_hidden_layers=1)

    class Counting(torch.nn.LayerNorm):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    norm = model.transformer.ln_f
    norm.__class__, norm.calls = Counting, torch.nn.Buffer(torch.zeros(()))
    fast = qplug.graphed(model)
    fast.generate(**prompts(5), max_new_tokens=6)
    assert norm.calls == 6 and "writes into a tensor of the model" in fast.generate.reason


def test_layers_with_one_input_become_one_product(monkeypatch, replaying):
    joined = []

    def fused_runner(layer, like, others, **_):
        def product(x):
            joined.append(layer)
            return replaying.launch("joined", lambda: [each.runner(x) for each in (layer, *others)])

        return product if len(others) == 1 else None

    model = undescribed("Gemma2", num_hidden_layers=1)
    qplug.quantize(model, "int4:method=nearest:kernel=reference")
    monkeypatch.setattr(qplug.QuantizedLinear, "fused_runner", fused_runner)
    assert_same(model, qplug.graphed(model), **prompts(5), max_new_tokens=5)
    assert {layer.out_features for layer in joined} == {128, 192}


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_adapter_is_replayed_and_its_changes_are_followed(wrapped):
    model = language_model("llama")
    adapter = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(model, adapter) if wrapped else model.add_adapter(adapter) or model
    fast, arguments = qplug.graphed(model), prompts(5) | {"max_new_tokens": 6}
    before = assert_same(model, fast, **arguments)
    next(each for each in model.modules() if hasattr(each, "lora_A")).scaling["default"] = 0.0
    assert not torch.equal(assert_same(model, fast, **arguments).logits[-1], before.logits[-1])


def test_embeddings_and_chunks_go_through_the_models_own_prefill():
    model, inputs = undescribed("Lfm2"), prompts(9, 4)
    fast, embeddings = qplug.graphed(model), model.get_input_embeddings()(inputs["input_ids"]).detach()
    assert_same(model, fast, **inputs, prefill_chunk_size=4, max_new_tokens=5)
    assert_same(
        model, fast, inputs_embeds=embeddings, attention_mask=inputs["attention_mask"], max_new_tokens=9
    )


def test_a_call_may_end_at_the_last_learned_position():
    model = undescribed("GPT2", max_position_embeddings=8)
    fast = qplug.graphed(model)
    for length in (7, 6, 2):
        assert_same(model, fast, **prompts(length), max_length=8)


def test_frequencies_that_change_are_replayed_only_until_they_do():
    scaling = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = undescribed("Olmoe", rope_parameters=scaling, max_position_embeddings=12)
    fast = qplug.graphed(model)
    assert_same(model, fast, **prompts(5), max_length=12)
    assert_same(model, fast, EAGER_LOOP, **prompts(5), max_length=16)
    assert "change after 12 tokens" in fast.generate.reason
    assert_same(model, fast, **prompts(5), max_length=12)


def counting(module, x, cache):
    module.steps = 0 if x.shape[1] > 1 else module.steps + 1
    return x * (1 + module.steps / 1000)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (counting, "keeps state outside its cache"),
        (lambda module, x, cache: x * 2 if x.sum() > 0 else x, "cannot be captured"),
        (lambda module, x, cache: x * cache.layers[0].keys.shape[2], "layers.1 gives another result"),
    ],
    ids=["counter", "host read", "length of the cache"],
)
def test_what_a_replay_would_get_wrong_runs_eagerly(change, reason):
    model = undescribed("Olmoe")

    class Changed(type(model.model.layers[1])):
        def forward(self, x, **arguments):
            return super().forward(change(self, x, arguments[cache_names()[0]]), **arguments)

    model.model.layers[1].__class__ = Changed
    fast = qplug.graphed(model)
    assert_same(model, fast, EAGER_LOOP, **prompts(5), max_new_tokens=6)
    assert reason in fast.generate.reason


def test_a_wrong_fusion_gives_way_to_the_plain_step(monkeypatch):
    def run_chain(chain, inputs, outputs):
        for output in outputs:
            output.zero_()

    monkeypatch.setattr("qplug_fusion.traced.chains.pending.run_chain", run_chain)
    model = undescribed("Gemma2")
    assert_same(model, qplug.graphed(model), fused=False, **prompts(5, 9), max_new_tokens=9)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "variant", "dtype"),
    [
        *((family, "float", torch.float16) for family in UNDESCRIBED),
        *((family, "int4:method=nearest", torch.bfloat16) for family in QUICK),
        ("Olmoe", "float", torch.bfloat16),
        *(("Olmoe", None, dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)),
        ("Glm4Moe", "dense", torch.bfloat16),
        *(("Olmoe", variant, torch.bfloat16) for variant in ("sparse", f"fp8:{LAST_BLOCK}")),
    ],
)
def test_graphs_predict_what_eager_mode_does(family, variant, dtype, monkeypatch):
    assert_replays_predict_what_eager_mode_does(family, variant, "cuda", dtype, monkeypatch)


@pytest.mark.extended
def test_a_tape_predicts_what_eager_mode_does_in_fp8(monkeypatch):
    assert_replays_predict_what_eager_mode_does(
        "Olmoe", f"fp8:{LAST_BLOCK}", "cpu", torch.bfloat16, monkeypatch
    )


def assert_replays_predict_what_eager_mode_does(family, variant, device, dtype, monkeypatch):
    monkeypatch.setattr("qplug.graphs.capacity._CAPACITY_STEP", 32)
    model, checking = undescribed(family, device, dtype), contextlib.nullcontext
    if family == "Olmoe":
        model, checking = with_clear_picks(model), asserting_clear_picks
    if variant:
        qplug.quantize(model, variant)
    fast, inputs = qplug.graphed(model), prompts(3, 20, 11, device=device)
    for _ in range(2):
        ours = fast.generate(**inputs, **WITH_LOGITS, max_new_tokens=24, do_sample=True)
        assert fast.generate.implementation == REPLAYED_STEPS, fast.generate.reason
        assert "not fused" not in fast.generate.reason
        with checking(model):
            theirs = model.generate(
                **inputs,
                **WITH_LOGITS,
                max_new_tokens=24,
                prefix_allowed_tokens_fn=lambda row, so_far, ours=ours: [
                    int(ours.sequences[row, len(so_far)])
                ],
            )
        found, expected = torch.stack(ours.logits), torch.stack(theirs.logits)
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        # In the other families a few tokens may go to another of two nearly tied experts.
        assert errors.quantile(0.8) < (0.06 if dtype == torch.bfloat16 else 0.01)
