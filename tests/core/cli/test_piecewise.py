"""`qplug quantize` keeps a model's weights in files, and resumes an interrupted run to the same bytes."""

import filecmp
import multiprocessing
import os
import random
import signal
import time

import pytest
import torch
import transformers
from command_line import rows, values
from expert_models import todays_model
from packed_checkpoints import change_tensors
from pretrained_folders import character_tokenizer, saved, tiny_transformer
from quantize_command import (
    SAMPLED,
    denoiser,
    files,
    fp8_mixture,
    longer,
    mixture,
    mxfp4_mixture,
    quantize,
    said,
    stop_at,
    text_model,
)

import qplug
from qplug.checkpoint.work_folder import parts_in, work_folder
from qplug.compress import disk_store, memory, replace
from qplug.compress.calibration import placement
from qplug.inputs.text import PASSAGE, text_workload
from qplug.registry import MODELS, plugin_names
from qplug.run import piecewise, quantizing
from qplug.run.jobs import ModelSpec
from qplug.variants.recipe import read_recipe


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (mixture, f"--backend int4 {SAMPLED}"),
        (text_model("bert"), "--backend int4:method=nearest:embeddings=true"),
        longer(mixture, f"--backend int4 {SAMPLED} --export compressed-tensors"),
        longer(mixture, f"--backend int4 {SAMPLED} --export gguf"),
        longer(mixture, f"--backend dense:embeddings=true {SAMPLED} --dtype float32"),
        longer(fp8_mixture, f"--backend int4 {SAMPLED}"),
        longer(mxfp4_mixture, f"--backend int3 {SAMPLED}"),
        longer(text_model("gpt2"), f"--backend spqr {SAMPLED}"),
        longer(text_model("llama"), "--backend bnb:kind=nf4"),
        longer(text_model("albert"), "--backend fp8"),
        longer(denoiser, "--backend sparse --dtype bfloat16"),
    ],
)
def test_in_files_and_after_an_interruption_the_result_is_the_one_made_in_memory(
    project, request, make, flags
):
    make(project.folder / "source")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantizing, "_needs_whole_model", lambda job: "the test says so")
        whole = quantize(project, flags, "whole")
    assert said(whole, "loaded whole")
    request.getfixturevalue("all_in_files")
    unbroken = quantize(project, flags, "unbroken")
    assert files(project.folder / "unbroken") == files(project.folder / "whole")

    stopped = stop_at(1, project, flags)
    assert stopped.returncode == 130
    assert "give the same command to go on" in stopped.stderr
    assert not (project.folder / "out").exists()
    resumed = quantize(project, flags)
    assert said(resumed, "resumed an earlier run")
    assert files(project.folder / "out") == files(project.folder / "whole")
    assert values(resumed).get("kl") == values(unbroken).get("kl")
    assert resumed["warnings"] == whole["warnings"]
    assert set(resumed["notes"]) >= set(whole["notes"][:-2])
    assert values(resumed)["weight_bytes"] == values(whole)["weight_bytes"]


