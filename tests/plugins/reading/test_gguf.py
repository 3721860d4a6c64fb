"""Files that llama.cpp's own programs made load with the weights that the `gguf` package decodes."""

import json
import struct

import exports
import pytest
import torch
from gguf_models import FAMILIES, gguf_model
from llama_cpp_programs import llama_cpp, needs_llama_cpp, their_logits, their_tokens, widened
from packed_checkpoints import assert_same_weights, float_weights, logits, variants_in

import qplug
from qplug.checkpoint.exporting import write_model
from qplug.registry import FORMATS, load_plugin

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore:.*decoded to floats")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
EXTENDED = ("llama", "gpt_oss", "qwen3_5_moe", "deepseek_v3")
MIXES = {
    "Q4_0": "int4",
    "Q4_1": "int4",
    "Q5_0": "int5",
    "Q5_1": "int5",
    "Q8_0": "int8-weights",
    "IQ4_NL": "iq4_nl",
    "IQ4_XS": "iq4_xs",
    "Q2_K": "q2_k",
    "Q3_K_M": "q3_k",
    "Q4_K_M": "q4_k",
    "Q5_K_M": "q5_k",
    "Q6_K": "q6_k",
}


def float_file(model, folder, tokenizer=None):
    companions = {"tokenizer": tokenizer or exports.tokenizer(exports.LLAMA3_WORDS)}
    return write_model(model, folder / "float.gguf", load_plugin(FORMATS, "gguf"), companions)


def quantized(source, mix, folder, *flags):
    llama_cpp("quantize", *flags, source, path := folder / f"theirs-{mix}.gguf", mix, 1)
    return path


@pytest.fixture(scope="module")
def wide_file(tmp_path_factory):
    return float_file(gguf_model("qwen3", **WIDE), tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    model, folder = gguf_model("qwen3"), tmp_path_factory.mktemp("small")
    qplug.quantize(model, "int4:group=32")
    return qplug.export(model, folder, "gguf", companions={"tokenizer": exports.tokenizer("qwen2")})


def rewritten(path, target, change):
    """Copy a file, after `change(keys, tensors)`. Each tensor is its bytes or floats and its type."""
    reader = gguf.GGUFReader(path)
    keys = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    keys = {name: [field.contents(), *field.types] for name, field in keys.items()}
    tensors = {each.name: (each.data.copy(), each.tensor_type) for each in reader.tensors}
    change(keys, tensors)
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture")[0])
    for name, value in keys.items():
        writer.add_key_value(name, *value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@needs_llama_cpp
@pytest.mark.parametrize(
    "mix",
    [pytest.param(each, marks=[] if each == "Q4_K_M" else pytest.mark.extended) for each in MIXES],
)
def test_each_type_is_what_the_gguf_package_decodes(wide_file, tmp_path, monkeypatch, mix):
    # The larger weights are then unpacked and packed in several runs of rows.
    monkeypatch.setattr("qplug_export.reading.gguf_model._MAX_BYTES_AT_ONCE", 50_000)
    monkeypatch.setattr("qplug_weight_only.adoption._MAX_WEIGHTS_AT_ONCE", 50_000)
    path = quantized(wide_file, mix, tmp_path)
    model, names = qplug.load(path), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    ours = {names.get_name(key, try_suffixes=[".weight"]): each for key, each in float_weights(model).items()}
    theirs = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type))
        for each in gguf.GGUFReader(path).tensors
    }
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert MIXES[mix] in variants_in(model)
    assert isinstance(model.model.embed_tokens.rows, qplug.QuantizedLinear)

    companions = qplug.load_companions(path, model)
    qplug.save(model, tmp_path / "saved", companions=companions)
    assert torch.equal(logits(qplug.load(tmp_path / "saved")), logits(model))
    again = gguf.GGUFReader(qplug.export(model, tmp_path / "again.gguf", "gguf", companions=companions))
    assert {each.name: each.tensor_type for each in again.tensors} == {
        each.name: each.tensor_type for each in gguf.GGUFReader(path).tensors
    }
    assert all(
        torch.equal(torch.tensor(gguf.dequantize(t.data, t.tensor_type)), theirs[t.name])
        for t in again.tensors
    )


