"""GGUF files are decoded with the `gguf` package, and run by llama.cpp where its programs are on the PATH."""

import copy

import exports
import pytest
import tiny_models
import torch
import transformers
from language_models import language_model
from llama_cpp_programs import llama_cpp, needs_llama_cpp, our_perplexity, their_perplexity, their_tokens

import qplug

gguf = pytest.importorskip("gguf")
WINDOW = 64


def exported(path, variant="int4", family="llama", tokenizer=exports.LLAMA3_WORDS, **changes):
    model = language_model(family, vocab_size=exports.VOCABULARY, **changes)
    tokenizer = exports.tokenizer(tokenizer)
    tokenizer.chat_template = "{{ messages[0].content }}"
    qplug.quantize(model, variant, [torch.randint(96, (8, 64))])
    return model, tokenizer, qplug.export(model, path, "gguf", companions={"tokenizer": tokenizer})


def decoded(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in tensors}


@pytest.mark.parametrize(("variant", "rounding"), [("int4", 0), ("dense:rotate=false:smooth=false", 2**-11)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_blocks_hold_the_stored_codes(tmp_path, variant, rounding, dtype):
    model, _, path = exported(tmp_path, variant, "qwen2", dtype=dtype)
    assert set(tmp_path.iterdir()) == {path, tmp_path / "README.md"}
    tensors, block = decoded(path), model.model.layers[1]
    for name, layer in {"attn_q": block.self_attn.q_proj, "ffn_down": block.mlp.down_proj}.items():
        torch.testing.assert_close(tensors[f"blk.1.{name}.weight"], layer.dequantize(), rtol=rounding, atol=0)
    assert torch.equal(tensors["token_embd.weight"], model.model.embed_tokens.weight.float())
    assert torch.equal(tensors["blk.1.attn_k.bias"], block.self_attn.k_proj.bias.float())


@pytest.mark.parametrize("is_tied", [False, True])
def test_tables_and_heads_are_q8_0(tmp_path, is_tied):
    model, _, path = exported(tmp_path, "int4:embeddings=unrotated", tie_word_embeddings=is_tied)
    layers = {"token_embd": model.model.embed_tokens} | ({} if is_tied else {"output": model.lm_head})
    tensors, kinds = (
        decoded(path),
        {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors},
    )
    assert {name for name in kinds if kinds[name] == "Q8_0"} == {f"{name}.weight" for name in layers}
    for name, layer in layers.items():
        torch.testing.assert_close(tensors[f"{name}.weight"], layer.weight.clone(), rtol=2**-11, atol=0)


def test_llamas_heads_are_interleaved_and_a_tied_head_is_left_out(tmp_path):
    model, _, path = exported(tmp_path / "chat.gguf", family="llama3 scaling")
    assert path == tmp_path / "chat.gguf"
    tensors, keys = decoded(path), model.model.layers[0].self_attn.k_proj.dequantize()
    assert torch.equal(tensors["blk.0.attn_k.weight"][32:36], keys[[32, 48, 33, 49]])
    assert "output.weight" not in tensors
    unscaled = 10000 ** -torch.arange(0, 1, 1 / 16)
    torch.testing.assert_close(unscaled / tensors["rope_freqs.weight"], model.model.rotary_emb.inv_freq)
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.ggml.pre"].contents() == "llama-bpe"
    assert fields["tokenizer.chat_template"].contents() == "{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variant": "fp8"}, "8-bit floats.*quantize as int4 or dense:rotate=false:smooth=false$"),
        ({"variant": "dense:rotate=false"}, "as dense:.*smooth=false"),
        ({"variant": "int4:embeddings=true"}, "rotated inputs.* as int4:embeddings=unrotated$"),
        ({"family": "phi3"}, "not for Phi3ForCausalLM"),
        ({"family": "dynamic scaling"}, "dynamic rotary scaling"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"is_causal": False}, "attention to later tokens"),
        ({"tokenizer": r"\w+"}, "way to split text"),
        ({"intermediate_size": 72}, "do not divide"),
    ],
)
def test_refusals_write_nothing(tmp_path, arguments, message):
    with pytest.raises(qplug.UsageError, match=message):
        exported(tmp_path / "out", **arguments)
    assert not list(tmp_path.iterdir())


