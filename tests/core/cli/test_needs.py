"""`qplug quantize` foresees the disk and the memory that it needs, and refuses before any work."""

import re

import pytest
import torch
from expert_models import todays_model
from quantize_command import (
    longer,
    mixture,
    quantize,
    text_model,
)
from safetensors.torch import load_file

import qplug
from qplug.checkpoint.work_folder import parts_in, work_folder
from qplug.compress import disk_store, memory
from qplug.measure import room
from qplug.measure.metrics import size
from qplug.run import needs, quantizing
from qplug_export.compressed_tensors import folder


def refusal(project, monkeypatch, flags, **free):
    """Give the error of a command that finds so many bytes of `disk` or `memory`, and must do no work."""
    if "disk" in free:
        monkeypatch.setattr(needs, "free_disk", lambda folder: free["disk"])
    else:
        for module in (needs, room):
            monkeypatch.setattr(module, "free_memory", lambda device=None: free["memory"])
    monkeypatch.setattr(quantizing, "compress", None)
    monkeypatch.setattr(quantizing, "_write", None)
    before = set(project.folder.iterdir())
    done = project.call(f"quantize --model source --out new/out {flags}")
    assert done.returncode == 2, done.stdout + done.stderr
    assert set(project.folder.iterdir()) == before
    return done.stderr


@pytest.mark.parametrize(
    ("kind", "flags", "free", "words"),
    [
        ("llama", "--backend int4", {"disk": 20_000}, "kB of disk"),
        ("llama", "--backend int4", {"memory": 20_000}, "kB of memory"),
        longer("llama", "--backend float --export compressed-tensors", {"disk": 20_000}, "kB of disk"),
        longer("llama", "--backend int4:recover=2", {"memory": 100_000}, "training the block"),
        longer("bert", "--backend float --export onnx", {"memory": 20_000}, "holds the whole export"),
        longer("bert", "--backend coreml", {"memory": 20_000}, "holds the whole model"),
    ],
)
def test_too_little_room_is_refused_with_the_amounts_before_any_work(
    project, monkeypatch, kind, flags, free, words
):
    for package in {"onnx": ["onnxscript"], "coreml": ["coremltools"]}.get(flags.split()[-1], []):
        pytest.importorskip(package)
    text_model(kind)(project.folder / "source")
    error = refusal(project, monkeypatch, flags, **free)
    assert words in error
    assert size(*free.values()) in error


@pytest.mark.extended
def test_an_onnx_export_with_external_data_need_not_fit_in_memory(project, monkeypatch):
    pytest.importorskip("onnxscript")
    text_model("bert")(project.folder / "source")
    for module in ("description", "writing"):
        monkeypatch.setattr(f"qplug_onnx.{module}.MAX_INLINE_BYTES", 0)
    for module in (needs, room):
        monkeypatch.setattr(module, "free_memory", lambda device=None: 20_000)
    quantize(project, "--backend float --export onnx")
    assert (project.folder / "out" / "onnx" / "model.onnx_data").stat().st_size > 20_000


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["int4:method=nearest", "float"])
def test_the_disk_that_compressed_tensors_asks_for_is_near_what_it_takes(
    project, all_in_files, monkeypatch, backend
):
    mixture(project.folder / "source", hidden_size=256, moe_intermediate_size=256, num_experts=8)
    flags, write, on_disk = (
        f"--backend {backend} --export compressed-tensors",
        folder.save_torch_state_dict,
        [],
    )

    def measured(tensors, place, **options):
        write(tensors, place, **options)
        matrices = [each for name, each in tensors.items() if ".experts." in name and each.ndim > 1]
        assert sum(map(memory.is_in_memory, matrices)) <= 1
        copies = [each for name, each in tensors.items() if ".experts." in name or "weight_" in name]
        written = [*place.glob("*.safetensors"), *parts_in(work_folder(project.folder / "out"))]
        on_disk.append(sum(each.nbytes for each in copies) + sum(each.stat().st_size for each in written))

    monkeypatch.setattr(folder, "save_torch_state_dict", measured)
    quantize(project, flags)
    # Stacks that lie on the disk would count as room, since they are freed.
    monkeypatch.setattr(disk_store, "HELD_BYTES", 2**30)
    error = refusal(project, monkeypatch, flags, disk=1000)
    result, copies = re.search(r"a result of (\S+) MB and (\S+) MB of copies", error).groups()
    assert 1e6 * (float(result) + float(copies)) == pytest.approx(on_disk[0], rel=0.1)


@pytest.mark.parametrize(
    "variant", ["int4:method=nearest", longer("dense:smooth=false"), longer("q6_k:method=nearest")]
)
def test_the_disk_that_is_asked_for_is_near_what_the_result_takes(tmp_path, variant):
    model = todays_model("Qwen3Moe", hidden_size=256, moe_intermediate_size=256)
    foreseen = sum(needs._result_bytes(model, variant, qplug.Context(torch.device("cpu"), torch.float32)))
    qplug.quantize(model, variant)
    qplug.save(model, tmp_path / "out")
    stored = sum(each.nbytes for each in load_file(tmp_path / "out" / "model.safetensors").values())
    assert foreseen == pytest.approx(stored, rel=0.05)
