"""GGUF files are decoded with the `gguf` package, and run by llama.cpp where its programs are on the PATH."""

import json
import re
import shutil
import subprocess

import exports
import pytest
import tiny_models
import torch
import transformers
from language_models import language_model

import qplug

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")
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
    assert list(tmp_path.iterdir()) == [path]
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
        ({"variant": "fp8"}, "8-bit floats.*quantize as int4 or dense"),
        ({"variant": "dense:rotate=false"}, "as dense:.*smooth=false"),
        ({"variant": "int4:embeddings=true"}, "rotated inputs.* as int4:embeddings=unrotated$"),
        ({"family": "gemma3"}, "not for Gemma3ForCausalLM"),
        ({"family": "dynamic scaling"}, "dynamic rotary scaling"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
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


def llama_cpp(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True)


def their_perplexity(path, text, window, chunks):
    arguments = ["-m", path, "-f", text, "-c", window, "-b", window, "--chunks", chunks, "-t", 1]
    done = llama_cpp("perplexity", *arguments, "--no-escape")
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def their_tokens(path, text):
    return json.loads(llama_cpp("tokenize", "-m", path, "-f", text, "--ids", "--no-escape").stdout)


@torch.no_grad()
def our_perplexity(model, tokenizer, tokens, window, chunks):
    """As llama.cpp scores: the second half of each chunk, which starts as a text would."""
    windows = torch.tensor(tokens[: window * chunks]).view(chunks, window)
    if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        windows[:, 0] = tokenizer.bos_token_id
    logits = model(windows).logits[:, window // 2 : -1].float()
    return torch.nn.functional.cross_entropy(logits.mT, windows[:, window // 2 + 1 :]).exp().item()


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
    from qplug_export.gguf_file import write

    write(model, {}, {"tokenizer": tokenizer}, tmp_path)
    llama_cpp("quantize", next(tmp_path.glob("*.gguf")), tmp_path / "theirs.gguf", "Q4_0", 1)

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
