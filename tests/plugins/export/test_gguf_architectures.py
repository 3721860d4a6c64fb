"""Each architecture gives qplug's logits in llama.cpp, and its description can be undone."""

import exports
import pytest
import torch
import transformers
from gguf_models import FAMILIES, gguf_model
from llama_cpp_programs import needs_llama_cpp, their_logits, widened

import qplug

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore:gguf has 2 compressed layers in 16 bits")
TEXT = exports.TEXT[:180]
QUICK = ("granitemoe", "qwen3_5")


def exported(model, folder, variant, **companions):
    from qplug_export.gguf_file import write

    companions = {"tokenizer": exports.tokenizer(exports.LLAMA3_WORDS)} | companions
    if variant == "float":
        with torch.no_grad():
            write(model, {}, companions, folder)
        return next(folder.glob("*.gguf"))
    qplug.quantize(model, variant)
    return qplug.export(model, folder, "gguf", companions=companions)


@torch.no_grad()
def errors(model, path):
    """Give the relative error of each token's logits."""
    tokens, theirs = their_logits(path, TEXT)
    ours = model(tokens[None]).logits[0]
    return (theirs - ours).norm(dim=-1) / ours.norm(dim=-1)


@needs_llama_cpp
@pytest.mark.parametrize("variant", ["float", "int4:group=32:kernel=reference"])
@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.extended) for each in FAMILIES]
)
def test_llama_cpp_gives_qplugs_logits(tmp_path, family, variant):
    model = gguf_model(family)
    path = exported(model, tmp_path, variant)
    assert path.name == ("model-BF16.gguf" if variant == "float" else "model-Q4_0.gguf")
    # As it is, the file has its inputs rounded, by which a router here and there picks another expert.
    assert errors(model, path).median() < 0.04
    # llama.cpp looks GELU up in a table of FP16.
    assert errors(model, widened(path)).max() < 0.005


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_read_by_its_description_is_the_same_model(tmp_path, family):
    from qplug_export.gguf_architectures import architecture_in
    from qplug_export.gguf_description import expert_of
    from qplug_export.gguf_places import restored
    from qplug_export.gguf_sources import model_sources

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
