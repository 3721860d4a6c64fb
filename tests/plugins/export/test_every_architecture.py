"""Each type of language model gives its own outputs from an export, or is refused before the work."""

import exports
import pytest
import torch
from llama_cpp_programs import needs_llama_cpp, our_perplexity, their_perplexity
from small_transformers import TooOddError, inputs_for, model_types, output_of, small_model
from tiny_models import relative_error

import qplug

pytestmark = pytest.mark.slow
TYPES = [(each, head) for head in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT") for each in model_types(head)]


def compressed(model_type, variant, format, companions, head="CAUSAL_LM"):
    try:
        model = small_model(model_type, head)
    except TooOddError as reason:
        pytest.skip(str(reason)[:100])
    try:
        variant = exports.planned(model, variant, format, companions)
    except qplug.UsageError as refusal:
        pytest.skip(f"refused before the work: {refusal}")
    inputs = inputs_for(model)
    if not qplug.quantize(model, variant).quantized:
        pytest.skip("it has no layer to compress")
    return model, inputs


# transformers loads packed and plain weights in different ways, and leaves experts' zero points to qplug.
@pytest.mark.parametrize(
    ("variant", "tolerance"),
    [("int4:kernel=reference", 1e-4), ("int4:zero_point=true:kernel=reference", 1e-4), ("fp8", 0.15)],
)
@pytest.mark.parametrize(("model_type", "head"), TYPES)
def test_compressed_tensors(tmp_path, model_type, head, variant, tolerance):
    pytest.importorskip("compressed_tensors")
    model, inputs = compressed(model_type, variant, "compressed-tensors", {}, head)
    qplug.export(model, tmp_path, "compressed-tensors")
    loaded = exports.reloaded(type(model), tmp_path)
    if inputs is None:
        pytest.skip("all tensors were loaded, but the float model does not run either")
    assert relative_error(output_of(loaded, inputs), output_of(model, inputs)) < tolerance


@needs_llama_cpp
@pytest.mark.parametrize("model_type", model_types("CAUSAL_LM"))
def test_gguf(tmp_path, model_type):
    pytest.importorskip("gguf")
    tokenizer = exports.tokenizer(exports.LLAMA3_WORDS)
    model, inputs = compressed(model_type, "int4:kernel=reference", "gguf", {"tokenizer": tokenizer})
    if inputs is None:
        pytest.skip("the float model does not run either")
    with torch.no_grad():
        # Fresh logits are so small that any model would have the same perplexity.
        model.get_decoder().norm.weight *= 20
    path = qplug.export(model, tmp_path / "model.gguf", "gguf", companions={"tokenizer": tokenizer})
    # The language model's file sorts after that of a vision tower.
    path = max(path.glob("*.gguf")) if path.is_dir() else path
    (text := tmp_path / "text.txt").write_text(" ".join(map(hex, range(150))))
    ours = our_perplexity(model, tokenizer, tokenizer.encode(text.read_text()), 64, 6)
    assert their_perplexity(path, text, 64, 6) == pytest.approx(ours, rel=0.02)
