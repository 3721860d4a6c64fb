"""Every type of model that transformers can build small is compressed, and saved and loaded both ways."""

import pytest
import torch
from small_transformers import TooOddError, inputs_for, model_types, output_of, small_model
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import qplug
from qplug.checkpoint.unused_tensors import unused_tensors

pytestmark = pytest.mark.filterwarnings("ignore")
# One of each kind that has gone wrong.
QUICK = ("whisper", "marian", "pegasus", "falcon_mamba", "got_ocr2", "olmo", "idefics")


def built(model_type):
    try:
        return small_model(model_type)
    except TooOddError as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in model_types()],
)
def test_it_comes_back_whichever_way_it_went(tmp_path, model_type):
    model = built(model_type)
    inputs = inputs_for(model)
    if not qplug.quantize(model, "dense:embeddings=true").quantized:
        pytest.skip("it has no layer to compress")
    expected = inputs and output_of(model, inputs)
    qplug.save(model, tmp_path / "qplug")
    model.save_pretrained(tmp_path / "library")
    # The two ways of saving have one writer, so each folder goes to the other way of loading.
    for loaded in (type(model).from_pretrained(tmp_path / "qplug"), qplug.load(tmp_path / "library")):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, equal_nan=True)
        if inputs:
            torch.testing.assert_close(output_of(loaded, inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", [name for name in model_types() if get_checkpoint_conversion_mapping(name)]
)
def test_no_tensor_that_transformers_renames_is_taken_for_unused(tmp_path, model_type):
    model = built(model_type)
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert len(unused_tensors(loaded)) <= len(report["unexpected_keys"])
