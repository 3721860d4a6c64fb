"""`run --runtime` and `--against`, with the manual's own runtime and with ones that misbehave."""

import json
import re
import shlex
import sys
import time
from pathlib import Path

import exports
import pytest
from command_line import values
from gguf_models import gguf_model
from packed_checkpoints import write_gptq

PAGE = Path(__file__).resolve().parents[3] / "docs/reference/runtimes.md"
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
RUN = "run --model tiny --seq-len 16 --repeats 2 --no-reload --format json"
INT4 = "int4:method=nearest:group=32"
DESCRIBED = """
import qplug

@qplug.hookimpl
def qplug_describe_runtime():
    return qplug.Runtime("compressed-tensors", ("causal-lm",), suffix=".safetensors", {})
"""
# It takes a millisecond for each token of a prompt, and for each row of a step.
SERVER = """
OPEN = []

@qplug.hookimpl
def qplug_open_model(path, workload):
    class Server(qplug.LanguageSession):
        def score(self, windows, context, original):
            assert len(original(windows[0])) == windows.shape[1] - context - 1 == 11
            return [qplug.WindowScore(index % 2, 0.25, 1.0) for index in range(len(windows) // 2 * 2)]

        def time(self, prompts, steps):
            slowdown = 2 if "float" in path.name else 1
            return slowdown * prompts.numel(), slowdown * len(prompts)

        def close(self):
            OPEN.pop()

    assert not OPEN and workload.details["batch"] == 4
    OPEN.append(path)
    return Server("a server", notes=("its own note",))
"""


def save(folder, kind="qwen2", **changes):
    gguf_model("llama", **changes).save_pretrained(folder)
    exports.tokenizer(kind).save_pretrained(folder)


@pytest.fixture
def project(project):
    save(project.folder / "tiny")
    return project


def report_of(done, status=0):
    assert done.returncode == status, done.stdout + done.stderr
    report = json.loads(done.stdout)
    rows = {(row["runtime"], row["variant"]): row for row in report["results"]}
    return rows, report.get("answer", [])


@pytest.mark.extended
def test_the_manuals_runtime_measures_the_file_that_the_answers_command_writes(project):
    pytest.importorskip("compressed_tensors")
    project.install("runtimes", "plain", EXAMPLE)
    rows, _ = report_of(project.call(f"{RUN} --runtime plain,torch --backends {INT4} --out report"))
    assert list(rows) == [("torch", "baseline"), ("torch", INT4), ("plain", "baseline"), ("plain", INT4)]
    in_torch, exported = values(rows["torch", INT4]), values(rows["plain", INT4])
    assert values(rows["plain", "baseline"])["kl"] < 1e-6 < 1e-3 < exported["kl"]
    assert exported["kl"] == pytest.approx(in_torch["kl"], rel=0.05) and "speedup" in exported

    command = shlex.split(rows["plain", INT4]["command"])
    assert project.call(" ".join(command[1:])).returncode == 0
    (kept,) = (project.folder / "report/exports").glob("*/model.safetensors")
    assert kept.read_bytes() == (project.folder / command[-1] / "model.safetensors").read_bytes()
    assert exported["disk_bytes"] == kept.stat().st_size


def test_a_server_is_timed_alone_at_each_batch_and_torch_has_no_row(project):
    project.install("runtimes", "server", DESCRIBED.format("exclusive=True, context_share=0.25") + SERVER)
    done = project.call(f"{RUN} --runtime server --backends {INT4},bsr --batch 1,4")
    rows, answer = report_of(done)
    assert list(rows) == [("server", "baseline"), ("server", INT4), ("server", "bsr")]
    assert (
        rows["server", "bsr"]["status"] == "skipped"
        and "compressed-tensors" in rows["server", "bsr"]["reason"]
    )
    figures = values(last := rows["server", INT4])
    assert last["case"] == {"batch": 4} and "its own note" in last["notes"]
    assert (figures["decode_step_ms"], figures["decode_speedup"], figures["latency_ms"]) == (4, 2, 64)
    assert figures["decode_tokens_per_s"] == figures["prompt_tokens_per_s"] == 1000
    assert (figures["kl"], figures["top1_agreement"]) == (0.25, 1)
    assert figures["perplexity"] == pytest.approx(2.718282**0.5)
    assert (answer[0]["variant"], answer[0]["runtime"]) == (INT4, "server")
    assert "--export compressed-tensors" in answer[0]["command"]


