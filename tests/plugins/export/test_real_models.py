"""Real models leave as compressed-tensors, and still do their jobs in transformers."""

import exports
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import qplug

pytest.importorskip("compressed_tensors")
pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.timeout(1800)]
FORMAT = "compressed-tensors"


def exported(model, folder, **companions):
    qplug.quantize(model, exports.planned(model, "int4:method=nearest", FORMAT, companions))
    qplug.export(model, folder, FORMAT, companions=companions)
    return exports.reloaded(type(model), folder)


@torch.no_grad()
def answer(model, processor, content):
    turns = [{"role": "user", "content": content}]
    inputs = processor.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    print(text := processor.decode(tokens[0, inputs["input_ids"].shape[1] :]))
    return text


@pytest.mark.filterwarnings("ignore:transformers refuses these")
def test_granite_shrinks_to_a_third_and_answers_a_chat(tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer, original = transformers.AutoTokenizer.from_pretrained(name), 2 * model.num_parameters()
    loaded = exported(model, tmp_path, tokenizer=tokenizer)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    print(f"{size / original:.3f} of {original} bytes")
    assert size <= 0.35 * original
    assert "Paris" in answer(loaded, tokenizer, "What is the capital of France?")


def test_smolvlm_describes_a_photograph(tmp_path):
    photograph = pytest.importorskip("sklearn.datasets").load_sample_image("flower.jpg")
    name = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns="onnx/*")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name)
    loaded = exported(model, tmp_path, tokenizer=transformers.AutoTokenizer.from_pretrained(name))
    # Without torchvision, `AutoProcessor` does not find the image processor that needs none.
    images = Idefics3ImageProcessorPil.from_pretrained(tmp_path, do_image_splitting=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    processor = transformers.Idefics3Processor(images, tokenizer, 64, tokenizer.chat_template)
    image = Image.fromarray(photograph)
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What is in this picture?"}]
    assert "flower" in answer(loaded, processor, content).lower()