@needs_llama_cpp
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=pytest.mark.extended if each in EXTENDED else pytest.mark.slow)
        for each in FAMILIES
    ],
)
def test_each_architecture_gives_the_logits_of_llama_cpp(tmp_path, family):
    path = quantized(
        float_file(gguf_model(family), tmp_path), "MXFP4_MOE" if family == "gpt_oss" else "Q4_0", tmp_path
    )
    model, floats = (
        qplug.load(path, dtype=torch.float32),
        qplug.load(wide := widened(path), dtype=torch.float32),
    )
    assert_same_weights(model, floats)
    assert variants_in(model) and not variants_in(floats)
    if family == "gpt_oss":
        # No key holds this, so a reader takes the published models' value, which llama.cpp does not follow.
        floats.config.rope_parameters["truncate"] = True
        model.model.rotary_emb = floats.model.rotary_emb = type(floats.model.rotary_emb)(floats.config)
    tokens, theirs = their_logits(wide, exports.TEXT[:180])
    with torch.no_grad():
        errors = [
            (each(tokens[None]).logits[0] - theirs).norm(dim=-1) / theirs.norm(dim=-1)
            for each in (floats, model)
        ]
    # llama.cpp looks GELU up in a table of FP16, and our CPU kernel rounds its inputs.
    assert errors[0].max() < 0.005 and errors[1].median() < 0.04


@needs_llama_cpp
def test_a_split_file_loads_from_any_part_or_its_folder(small_file, tmp_path):
    llama_cpp("gguf-split", "--split-max-tensors", 10, small_file, tmp_path / "model")
    parts, expected = sorted(tmp_path.glob("*.gguf")), qplug.load(small_file)
    for ref in (parts[0], parts[-1], tmp_path):
        assert_same_weights(qplug.load(ref), expected)
    parts[1].unlink()
    with pytest.raises(qplug.CheckpointError, match=f"{parts[1].name} is missing"):
        qplug.load(parts[0])


def test_experts_whose_gate_and_up_are_one_tensor(tmp_path):
    import numpy as np

    def join(keys, tensors):
        for block in range(2):
            (gate, kind), (up, _) = (
                tensors.pop(f"blk.{block}.ffn_{half}_exps.weight") for half in ("gate", "up")
            )
            tensors[f"blk.{block}.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], 1), kind

    path = float_file(model := gguf_model("qwen3_moe"), tmp_path)
    assert_same_weights(
        qplug.load(rewritten(path, tmp_path / "joined.gguf", join), dtype=torch.float32), model
    )


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind", ["sentencepiece", "qwen2", exports.LLAMA3_WORDS], ids=["pieces", "qwen2", "llama3"]
)
def test_the_tokenizer_gives_the_tokens_of_llama_cpp(tmp_path, kind):
    source = exports.tokenizer(kind)
    source.chat_template = "{{ messages[0].content }}!"
    path = float_file(gguf_model("qwen3"), tmp_path, source)
    tokenizer = qplug.load_companions(path, None)["tokenizer"]
    (tmp_path / "text").write_text(text := exports.TEXT[:120] + "  two\tspaces</s>and 雪 1234567")
    assert tokenizer.encode(text) == their_tokens(path, tmp_path / "text")
    assert tokenizer.decode(tokenizer.encode(exports.TEXT), skip_special_tokens=True) == exports.TEXT
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (source.bos_token_id, source.eos_token_id)


@needs_llama_cpp
@pytest.mark.slow
def test_each_name_of_a_splitter_means_what_it_does_in_llama_cpp(small_file, tmp_path):
    from qplug_export.gguf.tokenizer import SPLITTERS
    from qplug_export.reading.gguf_text import _ALIASES

    (tmp_path / "text").write_text(text := exports.TEXT[:120] + "  DON'T\r\n\tfoxesFoxes/雪é 1234567")
    for name in (*_ALIASES, *(name for names in SPLITTERS.values() for name in names)):
        key = {"tokenizer.ggml.pre": [name, gguf.GGUFValueType.STRING]}
        path = rewritten(small_file, tmp_path / "named.gguf", lambda keys, _, key=key: keys.update(key))
        assert qplug.load_companions(path, None)["tokenizer"].encode(text) == their_tokens(
            path, tmp_path / "text"
        ), name


UP = "blk.1.ffn_up.weight"