def test_the_tokenizer_is_needed(tmp_path):
    model = tiny_models.llama()
    qplug.quantize(model, "int4")
    with pytest.raises(qplug.UsageError, match="pass companions="):
        qplug.export(model, tmp_path, "gguf")


def test_a_head_that_was_tuned_apart_from_its_table_is_kept(tmp_path):
    model = language_model("llama", vocab_size=exports.VOCABULARY, tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    qplug.quantize(model, "int4")
    path = qplug.export(model, tmp_path, "gguf", companions={"tokenizer": exports.tokenizer("qwen2")})
    assert torch.equal(decoded(path)["output.weight"], model.lm_head.weight)


def test_tensors_that_llama_cpp_has_no_place_for_are_left_out_only_when_asked(tmp_path):
    model = language_model("llama", vocab_size=exports.VOCABULARY)
    qplug.quantize(model, "int4")
    companions = {"tokenizer": exports.tokenizer("qwen2"), "unused_tensors": {"v_head.weight": torch.ones(1)}}
    with pytest.raises(qplug.UsageError, match=r"no place for 'v_head\.weight'"):
        qplug.export(model, tmp_path, "gguf", companions=companions)
    assert qplug.export(model, tmp_path, "gguf", companions=companions | {"unused_tensors": {}}).is_file()


@needs_llama_cpp
@pytest.mark.parametrize(
    ("variant", "family", "tokenizer", "changes"),
    [
        ("int4:embeddings=unrotated", "llama3 scaling", exports.LLAMA3_WORDS, {}),
        ("int4", "llama", exports.LLAMA3_WORDS, {}),
        ("dense:rotate=false:unsmoothed=*.o_proj", "llama3 scaling", exports.LLAMA3_WORDS, {}),
        ("int4", "mistral", "sentencepiece", {"sliding_window": 256}),
        ("int4", "yarn scaling", "qwen2", {}),
        ("int4", "qwen3", "qwen2", {}),
        ("int4", "Qwen2", "qwen2", {"head_dim": 64}),
    ],
)
def test_llama_cpp_agrees_on_each_family(tmp_path, variant, family, tokenizer, changes):
    changes = changes | {"initializer_range": 0.15}
    model, tokenizer, path = exported(tmp_path / "out", variant, family, tokenizer, **changes)
    text = tmp_path / "text.txt"
    text.write_text((exports.TEXT + "Ünknown: ☃ " + " ".join(map(hex, range(99)))), encoding="utf-8")
    tokens = tokenizer.encode(text.read_text(encoding="utf-8"))
    assert their_tokens(path, text) == tokens
    ours = our_perplexity(exports.decoded_copy(model), tokenizer, tokens, WINDOW, 6)
    assert their_perplexity(path, text, WINDOW, 6) == pytest.approx(ours, rel=0.02)


@needs_llama_cpp
@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_in_llama_cpp(tmp_path, shared_data):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", shared_data / "wikitext-eval.txt"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    qplug.quantize(floats := copy.deepcopy(model), "float")
    original = qplug.export(floats, tmp_path / "float.gguf", "gguf", companions={"tokenizer": tokenizer})
    llama_cpp("quantize", original, tmp_path / "theirs.gguf", "Q4_0", 1)

    calibration = str(shared_data / "wikitext-calibration.txt")
    settings = qplug.Settings(seq_len=512, calibration=calibration, calibration_samples=32)
    qplug.quantize(model, "int4", qplug.text_workload(model, tokenizer, settings).calibration)
    path = qplug.export(model, tmp_path / "ours", "gguf", companions={"tokenizer": tokenizer})
    tokens = their_tokens(path, text)
    assert tokens[: 8 * 512] == tokenizer.encode(text.read_text(encoding="utf-8"))[: 8 * 512]
    ours = our_perplexity(model, tokenizer, tokens, 512, 8)
    exported, rival = (their_perplexity(each, text, 512, 8) for each in (path, tmp_path / "theirs.gguf"))
    print(f"perplexity: ours {ours:.3f}, exported {exported:.3f}, llama-quantize's Q4_0 {rival:.3f}")
    assert exported == pytest.approx(ours, rel=0.01)
    assert exported < rival

    question = ["-p", "What is the capital of France?", "--single-turn", "--temp", 0, "-n", 24, "-t", 1]
    assert "Paris" in llama_cpp("cli", "-m", path, *question).stdout
