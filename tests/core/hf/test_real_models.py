"""Hub models, saved both ways, give equal outputs through their library's own loader in a new process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.hub, pytest.mark.slow]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PAINTER = "google/ddpm-cifar10-32"


def load(name, source):
    if name == CHAT:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(source)
    if name == EMBEDDER:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(source, device="cpu")
    from diffusers import DiffusionPipeline

    return DiffusionPipeline.from_pretrained(source)


@torch.no_grad()
def perform(name, loaded):
    if name == CHAT:
        return loaded(torch.arange(500, 516)[None]).logits
    if name == EMBEDDER:
        return loaded.encode(["A fine film.", "Dull and far too long."], convert_to_tensor=True)
    return torch.tensor(
        loaded(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np").images
    )


@pytest.mark.parametrize("name", [CHAT, EMBEDDER, PAINTER])
def test_outputs_are_equal_and_need_the_import(name, tmp_path):
    import qplug

    expected = {}
    for variant in ("dense", "int4"):
        loaded = load(name, name)
        model, companions = (loaded.unet, {"pipeline": loaded}) if name == PAINTER else (loaded, {})
        assert qplug.quantize(model, variant).quantized
        expected[variant] = perform(name, loaded)
        qplug.save(model, tmp_path / f"{variant}-qplug", companions=companions)
        loaded.save_pretrained(str(tmp_path / f"{variant}-library"))
    subprocess.run([sys.executable, __file__, name, tmp_path], check=True)
    for variant, way in ((variant, way) for variant in expected for way in ("qplug", "library")):
        assert torch.equal(torch.load(tmp_path / f"{variant}-{way}.pt"), expected[variant])


if __name__ == "__main__":
    name, folders = sys.argv[1], list(map(str, Path(sys.argv[2]).iterdir()))
    for folder in folders:
        with pytest.raises((RuntimeError, ValueError), match=r"mismatch|Unknown quantization type"):
            load(name, folder)
    import qplug.hf  # noqa: F401

    for folder in folders:
        torch.save(perform(name, load(name, folder)), f"{folder}.pt")