def test_a_block_that_drafts_tokens_is_named_as_left_out(small_file, tmp_path):
    def add_block(keys, tensors):
        keys["qwen3.block_count"][0] += 1
        keys["qwen3.nextn_predict_layers"] = [1, gguf.GGUFValueType.UINT32]
        tensors["blk.2.nextn.eh_proj.weight"] = tensors["blk.2.ffn_up.weight"] = tensors[UP]

    with pytest.warns(UserWarning, match="'blk.2.ffn_up.weight' and its like are left out"):
        model = qplug.load(rewritten(small_file, tmp_path / "drafts.gguf", add_block))
    assert_same_weights(model, qplug.load(small_file))


def test_a_file_on_the_hub_comes_with_its_other_parts_alone(small_file, tmp_path, monkeypatch):
    asked = []
    (tmp_path / "m-00001-of-00001.gguf").symlink_to(small_file)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *name, **rest: asked.append((name, rest)) or tmp_path
    )
    assert variants_in(qplug.load("someone/model/m-00001-of-00001.gguf")) == {"int4"}
    assert asked == [(("someone/model",), {"allow_patterns": "m-?????-of-00001.gguf"})]
    with pytest.raises(qplug.CheckpointError, match=r"there is no file .*absent.gguf"):
        qplug.load(tmp_path / "absent.gguf")


@needs_llama_cpp
@pytest.mark.extended
def test_gemma_4s_tokenizer_follows_its_list_of_merges(tmp_path):
    source = exports.tokenizer("sentencepiece")
    merges = [" ".join(pair) for pair in json.loads(source.backend_tokenizer.to_str())["model"]["merges"]]
    kinds = gguf.GGUFValueType
    changes = {
        "tokenizer.ggml.model": ["gemma4", kinds.STRING],
        "tokenizer.ggml.merges": [[each for each in merges if "\n" not in each], kinds.ARRAY, kinds.STRING],
        "tokenizer.ggml.add_space_prefix": [False, kinds.BOOL],
    }
    path = float_file(gguf_model("qwen3"), tmp_path, source)
    path = rewritten(path, tmp_path / "merges.gguf", lambda keys, _: keys.update(changes))
    (tmp_path / "text").write_text(text := exports.TEXT[:80] + "  two\tspaces</s>and 雪")
    assert qplug.load_companions(path, None)["tokenizer"].encode(text) == their_tokens(
        path, tmp_path / "text"
    )


def nan_scale(keys, tensors):
    tensors[UP][0][3, :2] = list(struct.pack("<e", float("nan")))


DAMAGES = {
    "a missing tensor": (lambda _, tensors: tensors.pop(UP), f"lacks the tensor '{UP}'"),
    "a missing key": (lambda keys, _: keys.pop("qwen3.block_count"), "lacks the key 'block_count'"),
    "too few rows": (
        lambda _, tensors: tensors.update({UP: (tensors[UP][0][:-1], tensors[UP][1])}),
        rf"'{UP}' .* has the shape \[191, 128\]",
    ),
    "a NaN scale": (nan_scale, f"scales of '{UP}' .* hold NaN"),
    "a stray tensor": (
        lambda _, tensors: tensors.update({"blk.0.extra": tensors[UP]}),
        "no place for 'blk.0.extra'",
    ),
    "a lattice": (
        lambda _, tensors: tensors.update(
            {UP: (tensors[UP][0][:, :66].copy(), gguf.GGMLQuantizationType.IQ2_XXS)}
        ),
        f"'{UP}' .* has the GGML type IQ2_XXS",
    ),
    "another architecture": (
        lambda keys, _: keys.update({"general.architecture": ["rwkv7"]}),
        "not this 'rwkv7'",
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_names_the_tensor(small_file, tmp_path, damage):
    change, message = DAMAGES[damage]
    with pytest.raises(qplug.CheckpointError, match=message):
        qplug.load(rewritten(small_file, tmp_path / "damaged.gguf", change))


@pytest.mark.parametrize(
    ("end", "message"),
    [(-40, "ends before its tensor '.*weight'"), (500, "within its header"), (0, "no GGUF file")],
)
def test_a_truncated_file(small_file, tmp_path, end, message):
    (path := tmp_path / "short.gguf").write_bytes(small_file.read_bytes()[:end])
    with pytest.raises(qplug.CheckpointError, match=message):
        qplug.load(path)
