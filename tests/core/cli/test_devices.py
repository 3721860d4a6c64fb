"""`--devices`. Numbered CPUs stand in for GPUs, and can be given any name."""

import csv
import io
import json
import signal
import threading
from dataclasses import replace
from pathlib import Path

import fragile_model
import pytest
from command_line import COPYING_BACKEND, MODEL, rows
from dask_cluster import wait_until
from in_process import InProcessPool

from qplug.cli.device_flags import DeviceFlags
from qplug.errors import UsageError
from qplug.records import Settings
from qplug.report import read_report, render
from qplug.report.changes import compare_reports
from qplug.run.devices import DeviceFacts, check_devices
from qplug.run.jobs import ModelSpec
from qplug.run.travel import imported_neighbours, model_for
from qplug.tune.job import Tune
from qplug.workers.dispatcher import Dispatcher
from qplug.workers.interface import PoolLost

DENSE = "dense:smooth=false:kernel=reference"
RUN = f"run --model {MODEL} --repeats 1 --no-reload --format json --out out"
BOTH = "--devices cpu:0,cpu:1"


@pytest.fixture
def cards(monkeypatch):
    """Names each device's card, and gives the jobs that run. `before` sees each first, and may raise."""

    def name(*names, before=lambda pool, job: None):
        # Jobs in one process share its random generators, and so must take turns.
        lock, run, jobs = threading.Lock(), InProcessPool.run, []

        def run_on_card(pool, row, job, listen):
            with lock, pytest.MonkeyPatch.context() as patch:
                patch.setattr("qplug.measure.environment._processor", lambda: names[int(pool.device[-1])])
                before(pool, job)
                jobs.extend([(row, pool.device)] if row else [])
                return run(pool, row, job, listen)

        monkeypatch.setattr(InProcessPool, "run", run_on_card)
        return jobs

    return name


def placed(done):
    report = json.loads(done.stdout)
    return [
        (row.get("environment", report["environment"])["device"], row["variant"], row["status"])
        for row in report["results"]
    ]


def test_like_devices_share_one_baseline_and_keep_the_order_of_the_rows(project, cards):
    jobs = cards("A", "A")
    done = project.call(f"{RUN} --backends {DENSE},float,bnb:min_k=999 {BOTH}")
    assert list(rows(done.stdout)) == ["baseline", DENSE, "float", "bnb:min_k=999"]
    assert not any("environment" in row for row in rows(done.stdout).values())
    assert jobs[0] == ("baseline", "cpu:0")
    assert {(DENSE, "cpu:0"), ("float", "cpu:1")} < set(jobs[1:])
    assert "cpu:0, cpu:1 share processor cores" in done.stderr


def test_unlike_cards_each_get_a_baseline_and_a_part_of_the_report(project, cards):
    cards("A", "B")
    done = project.call(f"{RUN} --backends {DENSE},dense {BOTH}")
    assert [row[:2] for row in placed(done)] == [
        ("cpu (A)", "baseline"),
        ("cpu (A)", DENSE),
        ("cpu (B)", "baseline"),
        ("cpu (B)", "dense"),
    ]
    report = read_report(project.folder / "out")
    first, second = render(report, "markdown").split("\n## ")
    assert ("cpu (A)" in first, "cpu (B)" in first, DENSE in first) == (True, False, True)
    assert ("cpu (A)" in second, "cpu (B)" in second, DENSE in second) == (False, True, False)
    devices = [line["device"] for line in csv.DictReader(io.StringIO(render(report, "csv")))]
    assert devices == ["cpu (A)", "cpu (A)", "cpu (B)", "cpu (B)"]
    assert (project.folder / "out/report.html").read_text().count("<h2>The answer</h2>") == 2


def test_each_device_runs_every_variant_on_each_kind(project, cards):
    cards("A", "B", "A")
    done = project.call(f"{RUN} --backends {DENSE} {BOTH},cpu:2 --each-device")
    assert placed(done) == [(f"cpu ({card})", name, "ok") for card in "AB" for name in ("baseline", DENSE)]
    whole = read_report(project.folder / "out")
    events = compare_reports(whole, replace(whole, results=whole.results[:2])).events
    assert events == [f"{name} on cpu (B): only in the first report" for name in ("baseline", DENSE)]


@pytest.mark.parametrize(
    ("flag", "rest"), [("", []), ("--each-device", [("cpu (A)", DENSE, "skipped")])], ids=["any", "each"]
)
def test_a_card_whose_baseline_fails_gets_no_variant(project, cards, flag, rest):
    cards("A", "B")
    project.write(
        "model.py",
        """
        import torch
        from qplug.measure import environment

        def build():
            layers = torch.nn.Sequential(torch.nn.Linear(64, 64))
            return layers, (torch.randn(4, 63 if environment._processor() == "A" else 64),)
        """,
    )
    done = project.call(f"{RUN} --backends {DENSE} {BOTH} {flag}")
    on_b = [("cpu (B)", "baseline", "ok"), ("cpu (B)", DENSE, "ok")]
    assert placed(done) == [("cpu (A)", "baseline", "failed"), *rest, *on_b]


