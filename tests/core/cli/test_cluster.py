"""`--cluster`, against a real scheduler and real workers."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import fragile_model
import pytest
import torch
from command_line import COPYING_BACKEND, MODEL, Project, rows, values
from dask_cluster import Cluster, wait_until

import qplug
from qplug.checkpoint.folder import TUNING_JOURNAL
from qplug.variants.recipe import read_recipe

distributed = pytest.importorskip("distributed")
pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("cluster")]

DENSE = "dense:smooth=false:kernel=reference"
# Says which worker has it, by that one's folder, and then waits for the test's permission.
HELD_BACKEND = """
    import copy, pathlib, time, qplug

    @qplug.hookimpl
    def qplug_quantize_layer(layer):
        pathlib.Path("holding").touch()
        while not pathlib.Path("release").exists():
            time.sleep(0.05)
        return copy.deepcopy(layer)
"""
MODEL_WITH_NEIGHBOURS = """
    import pathlib, torch, qplug
    from parts.net import net

    def build(settings):
        batch = torch.tensor([float(word) for word in pathlib.Path(settings.calibration).read_text().split()])
        calibration = lambda: qplug.Calibration([batch.view(-1, 64)], settings.calibration)
        return qplug.Workload(net(), (torch.randn(16, 64),), calibration=calibration)
"""
NET = """
    from torch import nn
    from widths import HIDDEN

    def net():
        return nn.Sequential(nn.Linear(64, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, 32))
"""
EXPORTING_BACKEND = """
    import qplug

    @qplug.hookimpl
    def qplug_export_model(destination):
        (destination / "product").write_text("new")
        return qplug.Export(str(destination), "another runtime")
"""
PICTURE_METRIC = """
    import pathlib, qplug

    @qplug.hookimpl
    def qplug_measure(variant, settings):
        if settings.out:
            pathlib.Path(settings.out, "images").mkdir(parents=True, exist_ok=True)
            pathlib.Path(settings.out, "images", variant[:5] + ".png").write_text(variant)
