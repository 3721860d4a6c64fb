"""Small checkpoints, and ways to run and to interrupt `qplug quantize` on them."""

import exports
import pytest
import torch
from command_line import rows
from diffusion_models import tiny
from expert_models import todays_model
from packed_checkpoints import change_config, change_tensors, write_block_fp8
from pretrained_folders import character_tokenizer, saved, tiny_transformer

from qplug.checkpoint.work_folder import work_folder

SAMPLED = "--calibration-samples 4 --seq-len 16"


def mixture(folder, **changes):
    sizes = {"vocab_size": exports.VOCABULARY, "num_hidden_layers": 3, "norm_topk_prob": True} | changes
    saved(folder, todays_model("Qwen3Moe", **sizes).bfloat16(), exports.tokenizer("qwen2"))


def fp8_mixture(folder):
    write_block_fp8(todays_model("Qwen3Moe"), folder)


def mxfp4_mixture(folder):
    def pack(tensors):
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            experts, features, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, features // 32, 16)).byte()
            tensors[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, features // 32)).byte()

    change_tensors(saved(folder, todays_model("GptOss")), pack)
    change_config(folder, quantization_config={"quant_method": "mxfp4"})


def text_model(kind):
    return lambda folder: saved(folder, tiny_transformer(kind), character_tokenizer())


def denoiser(folder):
    tiny("UNet2DConditionModel").save_pretrained(folder)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def quantize(project, flags, out="out"):
    done = project.call(f"quantize --model source --out {out} --format json {flags}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not work_folder(project.folder / out).exists()
    (row,) = rows(done.stdout).values()
    return row


def stop_at(part, project, flags, error=KeyboardInterrupt):
    """Run the command until it is about to write its finished layers for the time after `part` others."""
    write, calls = torch.save, iter(range(part))

    def save(value, path):
        write(value, path)
        if str(path).endswith(".unfinished") and next(calls, None) is None:
            raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "save", save)
        return project.call(f"quantize --model source --out out {flags}")


def said(row, words):
    return any(words in note for note in row["notes"])


def longer(*case):
    return pytest.param(*case, marks=pytest.mark.extended)
