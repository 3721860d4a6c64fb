"""`qplug quantize` has other devices round experts, and writes what one device would."""

import re
import signal
import time

import pytest
import torch
from command_line import Project, rows
from dask_cluster import Cluster, wait_until
from expert_models import todays_model
from in_process import InProcessPool
from quantize_command import SAMPLED, files, fp8_mixture, longer, mixture, quantize, said, stop_at

from qplug.checkpoint.work_folder import parts_in, work_folder
from qplug.compress import batching
from qplug.run.devices import DeviceFacts
from qplug.workers import activity
from qplug.workers.events import Failure

THREE = "--devices cpu:0,cpu:1,cpu:2"
INT4 = f"--backend int4 {SAMPLED}"
NOISY_BACKEND = """
    import torch, qplug

    @qplug.hookimpl
    def qplug_quantize_layer(layer):
        layer.weight.add_(torch.randn_like(layer.weight))
        return layer

    @qplug.hookimpl
    def qplug_load_layer(layer, tensors):
        layer.load_state_dict(tensors, assign=True)
        return layer
"""


@pytest.fixture
def small_batches(monkeypatch):
    """Two experts to a batch, or one where they have a drift."""
    monkeypatch.setattr(batching, "_MAX_CPU_BYTES", 3 * 2**19)


def eight_experts(folder):
    mixture(folder, num_experts=8, num_hidden_layers=2)


def biased_experts(folder):
    todays_model("GptOss", num_local_experts=8).save_pretrained(folder)


def elsewhere(row):
    return sum(
        int(found[1]) for note in row["notes"] if (found := re.match(r"other devices rounded (\d+)", note))
    )


def assert_same(project, alone, row):
    assert files(project.folder / "out") == files(project.folder / "alone")
    assert (row["layers"], row["warnings"]) == (alone["layers"], alone["warnings"])
    assert row["metrics"].get("kl") == alone["metrics"].get("kl")


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (eight_experts, INT4),
        longer(eight_experts, f"--backend q4_k:method=gptq {SAMPLED} --export gguf"),
        longer(eight_experts, f"--backend dense {SAMPLED}"),
        longer(eight_experts, f"--recipe mix.toml {SAMPLED}"),
        longer(biased_experts, f"--backend nvfp4 {SAMPLED}"),
        longer(biased_experts, "--backend int3:method=nearest"),
        longer(fp8_mixture, INT4),
    ],
)
def test_several_devices_write_what_one_does(project, small_batches, make, flags):
    make(project.folder / "source")
    lines = (
        '"*" = "int4"',
        '"*experts.[25].*" = "int3:method=gptq"',
        '"*experts.7.*" = "int6:method=nearest"',
    )
    project.write("mix.toml", "\n".join(["version = 1", "[layers]", *lines]))
    alone, row = quantize(project, flags, "alone"), quantize(project, f"{flags} {THREE}")
    assert elsewhere(row)
    assert_same(project, alone, row)


@pytest.mark.parametrize("lost", [("cpu:1",), ("cpu:1", "cpu:2")])
@pytest.mark.extended
def test_a_lost_device_costs_only_time(project, small_batches, monkeypatch, lost):
    eight_experts(project.folder / "source")
    alone, rewrite = quantize(project, INT4, "alone"), InProcessPool.rewrite

    def failing(pool, *arguments):
        return Failure("the card fell out") if pool.device in lost else rewrite(pool, *arguments)

    monkeypatch.setattr(InProcessPool, "rewrite", failing)
    done = project.call(f"quantize --model source --out out --format json {INT4} {THREE}")
    (row,) = rows(done.stdout).values()
    assert [done.stderr.count(f"went on without {each}: the card fell out") for each in lost] == [1] * len(
        lost
    )
    assert bool(elsewhere(row)) == (len(lost) == 1)
    assert_same(project, alone, row)


@pytest.mark.extended
def test_an_interrupted_run_goes_on_with_any_devices(project, small_batches):
    eight_experts(project.folder / "source")
    alone = quantize(project, INT4, "alone")
    assert stop_at(1, project, f"{INT4} {THREE}").returncode == 130
    row = quantize(project, f"{INT4} --devices cpu:0,cpu:1")
    assert said(row, "resumed an earlier run")
    assert elsewhere(row)
    assert_same(project, alone, row)


@pytest.mark.extended
def test_a_backend_that_draws_random_numbers_stays_on_one_device(project, small_batches):
    project.install("backends", "noisy", NOISY_BACKEND)
    eight_experts(project.folder / "source")
    alone, row = quantize(project, "--backend noisy", "alone"), quantize(project, f"--backend noisy {THREE}")
    assert said(row, "draws random numbers")
    assert not elsewhere(row)
    assert_same(project, alone, row)


def test_a_device_of_another_kind_is_a_wrong_call(project, monkeypatch):
    run = InProcessPool.run

    def on_card(pool, name, job, listen):
        if pool.device == "cpu:1":
            return listen(
                DeviceFacts({"device": "another card", "torch": torch.__version__}, ("1",), True, 2)
            )
        return run(pool, name, job, listen)

    monkeypatch.setattr(InProcessPool, "run", on_card)
    done = project.call(f"quantize --model source --out out {INT4} --devices cpu:0,cpu:1")
    assert done.returncode == 2
    assert "cpu:1: it has another card" in done.stderr
    assert "would round otherwise" in done.stderr


def test_a_helper_has_not_hung_for_having_waited(monkeypatch):
    watch = activity.Activity(1)
    later = time.monotonic() + 2 * activity.PATIENCE_S
    monkeypatch.setattr(activity.time, "monotonic", lambda: later)
    monkeypatch.setattr(watch, "_total_busy_s", lambda: 0.0)
    watch.begin()
    assert not watch.has_stopped(watched=True)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """A project whose experts fill several batches as they are, and what one process writes of it."""
    project = Project(tmp_path_factory.mktemp("project"))
    mixture(project.folder / "source", num_experts=96, num_hidden_layers=3)
    done = project.run(f"quantize --model source --out alone {INT4}")
    assert done.returncode == 0, done.stderr
    return project


def ended(project, runner, out):
    output, errors = runner.communicate()
    assert runner.returncode == 0, output + errors
    assert files(project.folder / out) == files(project.folder / "alone")
    wait_until(lambda: not project.processes() and not project.scratch_folders())
    (row,) = rows(output).values()
    return row, errors


def started(project, out, flags):
    """Give the command once it has finished a block."""
    runner = project.start(f"quantize --model source --out {out} --format json {INT4} {flags}")
    wait_until(lambda: parts_in(work_folder(project.folder / out)) or runner.poll() is not None)
    return runner


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_a_kill_leaves_no_helper_behind_and_the_same_command_goes_on(many):
    runner = started(many, "killed", "--devices cpu:0,cpu:1")
    runner.send_signal(signal.SIGKILL)
    runner.communicate()
    wait_until(lambda: not many.processes() and not many.scratch_folders())
    row, _ = ended(many, started(many, "killed", "--devices cpu:0,cpu:1"), "killed")
    assert said(row, "resumed an earlier run")
    assert elsewhere(row)


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_a_cluster_rounds_experts_and_may_lose_a_worker(many, tmp_path):
    pytest.importorskip("distributed")
    with Cluster(tmp_path) as cluster:
        cluster.add_workers("a", "b")
        runner = started(many, "clustered", f"--cluster {cluster.address}")
        cluster.started["a"].kill()
        row, errors = ended(many, runner, "clustered")
        wait_until(lambda: not cluster.leftovers())
    assert "went on without worker a" in errors
    assert "worker b:" not in errors
    assert elsewhere(row)