"""


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    """A project and a cluster of two workers, for the tests that harm neither."""
    project = Project(tmp_path_factory.mktemp("project"))
    project.install("backends", "raises", COPYING_BACKEND.replace("return copy", "1 / 0; return copy"))
    project.install("backends", "held", HELD_BACKEND)
    project.install("backends", "exports", EXPORTING_BACKEND)
    project.install("metrics", "picture", PICTURE_METRIC)
    with Cluster(tmp_path_factory.mktemp("cluster"), project.site) as cluster:
        cluster.add_workers("a", "b")
        yield project, cluster


@pytest.fixture
def cluster(project, tmp_path_factory):
    project.install("backends", "held", HELD_BACKEND)
    with Cluster(tmp_path_factory.mktemp("cluster"), project.site) as cluster:
        yield cluster


def start_held(project, cluster, backends="held"):
    line = f"run --model {MODEL} --backends {backends} --repeats 1 --no-reload --format json --out out"
    return project.start(f"{line} --cluster {cluster.address}")


def holder(cluster, runner):
    """The name of the next worker to start on the backend `held`."""

    def marks():
        assert runner.poll() is None, runner.communicate()
        return list(cluster.folder.glob("*/holding"))

    (mark,) = wait_until(marks)
    mark.unlink()
    return mark.parent.name


def finished(project, cluster, runner):
    """The report and standard error, once nothing is left of the command."""
    output, errors = runner.communicate()
    assert "Traceback" not in errors, errors
    assert (project.folder / "out/report.json").read_text() == output
    wait_until(lambda: not cluster.leftovers() and not project.processes())
    return json.loads(output), errors


def statuses(report):
    return {row["variant"]: row["status"] for row in report["results"]}


@pytest.mark.extended
def test_a_cluster_gives_what_a_local_run_gives(lasting):
    project, cluster = lasting
    (project.folder / "parts").mkdir()
    project.write("split.py", MODEL_WITH_NEIGHBOURS)
    project.write("parts/net.py", NET)
    project.write("widths.py", "HIDDEN = 128")
    project.write("numbers.txt", " ".join(map(str, torch.randn(512 * 64).tolist())))
    project.write("mix.toml", f'version = 1\n[layers]\n"0" = "{DENSE}"')
    line = (
        "run --model split.py:build --calibration numbers.txt --recipe mix.toml "
        "--backends dense:smooth=true,raises,exports --repeats 2 --format json"
    )
    product = project.folder / "there/exports/exports"
    product.mkdir(parents=True)
    (product / "stale").touch()
    local = project.call(f"{line} --out here")
    remote = project.run(f"{line} --out there --cluster {cluster.address}")

    def untimed(text):
        report = json.loads(text)
        for row in report["results"]:
            figures = values(row)
            row["metrics"] = [list(figures), *map(figures.get, ("weight_bytes", "disk_bytes", "rel_error"))]
            row["warnings"] = [
                each for each in row["warnings"] if "slower" not in each and "noisy" not in each
            ]
        return report["workload"], report["results"]

    assert (remote.returncode, local.returncode) == (1, 1), remote.stderr
    assert untimed(remote.stdout) == untimed(local.stdout)
    assert list(statuses(json.loads(remote.stdout)).values()) == ["ok", "ok", "failed", "ok", "ok"]
    assert "calibrated on numbers.txt" in rows(remote.stdout)["dense:smooth=true"]["notes"]
    assert "ZeroDivisionError" in (project.folder / "there/raises.log").read_text()
    assert (project.folder / "there/images/mix.t.png").read_text() == "mix.toml"
    assert {path.name: path.read_text() for path in product.iterdir()} == {"product": "new"}
    wait_until(lambda: not cluster.leftovers())


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_workers_that_lack_a_model_folder_are_named(lasting):
    project, cluster = lasting
    (project.folder / "weights").mkdir()
    # One absolute path that leads each process to another place, as on machines that share no disk.
    done = project.run(f"run --model /proc/self/cwd/weights --backends raises --cluster {cluster.address}")
    assert done.returncode == 2
    assert "qplug: worker a, worker b: it lacks /proc/self/cwd/weights" in done.stderr


@pytest.mark.extended
def test_a_grid_runs_on_a_cluster(lasting):
    project, cluster = lasting
    line = f"bench linear --backends {DENSE},raises --shapes 64x64 --m 1,2 --repeats 2 --format json"
    done = project.run(f"{line} --cluster {cluster.address}")
    found = [(row["case"]["m"], row["variant"], row["status"]) for row in json.loads(done.stdout)["results"]]
    expected = [("baseline", "ok"), (DENSE, "ok"), ("raises", "failed")]
    assert found == [(m, *row) for m in (1, 2) for row in expected]
    assert done.returncode == 1


@pytest.mark.extended
def test_a_search_uses_the_surveys_of_both_workers_and_its_model_comes_back(lasting):
    project, cluster = lasting
    project.write("fragile.py", Path(fragile_model.__file__).read_text())
    done = project.run(
        f"tune --model fragile.py:build --backends {DENSE},{DENSE}:min_k=128 --objective size "
        f"--max-error 0.01 --repeats 2 --format json --out tuned --cluster {cluster.address}"
    )
    out = project.folder / "tuned"
    assert done.returncode == 0, done.stderr
    assert "resuming after 7 finished steps" in done.stderr
    assert list(rows(done.stdout)) == ["baseline", DENSE, f"{DENSE}:min_k=128", "tuned"]
    assert read_recipe(out / "recipe.toml").layers[fragile_model.FRAGILE] == "baseline"
    assert not (out / TUNING_JOURNAL).exists()
    _, inputs = fragile_model.build()
    torch.manual_seed(0)
    original, _ = fragile_model.build()
    qplug.quantize(original, out / "recipe.toml")
    assert torch.equal(qplug.load(out, model=fragile_model.Fragile())(*inputs), original(*inputs))


@pytest.mark.extended
def test_ctrl_c_cancels_the_running_row_and_keeps_the_finished_ones(lasting):
    project, cluster = lasting
    runner = start_held(project, cluster, f"held,{DENSE}")
    holder(cluster, runner)
    # The second row is finished while the first is not, so they do run side by side.
    wait_until(lambda: DENSE in rows((project.folder / "out/report.json").read_text()))
    with distributed.Client(cluster.address, set_as_default=False) as other:
        free = other.run(lambda dask_worker: dask_worker.state.available_resources["CPU"])
    assert sorted(free.values()) == [0, 1]
    runner.send_signal(signal.SIGINT)
    report, _ = finished(project, cluster, runner)
    assert (runner.returncode, statuses(report)) == (130, {"baseline": "ok", DENSE: "ok"})
    assert report["warnings"][-1].startswith("interrupted")
    assert all(process.poll() is None for process in cluster.started.values())


@pytest.mark.extended
def test_a_lost_workers_row_runs_once_more_elsewhere(project, cluster):
    cluster.add_workers("a", "b")
    runner = start_held(project, cluster)
    first = holder(cluster, runner)
    cluster.started[first].kill()
    second = holder(cluster, runner)
    (cluster.folder / second / "release").touch()
    report, _ = finished(project, cluster, runner)
    assert (runner.returncode, statuses(report)) == (0, {"baseline": "ok", "held": "ok"})
    assert f"worker {first} was lost, so held went to worker {second}" in report["warnings"]


@pytest.mark.extended
def test_a_lost_scheduler_fails_the_rows_that_remain(project, cluster):
    cluster.add_workers("a")
    runner = start_held(project, cluster, f"held,{DENSE}")
    holder(cluster, runner)
    cluster.started["scheduler"].kill()
    report, _ = finished(project, cluster, runner)
    assert (runner.returncode, statuses(report)) == (1, {"baseline": "ok", "held": "failed", DENSE: "failed"})
    assert all("the connection to the scheduler was lost" in row["reason"] for row in report["results"][1:])


@pytest.mark.extended
def test_unfit_workers_are_named_before_any_work(project, tmp_path_factory):
    project.install("backends", "mine", COPYING_BACKEND)
    older = tmp_path_factory.mktemp("older") / "qplug_quant-0.0.1.dist-info"
    older.mkdir()
    (older / "METADATA").write_text("Metadata-Version: 2.1\nName: qplug-quant\nVersion: 0.0.1\n")
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        line = f"run --model {MODEL} --backends mine --out out --cluster {cluster.address}"
        empty = project.run(line)
        cluster.add_workers("idle", resources=None)
        cluster.add_workers("old", sites=[older.parent])
        cluster.add_workers("plain")
        done = project.run(line)
    assert (empty.returncode, len(empty.stderr.splitlines())) == (2, 1)
    assert "no workers" in empty.stderr
    idle, old, plain = done.stderr.splitlines()
    assert idle.startswith("left out worker idle: it offers no device")
    assert old.startswith("left out worker old: it has qplug 0.0.1")
    assert plain.startswith("qplug: worker plain: it lacks the backend 'mine'")
    assert done.returncode == 2
    assert not (project.folder / "out").exists()


@pytest.mark.extended
def test_a_worker_that_cannot_get_at_the_model_is_left_out(project, cluster, tmp_path_factory):
    library = tmp_path_factory.mktemp("library")
    (library / "rare_library.py").touch()
    project.write("model.py", "import rare_library\n" + (project.folder / "model.py").read_text())
    cluster.add_workers("a")
    cluster.add_workers("b", sites=[library])
    done = project.run(f"run --model {MODEL} --backends {DENSE} --repeats 1 --cluster {cluster.address}")
    assert done.returncode == 0
    *_, named, baseline, variant = done.stderr.splitlines()
    assert named.startswith("left out worker a: model.py, line 1: ModuleNotFoundError")
    assert (baseline, variant) == ("baseline: ok", f"{DENSE}: ok")


@pytest.mark.extended
@pytest.mark.parametrize("listens", [True, False], ids=["silent", "closed"])
def test_an_address_that_does_not_answer_gets_one_line(project, listens):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        if listens:
            own.listen()
        address = f"tcp://127.0.0.1:{own.getsockname()[1]}"
        done = project.run(f"run --cluster {address}")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert line.startswith(f"qplug: --cluster: no Dask scheduler answers at {address}")


@pytest.mark.extended
def test_the_tls_settings_of_dask_are_honoured(project, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("tls")
    certificate, key = str(folder / "cert.pem"), str(folder / "key.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    settings = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": certificate}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        settings |= {f"TLS__{role}__CERT": certificate, f"TLS__{role}__KEY": key}
    settings = {f"DASK_DISTRIBUTED__COMM__{name}": value for name, value in settings.items()}
    with Cluster(tmp_path_factory.mktemp("cluster"), environment=settings) as cluster:
        cluster.add_workers("a")
        line = f"bench linear --backends {DENSE} --shapes 64x64 --m 1 --repeats 1 --cluster {cluster.address}"
        refused = project.run(line)
        monkeypatch.setattr(os, "environ", os.environ | settings)
        done = project.run(line)
    assert cluster.address.startswith("tls://127.0.0.1:")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1), refused.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_a_cluster_worker_runs_a_row_on_its_gpu(project, cluster):
    cluster.add_workers("gpu", resources="GPU=1")
    variant = "float:dtype=bfloat16"
    # The command itself sees no GPU: `Project` hides them.
    line = f"run --model {MODEL} --backends {variant} --dtype float32 --repeats 2 --no-reload --format json"
    done = project.run(f"{line} --cluster {cluster.address}")
    assert done.returncode == 0, done.stderr + done.stdout
    assert json.loads(done.stdout)["environment"]["device"] == torch.cuda.get_device_name(0)
    figures = values(rows(done.stdout)[variant])
    assert figures["device_ms"] > 0
    assert 0 < figures["rel_error"] < 0.05
    wait_until(lambda: not cluster.leftovers(), seconds=20)
