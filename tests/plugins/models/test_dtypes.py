import json

import pytest
import torch
from command_line import Project
from diffusion_models import tiny
from pretrained_folders import saved, tiny_pipeline, tiny_transformer

import qplug
from qplug.run.jobs import ModelSpec
from qplug.run.tasks import build
from qplug_models.single_file import read_weights, stored_dtype
from qplug_models.source import find_source

PLUGIN = """
    import qplug, torch

    @qplug.hookimpl
    def qplug_build_model(ref, dtype):
        if ref == "mine":
            return qplug.Workload(torch.nn.Sequential(torch.nn.Linear(64, 64, dtype=dtype)))
"""


def facts_of(ref, dtype, device="cpu"):
    spec = ModelSpec(str(ref), device, dtype, qplug.Settings(), ("file", "unet", "hub"))
    return build(spec, lambda event: None)[1]


def write(kind, folder, dtype):
    if kind == "file":
        returned = f"torch.nn.Linear(4, 4, dtype={dtype}), torch.ones(4, dtype={dtype})"
        (folder / "own.py").write_text(f"import torch\ndef build(): return {returned}")
        return f"{folder}/own.py:build"
    if kind == "pipeline":
        return saved(folder, tiny_pipeline().to(dtype=dtype))
    model = (tiny_transformer("llama") if kind in ("llama", "saved") else tiny("WanTransformer3DModel")).to(
        dtype
    )
    if kind == "saved":
        qplug.quantize(model, "dense")
        qplug.save(model, folder)
    else:
        options = {"shards": {"max_shard_size": "20KB"}, "pickled": {"safe_serialization": False}}
        model.save_pretrained(folder, **options.get(kind, {}))
    return folder


@pytest.mark.parametrize("kind", ["llama", "saved", "pipeline", "wan", "shards", "pickled", "file"])
def test_auto_is_the_models_own_and_a_cpu_is_timed_in_fp32(tmp_path, kind):
    ref = write(kind, tmp_path, torch.bfloat16)
    found = [facts_of(ref, dtype).workload["dtype"] for dtype in ("auto", None)]
    assert found == ["bfloat16", "float32"]


@pytest.mark.hub
@pytest.mark.extended
def test_the_weights_of_a_pipeline_on_the_hub_say_its_dtype():
    weights = find_source("google/ddpm-cifar10-32").first_weights()
    assert stored_dtype(read_weights(weights)) == torch.float32


def test_quantize_saves_a_bf16_checkpoint_in_bf16(tmp_path):
    project = Project(tmp_path)
    write("llama", tmp_path / "float", torch.bfloat16)
    for flag, dtype in [("", torch.bfloat16), ("--dtype fp16", torch.float16)]:
        assert project.call(f"quantize --model float --backend fp8 --out out {flag}").returncode == 0
        assert qplug.load(tmp_path / "out").lm_head.weight.dtype == dtype


def test_a_model_without_a_dtype_of_its_own_gets_the_devices(tmp_path):
    assert facts_of("unet-small", "auto").workload["dtype"] == "float32"
    project = Project(tmp_path)
    project.install("models", "mine", PLUGIN)
    done = project.call("quantize --model mine --backend fp8 --out out --format json")
    report = json.loads(done.stdout)
    assert report["workload"]["dtype"] == "float32"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_gpu_keeps_the_checkpoints_dtype(tmp_path, dtype):
    facts = facts_of(write("llama", tmp_path, getattr(torch, dtype)), None, "cuda")
    assert facts.workload["dtype"] == dtype
    assert any("try --dtype float16" in each for each in facts.warnings) == (dtype == "float32")
    assert facts_of("unet-small", None, "cuda").workload["dtype"] == "float16"
