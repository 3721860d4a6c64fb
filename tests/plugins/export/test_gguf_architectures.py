"""Each architecture gives qplug's logits in llama.cpp, and its description can be undone."""

import exports
import pytest
import torch
import transformers
from gguf_models import FAMILIES, errors, exported, gguf_model
from llama_cpp_programs import needs_llama_cpp, widened

import qplug

gguf = pytest.importorskip("gguf")
QUICK = ("granitemoe", "qwen3_5")
each_family = pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.extended) for each in FAMILIES]
)


@needs_llama_cpp
@pytest.mark.parametrize("variant", ["float", "int4:group=32:kernel=reference:exclude=*.kv_b_proj"])
@each_family
def test_llama_cpp_gives_qplugs_logits(tmp_path, family, variant):
    # GELU's table is noise enough to break a router's near tie, and any change to rounding makes new ties.
    model = gguf_model(
        family, **{"top_k_experts": 4} if "with experts" in family and variant != "float" else {}
    )
    path = exported(model, tmp_path, variant)
    assert path.name == ("model-BF16.gguf" if variant == "float" else "model-Q4_0.gguf")
    # As it is, the file has its inputs rounded, by which a router here and there picks another expert.
    assert errors(model, path).median() < 0.04
    # llama.cpp looks GELU up in a table of FP16.
    assert errors(model, widened(path)).max() < 0.005


@each_family
def test_a_file_read_by_its_description_is_the_same_model(tmp_path, family):
    from qplug_export.gguf.architectures import architecture_in
    from qplug_export.gguf.description import expert_of
    from qplug_export.gguf.places import restored
    from qplug_export.gguf.sources import model_sources

    model = gguf_model(family)
    file = gguf.GGUFReader(exported(model, tmp_path, "float"))
    tensors = {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in file.tensors}
    metadata = {name: field.contents() for name, field in file.fields.items()}
    architecture = architecture_in(metadata, tensors, tensors.get("rope_freqs.weight"))
    if family == "gpt_oss":
        # No key holds this, so a reader takes the published models' value.
        architecture.config.rope_parameters["truncate"] = True
    read = getattr(transformers, architecture.classes[0])(architecture.config).eval()
    with torch.no_grad():
        for key, source in model_sources(read, {}, {}).items():
            index = ... if expert_of(key) is None else expert_of(key)
            source.outline.copy_(
                restored([(each, tensors[each.name][index]) for each in architecture.places_of(key)])
            )
        tokens = torch.arange(40)[None]
        torch.testing.assert_close(read(tokens).logits, model(tokens).logits, atol=1e-3, rtol=0)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:gguf has .* as floats")
@pytest.mark.parametrize("family", FAMILIES)
def test_nvfp4_is_written_only_where_llama_cpp_applies_its_outer_scale(tmp_path, family):
    model = gguf_model(family, tie_word_embeddings=False)
    path = exported(model, tmp_path, "nvfp4:embeddings=same:kernel=reference")
    assert path.name == "model-NVFP4.gguf"
    assert errors(model, path).median() < 0.05


@pytest.mark.parametrize(
    ("family", "changes", "feature"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "blocks without experts"),
        ("qwen3_5", {"linear_key_head_dim": 16}, "two sizes"),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention"]}, "this order"),
        ("gemma3", {"use_bidirectional_attention": True}, "later tokens"),
        ("gemma4", {"attention_bias": True}, "biases"),
        ("gpt_oss", {"tie_word_embeddings": True}, "tied"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "dense blocks after"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_before_the_work(family, changes, feature):
    with pytest.raises(qplug.UsageError, match=f"llama.cpp would not run .*{feature}"):
        exports.planned(gguf_model(family, **changes), "int4", "gguf", {})


@needs_llama_cpp
@pytest.mark.extended
def test_gpt_oss_as_it_is_published_differs_slightly_and_that_is_said(tmp_path):
    model = gguf_model("gpt_oss", rope_parameters=None, head_dim=64, max_position_embeddings=131072)
    with pytest.warns(UserWarning, match="YaRN's ramp"):
        path = exported(model, tmp_path, "mxfp4:kernel=reference:include=*.experts.*")
    assert path.name == "model-MXFP4.gguf"
    assert errors(model, widened(path)).median() < 0.005


@needs_llama_cpp
@pytest.mark.extended
def test_latent_keys_that_were_compressed_are_written_as_floats_and_that_is_said(tmp_path):
    model = gguf_model("deepseek_v3")
    with pytest.warns(UserWarning, match=r"2 compressed layers as floats, .* of '\S+kv_b_proj'"):
        path = exported(model, tmp_path, "int4:kernel=reference")
    assert errors(model, widened(path)).median() < 0.002