@pytest.mark.parametrize(
    ("make", "flags"),
    [(mixture, "--backend int4"), longer(fp8_mixture, "--backend int4"), longer(denoiser, "--backend dense")],
)
def test_no_matrix_is_in_memory_before_or_after(project, all_in_files, monkeypatch, make, flags):
    make(project.folder / "source")
    compress, held = quantizing.compress, []

    def watched(model, *args, **kwargs):
        def in_memory():
            return [
                name
                for name, each in model.state_dict().items()
                if each.ndim > 1 and memory.is_in_memory(each)
            ]

        held.extend(in_memory())
        result = compress(model, *args, **kwargs)
        held.extend(in_memory())
        assert not any(layer._cache.runner for layer in memory.with_spare_runners(model))
        return result

    monkeypatch.setattr(quantizing, "compress", watched)
    quantize(project, f"{flags} --dtype float16 {SAMPLED * (make is not denoiser)}")
    assert not held


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_from_its_files_is_what_the_python_call_makes_in_memory(project, all_in_files, shared_data):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", shared_data / "wikitext-calibration.txt"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model.save_pretrained(project.folder / "source")
    tokenizer.save_pretrained(project.folder / "source")
    quantize(project, f"--backend int4 --calibration {text} --calibration-samples 8 --seq-len 256")

    memory.release_mapped_files(model)
    settings = qplug.Settings(calibration=str(text), calibration_samples=8, seq_len=256)
    qplug.quantize(model, "int4", text_workload(model, tokenizer, settings).calibration)
    qplug.save(model, project.folder / "whole")
    whole, streamed = (project.folder / each / "model.safetensors" for each in ("whole", "out"))
    assert filecmp.cmp(whole, streamed, shallow=False)


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["float", "int4:method=nearest", "dense:smooth=false:rotate=false"])
def test_external_data_for_onnx_is_written_from_files_and_is_the_same(project, request, monkeypatch, backend):
    pytest.importorskip("onnxscript")
    from qplug_onnx import writing

    saved(project.folder / "source", tiny_transformer("bert").bfloat16(), character_tokenizer())
    flags, save, stores, held = f"--backend {backend} --export onnx", writing.ir.save, [], []

    def watched(traced, *args, **kwargs):
        arrays = (value.const_value.numpy() for value in traced.graph.initializers.values())
        # Positions are int64, and no weights.
        matrices = {each.ctypes.data for each in arrays if each.ndim > 1 and each.dtype != "int64"}
        held.append(len(matrices - {each.data_ptr() for each in stores[-1]._files}))
        save(traced, *args, **kwargs)

    def store_in(place):
        stores.append(disk_store.DiskStore(place))
        return stores[-1]

    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(writing.ir, "save", watched)
    monkeypatch.setattr(qplug, "DiskStore", store_in)
    quantize(project, flags, "whole")
    request.getfixturevalue("all_in_files")
    quantize(project, flags)
    assert held[0] > 10
    assert held[1] == 0
    assert files(project.folder / "out" / "onnx") == files(project.folder / "whole" / "onnx")


def test_finished_layers_are_not_rounded_again_and_an_earlier_save_stays_whole(project, monkeypatch):
    text_model("llama")(project.folder / "source")
    quantize(project, "--backend float")
    earlier, flags = files(project.folder / "out"), f"--backend int4 {SAMPLED}"
    full = stop_at(1, project, flags, RuntimeError("file write failed"))
    assert full.returncode == 1
    assert "make room" in full.stdout
    assert files(project.folder / "out") == earlier

    ask, asked = replace._ask_backend, []
    monkeypatch.setattr(
        replace, "_ask_backend", lambda site, *rest: asked.append(site.name) or ask(site, *rest)
    )
    assert said(quantize(project, flags), "after 7 of 14 layers")
    assert len(asked) == 7
    assert all(".layers.1." in name for name in asked)


@pytest.mark.parametrize(
    "change", ["weights", longer("calibration data"), longer("options"), longer("damage")]
)
def test_what_an_earlier_run_made_of_something_else_is_not_used(project, change):
    source = project.folder / "source"
    text_model("llama")(source)
    project.write("text.txt", PASSAGE)
    flags = f"--backend int4 --calibration text.txt {SAMPLED}"
    stop_at(1, project, flags)
    if change == "weights":
        change_tensors(source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][3, 3].add_(1))
    elif change == "calibration data":
        project.write("text.txt", PASSAGE.upper())
    elif change == "options":
        flags = flags.replace("int4", "int4:zero_point=true")
    else:
        (part,) = parts_in(work_folder(project.folder / "out"))
        next(iter(disk_store.load_mapped(part)["layers"].values()))["tensors"]["codes"].zero_()
    row = quantize(project, flags)
    assert not said(row, "resumed")
    assert said(row, f"started afresh, since an earlier run had other {change}") == (change != "damage")
    quantize(project, flags, "fresh")
    assert files(project.folder / "out") == files(project.folder / "fresh")


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_no_byte(project):
    mixture(project.folder / "source")
    flags, out, moments = f"--backend int4 {SAMPLED}", project.folder / "out", random.Random(0)
    threads, resumed = torch.get_num_threads(), 0
    # A fork cannot use its parent's team of threads.
    torch.set_num_threads(1)
    try:
        quantize(project, flags, "unbroken")
        began = time.perf_counter()
        quantize(project, flags, "unbroken")
        seconds = time.perf_counter() - began
        for index in range(20):
            out = project.folder / f"out{index}"
            run = multiprocessing.get_context("fork").Process(
                target=quantize, args=(project, flags, out.name)
            )
            run.start()
            time.sleep(moments.uniform(0, 1.5 * seconds))
            os.kill(run.pid, signal.SIGKILL)
            run.join()
            assert not out.exists() or files(out) == files(project.folder / "unbroken")
            resumed += said(quantize(project, flags, out.name), "resumed")
            assert files(out) == files(project.folder / "unbroken")
    finally:
        torch.set_num_threads(threads)
    print(f"{resumed} of the 20 went on from finished blocks")


