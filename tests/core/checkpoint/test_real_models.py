"""Hub models go through quantize, save, load in a new process and their usual task, with equal outputs."""

import subprocess
import sys

import pytest
import torch

import qplug

pytestmark = pytest.mark.hub
VARIANTS = ("dense", "bnb")


def generate(model, tokenizer):
    prompt = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    return torch.cat(output.logits)


def classify(model, tokenizer):
    return model(
        **tokenizer(["A fine film.", "Dull and far too long."], padding=True, return_tensors="pt")
    ).logits


def embed(model, processor):
    image = torch.arange(3 * 64 * 64).mul(0.01).sin().add(1).mul(127).view(64, 64, 3).byte().numpy()
    return model(**processor(images=image, return_tensors="pt")).pooler_output


def sample(model, pipeline):
    images = pipeline(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np").images
    return torch.from_numpy(images)


MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "tokenizer", generate),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "tokenizer", generate),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "AutoModelForSequenceClassification",
        "tokenizer",
        classify,
    ),
    "facebook/dinov2-small": ("AutoModel", "processor", embed),
    "google/ddpm-cifar10-32": (None, "pipeline", sample),
}


def download(name):
    kind, role, _ = MODELS[name]
    if role == "pipeline":
        from diffusers import DiffusionPipeline

        pipeline = DiffusionPipeline.from_pretrained(name)
        return pipeline.unet, {role: pipeline}
    import transformers

    return getattr(transformers, kind).from_pretrained(name), {
        role: transformers.AutoProcessor.from_pretrained(name)
    }


@torch.no_grad()
def perform(name, model, companions):
    _, role, task = MODELS[name]
    return task(model, companions[role])


def size(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.extended if "gpt2" in name else pytest.mark.slow)
        for name in MODELS
    ],
)
def test_outputs_after_loading_in_a_new_process_equal_those_before_saving(name, tmp_path):
    expected = {}
    for variant in VARIANTS:
        model, companions = download(name)
        float_size = size(model)
        summary = qplug.quantize(model, variant)
        print(f"{name}, {variant}: {len(summary.quantized)} layers, {float_size} -> {size(model)} bytes")
        assert size(model) < float_size
        assert "gpt2" not in name or len(summary.quantized) == 24
        expected[variant] = perform(name, model, companions)
        qplug.save(model, tmp_path / variant, companions=companions)
    subprocess.run([sys.executable, __file__, name, tmp_path], check=True)
    for variant in VARIANTS:
        assert torch.equal(torch.load(tmp_path / f"{variant}.pt"), expected[variant])


if __name__ == "__main__":
    name, root = sys.argv[1:]
    for variant in VARIANTS:
        model = qplug.load(f"{root}/{variant}")
        torch.save(
            perform(name, model, qplug.load_companions(f"{root}/{variant}", model)), f"{root}/{variant}.pt"
        )
