import pytest
import torch
from pretrained_folders import build, saved, tiny_pipeline, tiny_transformer
from safetensors.torch import save_file

import qplug
from qplug_models.checkpoint_size import checkpoint_bytes
from qplug_models.source import Source


@pytest.mark.parametrize("kind", ["whole", "sharded", "pipeline"])
def test_a_widened_model_has_the_size_of_its_files(tmp_path, kind):
    if kind == "pipeline":
        saved(tmp_path, tiny_pipeline().to(dtype=torch.bfloat16))
    else:
        shard = "10KB" if kind == "sharded" else "1GB"
        tiny_transformer("llama").bfloat16().save_pretrained(tmp_path, max_shard_size=shard)
    size = sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors"))
    assert build(tmp_path).details["checkpoint_bytes"] == size


def test_a_model_in_its_own_dtype_needs_no_second_size(tmp_path):
    assert "checkpoint_bytes" not in build(saved(tmp_path, tiny_transformer("llama"))).details


def test_a_functions_model_has_the_size_that_it_was_returned_with(tmp_path):
    source = "import torch\ndef build(): return torch.nn.Linear(8, 4).half(), torch.ones(8)"
    (tmp_path / "half.py").write_text(source)
    assert build(f"{tmp_path}/half.py:build").details["checkpoint_bytes"] == 2 * (8 * 4 + 4)


def test_a_model_gets_its_share_of_a_single_file(tmp_path):
    file = tmp_path / "both.safetensors"
    save_file({name: torch.ones(200, 200).to(torch.float8_e4m3fn) for name in ("unet", "vae")}, file)
    workload = qplug.Workload(torch.nn.Linear(200, 200, bias=False))
    assert checkpoint_bytes(Source(str(file), "file", {}), workload) == file.stat().st_size // 2
