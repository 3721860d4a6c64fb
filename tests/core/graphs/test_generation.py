"""On a CPU the decode loop runs on the kernels' references, where it must match transformers exactly."""

import copy
import inspect
import pickle
import warnings
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from language_models import FAMILIES, GEMMA, SIZES, decode_with_references, language_model, prompts, varied
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models

import qplug
from qplug.graphs.generation import DECODE_LOOP

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def references(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        decode_with_references(monkeypatch)


def both(model, fast=None, **arguments):
    """The outputs of the decode loop and of transformers, from the same seed."""
    fast, outputs = fast or qplug.graphed(model), []
    for each in (fast, model):
        torch.manual_seed(1)
        outputs.append(each.generate(**arguments))
    assert (fast.generate.implementation, fast.generate.reason) == (DECODE_LOOP, None)
    return outputs


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("lengths", [(12,), (3, 14, 1)], ids=["alone", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_transformers_logits(family, lengths):
    arguments = prompts(*lengths) | WITH_LOGITS
    assert_same(*both(language_model(family), **arguments, max_new_tokens=20, do_sample=True))


@pytest.mark.parametrize("family", ["llama", "llama3 scaling", "gemma3"])
def test_a_compressed_table_and_head_are_never_decoded_whole(monkeypatch, family):
    model = language_model(family)
    qplug.quantize(model, "dense:embeddings=true:include=*embed_tokens+lm_head")
    monkeypatch.delattr(type(model.lm_head), "dequantize")
    ours, theirs = both(model, **prompts(5, 12), **WITH_LOGITS, max_new_tokens=6)
    # Rounding the head's input can turn on the last bit of the states before it.
    torch.testing.assert_close(ours.logits[0], theirs.logits[0], atol=0.02, rtol=0)
    assert torch.equal(ours.sequences, theirs.sequences)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama3 scaling", "qwen3", "gemma3"])
@pytest.mark.parametrize("backend", ["int4", "dense"])
def test_a_compressed_table_and_head_are_replayed(family, backend):
    model = language_model(family, "cuda", torch.bfloat16, vocab_size=1001)
    qplug.quantize(model, f"{backend}:embeddings=true")
    fast = qplug.graphed(model)
    ours = fast.generate(**prompts(12, device="cuda"), **WITH_LOGITS, max_new_tokens=6)
    assert fast.generate.implementation == DECODE_LOOP
    assert model.lm_head.qplug_implementation.startswith("sm")
    with torch.no_grad():
        expected = model(ours.sequences[:, :-1]).logits[:, 11:].float()
    assert (torch.stack(ours.logits, 1) - expected).norm() < 0.1 * expected.norm()


def test_gemma_with_a_vision_tower_writes_text():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=SIZES | GEMMA, vision_config=vision, image_token_index=500)
    model, inputs = varied(transformers.Gemma3ForConditionalGeneration(config)), prompts(12, 5)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    assert_same(*both(model, **inputs, **WITH_LOGITS, max_new_tokens=8))


def test_phi_fills_its_cache_anew_when_it_turns_to_long_frequencies():
    model = language_model("phi3", original_max_position_embeddings=16)
    fast, arguments = qplug.graphed(model), prompts(12) | WITH_LOGITS | {"max_new_tokens": 12}
    assert_same(fast.generate(**arguments), model.generate(**arguments, use_cache=False))
    assert fast.generate.implementation == DECODE_LOOP


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "eos_token_id": list(range(2, 20)), "min_new_tokens": 3},
        {"max_new_tokens": 1},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_the_arguments_of_generate_mean_the_same(arguments):
    ours, theirs = both(language_model("llama"), **prompts(4, 9) | {"max_new_tokens": 24} | arguments)
    assert torch.equal(ours, theirs)


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_a_stop_string_ends_the_stream_at_its_token():
    letters = Tokenizer(models.BPE({letter: index for index, letter in enumerate("abcdefgh")}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    model, inputs, streamer = language_model("llama"), prompts(6), Recorder()
    arguments = {"stop_strings": ["c"], "tokenizer": tokenizer, "suppress_tokens": [*range(8, 96)]}
    ours, theirs = both(model, **inputs, **arguments, do_sample=True, max_new_tokens=60, streamer=streamer)
    assert torch.equal(ours, theirs)
    assert tokenizer.convert_ids_to_tokens(int(ours[0, -1])) == "c"
    assert streamer == 2 * [inputs["input_ids"].tolist(), *ours[0, 6:, None].tolist(), "end"]


def test_the_cache_grows_and_serves_later_calls(monkeypatch):
    monkeypatch.setattr("qplug.graphs.capacity._FIRST_ROOM", 4)
    monkeypatch.setattr("qplug.graphs.capacity._CAPACITY_STEP", 4)
    monkeypatch.setattr("qplug_fusion.language.prompt_attention._MASKED_QUERIES", 16)
    model = language_model("gemma3")
    fast = qplug.graphed(model)
    for lengths, new_tokens in [((3, 2), 30), ((50, 7), 4), ((2, 5), 6), ((4,), 6)]:
        assert_same(*both(model, fast, **prompts(*lengths), **WITH_LOGITS, max_new_tokens=new_tokens))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_returned_cache_can_be_continued(family):
    model = language_model(family)
    first = qplug.graphed(model).generate(**prompts(12), max_new_tokens=5, return_dict_in_generate=True)
    arguments = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    arguments |= WITH_LOGITS | {"max_new_tokens": 5}
    assert_same(
        model.generate(**arguments, past_key_values=first.past_key_values), model.generate(**arguments)
    )


@pytest.mark.parametrize("variant", ["int4:kernel=reference", "spqr", "bnb:kind=nf4"])
def test_a_model_that_is_quantized_later_is_read_again(variant):
    model, arguments = language_model("qwen3"), prompts(5) | WITH_LOGITS | {"max_new_tokens": 4}
    fast = qplug.graphed(model)
    before, _ = both(model, fast, **arguments)
    qplug.quantize(model, variant)
    after, expected = both(model, fast, **arguments)
    assert_same(after, expected)
    assert not torch.allclose(before.logits[0], after.logits[0], atol=1e-2)


def with_adapter(model):
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    return model


def with_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    return model


def with_outer_hook(model):
    model.register_forward_hook(lambda module, args, output: replace(output, logits=-output.logits))
    return model


def wrapped(model):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


@pytest.mark.parametrize(
    ("make", "arguments", "reason"),
    [
        (lambda: language_model("llama"), {"num_beams": 2}, "only greedy and sampled"),
        (
            lambda: language_model("llama"),
            {"attention_mask": torch.tensor([[1, 0, 1, 1]])},
            "padded on the left",
        ),
        (lambda: language_model("llama"), {"output_hidden_states": True}, "hidden states"),
        (lambda: language_model("llama", hidden_act="relu"), {}, "act_fn is a ReLU"),
        (lambda: language_model("llama", head_dim=24), {}, "no multiple of 16"),
        (lambda: with_adapter(language_model("llama")), {}, "q_proj has an adapter"),
        (lambda: wrapped(language_model("llama")), {}, "q_proj has an adapter"),
        (lambda: with_hook(language_model("llama")), {}, "layers.0.mlp has a hook"),
        (lambda: with_outer_hook(language_model("llama")), {}, "the model has a hook"),
        (lambda: language_model("Olmoe", **EXPERTS), {}, "knows OlmoeForCausalLM"),
    ],
)
def test_anything_else_is_right_and_warns_once(make, arguments, reason):
    model, arguments = make(), prompts(4) | {"max_new_tokens": 5} | arguments
    fast = qplug.graphed(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [fast.generate(**arguments) for _ in range(2)]
    (warning,) = (str(each.message) for each in caught if "qplug" in str(each.message))
    assert reason in warning
    assert all(torch.equal(output, model.generate(**arguments)) for output in outputs)


def test_running_out_of_memory_frees_the_cache_and_names_the_fix():
    model, arguments = language_model("llama"), prompts(4) | {"max_new_tokens": 3}
    fast = qplug.graphed(model)
    expected = fast.generate(**arguments)
    decoder = weakref.ref(fast.generate._built[DECODE_LOOP])

    def exhaust(tokens, scores):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total")

    with pytest.raises(torch.OutOfMemoryError, match=r"fewer sequences.*2\.00 GiB\)$") as caught:
        fast.generate(**arguments, logits_processor=[exhaust])
    assert isinstance(caught.value, qplug.QplugError)
    assert decoder() is None
    assert torch.equal(fast.generate(**arguments), expected)


def test_off_the_gpu_it_says_so_once(monkeypatch):
    monkeypatch.undo()
    with pytest.warns(UserWarning, match="eager loop: the model is not on an NVIDIA GPU$"):
        qplug.graphed(language_model("llama")).generate(**prompts(3), max_new_tokens=2)


def test_a_handle_can_be_copied_and_graphed_again():
    model, arguments = language_model("llama"), prompts(3) | {"max_new_tokens": 3}
    fast = qplug.graphed(model)
    expected = fast.generate(**arguments)
    assert inspect.signature(fast.generate) == inspect.signature(model.generate)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), qplug.graphed(fast), fast.to("cpu")):
        assert torch.equal(other.generate(**arguments), expected)
        assert other.generate.implementation == DECODE_LOOP
    assert "generate" not in vars(model)


def divergence(model, inputs, output):
    """The mean KL from the model's predictions for the whole sequences to those that made them."""
    length = inputs["input_ids"].shape[1]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, len(output.logits)), value=1)
    with torch.no_grad():
        whole = model(output.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    expected, found = (
        each.float().log_softmax(-1) for each in (whole[:, length - 1 : -1], torch.stack(output.logits, 1))
    )
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "variant", "dtype"),
    [
        *((family, "float", torch.float16) for family in ("llama", "mistral", "qwen3", "phi3", "gemma3")),
        *((family, "int4", torch.float16) for family in ("llama", "phi3", "gemma3")),
        *((family, "dense", torch.float16) for family in ("qwen2", "phi3")),
        *(
            ("qwen3", variant, torch.bfloat16)
            for variant in ("int4:kernel=sm80", "spqr", "sparse", "bnb:kind=nf4")
        ),
    ],
)
def test_the_kernels_predict_what_eager_mode_does(family, variant, dtype, monkeypatch):
    monkeypatch.setattr("qplug.graphs.capacity._FIRST_ROOM", 4)
    model = language_model(family, "cuda", dtype)
    qplug.quantize(model, variant)
    fast = qplug.graphed(model)
    for lengths in [(230,), (3, 14, 1) * 4]:
        inputs = prompts(*lengths, device="cuda")
        output = fast.generate(**inputs, **WITH_LOGITS, max_new_tokens=40, do_sample=True)
        assert fast.generate.implementation == DECODE_LOOP
        is_exact = dtype == torch.float16 and variant != "dense"
        assert divergence(model, inputs, output) < (1e-4 if is_exact else 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "lengths"), [("llama", (2048,)), ("qwen3", (2100, 2100)), ("gemma3", (2100,))]
)
def test_long_prompts(family, lengths):
    model, inputs = language_model(family, "cuda", torch.float16), prompts(*lengths, device="cuda")
    output = qplug.graphed(model).generate(**inputs, **WITH_LOGITS, max_new_tokens=4)
    assert divergence(model, inputs, output) < 1e-4