def test_a_grid_has_a_baseline_on_each_card(project, cards):
    cards("A", "B")
    line = f"bench linear --backends {DENSE} --shapes 64x64 --m 1 --repeats 1 --format json"
    done = project.call(f"{line} {BOTH} --each-device")
    assert placed(done) == [(f"cpu ({card})", name, "ok") for card in "AB" for name in ("baseline", DENSE)]


def test_a_row_whose_second_worker_is_lost_too_fails(project, cards):
    def lose(pool, job):
        if getattr(job, "candidate", None):
            raise PoolLost(f"{pool.name} was lost")

    cards("A", "A", "A", before=lose)
    done = project.call(f"{RUN} --backends {DENSE} {BOTH},cpu:2")
    row = rows(done.stdout)[DENSE]
    assert (row["status"], row["reason"]) == ("failed", "cpu:0 was lost, and then cpu:1 was lost")
    assert done.returncode == 1


@pytest.mark.extended
def test_a_spread_search_resumes_and_gives_the_recipe_of_a_plain_one(project, cards, monkeypatch):
    project.write("model.py", Path(fragile_model.__file__).read_text())
    line = f"tune --model {MODEL} --backends {DENSE},int4 --objective size --max-error 0.05 --repeats 1"
    assert project.call(f"{line} --out plain").returncode == 0
    interruptions = [KeyboardInterrupt]

    def interrupt_the_search(pool, job):
        if isinstance(job, Tune) and not job.survey and interruptions:
            raise interruptions.pop()

    jobs = cards("A", "A", before=interrupt_the_search)
    assert project.call(f"{line} --out spread {BOTH}").returncode == 130
    assert sorted(jobs) == [(DENSE, "cpu:0"), ("int4", "cpu:1")]
    monkeypatch.setattr("qplug.tune.evaluator.estimate_effects", pytest.fail)
    assert project.call(f"{line} --out spread {BOTH}").returncode == 0
    for name in ("recipe.toml", "model.safetensors"):
        assert (project.folder / "spread" / name).read_bytes() == (
            project.folder / "plain" / name
        ).read_bytes()


def test_a_second_worker_on_a_gpu_is_left_out():
    pools = [InProcessPool("", 1, None, lambda name, event: None, name) for name in "abc"]
    for pool, gpu in zip(pools, ("one", "two", "one"), strict=True):
        pool.ask = lambda job, gpu=gpu: DeviceFacts({"device": "H100"}, (gpu,), True, 1)
    warnings = []
    workers = Dispatcher(pools, warnings.append, remote=True)
    check_devices(workers)
    assert workers.pools == pools[:2]
    assert warnings == ["left out c: it has the GPU of a; give each a GPU of its own"]


def test_only_a_models_folder_takes_the_place_of_a_built_in_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pool = InProcessPool("", 1, None, lambda name, event: None)
    pool.locate = "/there/{}".format
    for ref, expected in (("flux", "flux"), ("mine", "/there/mine")):
        (tmp_path / ref).mkdir()
        assert model_for(pool, ModelSpec(ref, None, None, Settings())).ref == expected
    (tmp_path / "flux" / "config.json").touch()
    assert model_for(pool, ModelSpec("flux", None, None, Settings())).ref == "/there/flux"


def test_only_the_neighbours_that_a_model_imports_travel(tmp_path):
    sources = {
        "model.py": "import torch, first\ndef build():\n    from package.inner import x",
        "first.py": "import model, broken",
        "broken.py": "def",
        "package/inner.py": "from . import other",
        "package/other.py": "",
        "secrets.py": "",
    }
    (tmp_path / "package").mkdir()
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    found = [str(path.relative_to(tmp_path)) for path in imported_neighbours(tmp_path / "model.py")]
    assert sorted(found) == ["broken.py", "first.py", "package/inner.py", "package/other.py"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("run --devices cpu --device cpu", "either --devices or --device"),
        ("run --devices cpu --cluster=", "either --devices or --cluster"),
        ("run --devices cpu,CPU", "different devices"),
        ("run --devices cpu,", "different devices"),
        ("run --devices cpu,cuda:99", "cuda:99 is not available"),
        ("run --each-device", "goes with --devices or --cluster"),
        ("run --cluster=", "takes a scheduler's address"),
    ],
)
def test_a_wrong_call_gets_one_line(project, flags, message):
    done = project.call(flags)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert message in line


def test_a_cluster_takes_no_numbered_device():
    with pytest.raises(UsageError, match="cpu or cuda"):
        DeviceFlags(cluster="address").choose("cuda:1")


def test_all_needs_a_gpu(project, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert "torch sees no CUDA GPU" in project.call("run --devices all").stderr


@pytest.mark.extended
def test_ctrl_c_stops_the_rows_on_all_devices(project):
    hold = "open(str(__import__('os').getpid()) + '.held', 'w'); __import__('time').sleep(600); return copy"
    project.install("backends", "held", COPYING_BACKEND.replace("return copy", hold))
    runner = project.start(f"{RUN} --backends held,held:min_k=1 {BOTH}")
    wait_until(lambda: len(list(project.folder.glob("*.held"))) == 2)
    runner.send_signal(signal.SIGINT)
    output, errors = runner.communicate()
    assert (runner.returncode, list(rows(output))) == (130, ["baseline"])
    assert "Traceback" not in errors
    assert (project.processes(), project.scratch_folders()) == ([], [])