def test_a_missing_runtime_is_skipped_with_its_command_and_a_broken_one_fails_alone(project):
    project.install("runtimes", "absent", DESCRIBED.format("missing='run: get absent'"))
    project.install("runtimes", "broken", "raise RuntimeError('no good')")
    rows, _ = report_of(project.call(f"{RUN} --runtime absent,broken,torch --backends {INT4}"), status=1)
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "skipped", "skipped", "failed", "failed"]
    assert rows["absent", INT4]["reason"] == "run: get absent" and "no good" in rows["broken", INT4]["reason"]


def test_someone_elses_model_is_a_row_that_the_answer_may_name(project):
    write_gptq(gguf_model("llama"), project.folder / "theirs", bits=8)
    exports.tokenizer("qwen2").save_pretrained(project.folder / "theirs")
    rows, _ = report_of(project.call(f"{RUN} --backends float --against theirs"))
    theirs = rows["torch", "theirs"]
    assert values(theirs)["disk_bytes"] == (project.folder / "theirs/model.safetensors").stat().st_size
    assert (
        theirs["layers"]["quantized"] == 14 and "rel_error" in theirs["metrics"] and "command" not in theirs
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--against wider", "--against wider: it has another shape: intermediate_size is 256"),
        ("--against wider/model.safetensors", "it has another shape"),
        ("--against larger", "another vocabulary: vocab_size is 512"),
        ("--against respelled", "another vocabulary: token 3 is"),
        ("--against model.onnx", "it runs in onnxruntime; add that to --runtime"),
        ("--against ./absent.gguf", "--against ./absent.gguf: there is no such file"),
        ("--against model.py", "it holds no weights"),
        ("--against float", "has the name of another row"),
        ("--against ,", "--against is empty"),
        ("--runtime lama.cpp", "did you mean 'llama.cpp'?"),
        ("--runtime vllm --tasks piqa", "add torch to --runtime"),
        ("--runtime plain --model model.py:build", "the task of model.py:build is other"),
    ],
)
def test_a_wrong_call_ends_before_any_row(project, flags, message):
    project.install("runtimes", "plain", EXAMPLE)
    save(project.folder / "wider", intermediate_size=256)
    save(project.folder / "larger", vocab_size=512)
    save(project.folder / "respelled", "sentencepiece")
    (project.folder / "model.onnx").touch()
    line = f"run {flags}" if "--model" in flags else f"{RUN} {flags}"
    done = project.call(f"{line} --backends float")
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.extended
def test_a_runtime_that_crashes_or_hangs_costs_its_rows_and_leaves_no_process(project):
    opening = """
import os, subprocess, time

@qplug.hookimpl
def qplug_open_model():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    time.sleep(1)
    {}
"""
    for name, fault in (("crashing", "os.abort()"), ("hanging", "time.sleep(600)")):
        project.install("runtimes", name, DESCRIBED.format("") + opening.format(fault))
    project.write(
        "impatient.py",
        "from qplug import cli\nfrom qplug.workers import activity\n"
        "activity.LOOK_EVERY_S, activity.PATIENCE_S = 0.1, 3\ncli.main()",
    )
    line = f"{RUN} --runtime crashing,hanging --backends {INT4}"
    rows, _ = report_of(project.run(line, [sys.executable, "impatient.py"]), status=1)
    assert [row["status"] for row in rows.values()] == ["failed", "skipped", "failed", "skipped"]
    assert "SIGABRT while loading the model into crashing" in rows["crashing", "baseline"]["reason"]
    assert "it hung while loading the model into hanging" in rows["hanging", "baseline"]["reason"]
    deadline = time.monotonic() + 5
    while project.processes() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not project.processes()