@pytest.mark.extended
def test_a_search_for_a_size_gives_the_same_model_block_by_block(project, request, monkeypatch):
    mixture(project.folder / "source")
    command = f"tune --model source --max-size 150kB --backends int2,int4,int6 {SAMPLED} --format json --out"
    whole = project.call(f"{command} whole")
    request.getfixturevalue("all_in_files")
    recompute, blocks = placement.checkpoint, []
    monkeypatch.setattr(
        placement, "checkpoint", lambda *args, **kwargs: blocks.append(1) or recompute(*args, **kwargs)
    )
    in_files = project.call(f"{command} in-files")
    assert (whole.returncode, in_files.returncode) == (0, 0), whole.stderr + in_files.stderr + in_files.stdout
    assert blocks
    assert len(set(read_recipe(project.folder / "whole" / "recipe.toml").variants)) > 1
    for name in ("recipe.toml", "model.safetensors", "qplug.json"):
        assert (project.folder / "in-files" / name).read_bytes() == (
            project.folder / "whole" / name
        ).read_bytes()
    assert (
        values(rows(in_files.stdout)["tuned"])["rel_error"]
        == values(rows(whole.stdout)["tuned"])["rel_error"]
    )


def test_a_backend_may_work_in_place_on_weights_that_are_mapped_read_only(project, all_in_files):
    source = """
        import qplug

        @qplug.hookimpl
        def qplug_quantize_layer(layer):
            layer.weight.round_()
            layer.bias.zero_()
            return layer
    """
    project.install("backends", "whole", source)
    todays_model("Llama4Text", attention_bias=True).save_pretrained(project.folder / "source")
    before = files(project.folder / "source")
    assert quantize(project, "--backend whole:include=*self_attn*")["layers"]["quantized"] == 8
    assert files(project.folder / "source") == before


@pytest.mark.parametrize("make", [text_model("llama"), longer(fp8_mixture)])
def test_a_model_that_is_too_large_for_the_gpu_is_built_on_the_host(tmp_path, monkeypatch, make):
    make(tmp_path / "source")
    spec = ModelSpec(
        str(tmp_path / "source"), "cpu", "auto", qplug.Settings(timed=False), tuple(plugin_names(MODELS))
    )
    monkeypatch.setattr(piecewise, "choose_device", lambda name: torch.device("cuda", 0))
    for free, is_lent in ((10**9, False), (10**4, True)):
        monkeypatch.setattr(
            piecewise, "free_memory", lambda device=None, free=free: free if device else 10**9
        )
        with piecewise.working_in(tmp_path / "work", spec) as work:
            work.build(spec, lambda event: None)
        assert (
            (work.lent_to is not None)
            == is_lent
            == any("too large for cuda:0" in each for each in work.notes)
        )


@pytest.mark.parametrize(
    "placing",
    [
        pytest.param("--device cuda", marks=pytest.mark.gpu),
        pytest.param("--device cuda --offload", marks=pytest.mark.gpu),
        longer("--device cpu --offload"),
    ],
)
def test_blocks_on_another_device_give_the_same_bytes_and_go_on(project, request, monkeypatch, placing):
    mixture(project.folder / "source")
    if "cpu" in placing:
        # torch copies tensors to a CPU of another number.
        monkeypatch.setattr(quantizing, "choose_device", lambda name: torch.device("cpu", 1))
    else:
        monkeypatch.setattr("in_process.HIDES_GPU", False)
    flags = f"--backend int4:embeddings=true {SAMPLED} {placing}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantizing, "_needs_whole_model", lambda job: "the test says so")
        quantize(project, flags, "whole")
    if "offload" in placing:
        request.getfixturevalue("all_in_files")
    assert stop_at(2, project, flags).returncode == 130
    row = quantize(project, flags)
    assert said(row, "resumed an earlier run")
    assert values(row)["kl"] > 0
    assert files(project.folder / "out") == files(project.folder / "whole")
