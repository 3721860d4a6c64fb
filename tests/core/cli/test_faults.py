"""Whatever a plugin does costs only its own row, and leaves nothing behind."""

import json
import signal
import time

import pytest
from command_line import COPYING_BACKEND, MODEL, Project, rows, values

# One process then makes the run that most of these tests look at.
pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("faults")]

SEGFAULT = "__import__('ctypes').string_at(0)"
# Holds the interpreter's lock, so that no thread of the worker could notice anything.
HANG = "__import__('ctypes').PyDLL(None).sleep(600)"
LOADING = """
    @qplug.hookimpl
    def qplug_load_layer():
        {}
"""
ORPHAN = "__import__('subprocess').Popen(['sleep', '600'], start_new_session=True)"


def backend_that(*statements):
    return COPYING_BACKEND.replace("return copy", "; ".join([*statements, "return copy"]))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("faulty"))
    backends = {
        "unimportable": "raise RuntimeError('no such driver')",
        "fatal": SEGFAULT,
        "lacking": COPYING_BACKEND
        + """
    @qplug.hookimpl
    def qplug_describe_backend():
        return qplug.Backend(requires=(qplug.Requirement("absent_library", "pip install absent-library"),))
    """,
        "raises": backend_that("1 / 0"),
        "segfaults": backend_that(SEGFAULT),
        "exits": backend_that("__import__('os')._exit(0)"),
        "prints": backend_that("print('{chatter')", "__import__('os').write(1, b'raw \\xff')")
        + LOADING.format("raise ValueError('cannot be rebuilt')"),
        "late": COPYING_BACKEND + LOADING.format(SEGFAULT),
    }
    for name, source in backends.items():
        project.install("backends", name, source)
    project.install("models", "fatal", SEGFAULT)
    measure = "import qplug\n@qplug.hookimpl\ndef qplug_measure():\n    return "
    project.install("metrics", "fatal", measure + SEGFAULT)
    project.install("metrics", "raises", measure + "1 / 0")
    names = ",".join(backends)
    done = project.run(f"run --model {MODEL} --backends {names} --repeats 2 --format json --out out")
    return project, done


@pytest.mark.parametrize(
    ("variant", "status", "reason"),
    [
        ("unimportable", "failed", "RuntimeError: no such driver"),
        ("fatal", "failed", "killed by SIGSEGV while loading the plugin"),
        ("lacking", "skipped", "pip install absent-library"),
        ("raises", "failed", "ZeroDivisionError"),
        ("segfaults", "failed", "killed by SIGSEGV while quantizing"),
        ("exits", "failed", "exited with status 0 and no result"),
    ],
)
def test_a_faulty_backend_gets_a_row_with_the_cause(faulty, variant, status, reason):
    row = rows(faulty[1].stdout)[variant]
    assert (row["status"], row["metrics"]) == (status, {})
    assert reason in row["reason"]


def test_what_a_plugin_prints_goes_to_its_log(faulty):
    project, done = faulty
    assert values(rows(done.stdout)["prints"])["rel_error"] == 0
    assert "chatter" not in done.stderr
    assert b"{chatter\nraw \xff" in (project.folder / "out/prints.log").read_bytes()
    assert "Traceback" in (project.folder / "out/raises.log").read_text()
    assert "Traceback" not in done.stderr


def test_a_backend_that_cannot_be_reloaded_says_why(faulty):
    row = rows(faulty[1].stdout)["prints"]
    assert "load_s" not in row["metrics"]
    assert "cannot be rebuilt" in row["absent"]["load_s"]


def test_a_crash_after_the_timings_keeps_them(faulty):
    row = rows(faulty[1].stdout)["late"]
    assert row["status"] == "ok"
    assert "speedup" in row["metrics"]
    assert any("SIGSEGV while saving and reloading" in warning for warning in row["warnings"])


def test_faulty_model_and_metric_plugins_cost_no_row(faulty):
    report = json.loads(faulty[1].stdout)
    assert [warning.partition(":")[0] for warning in report["warnings"]] == [
        "left out 'fatal' of qplug.models",
        "left out 'fatal' of qplug.metrics",
    ]
    baseline = report["results"][0]
    assert (baseline["variant"], baseline["status"]) == ("baseline", "ok")
    assert "the metric plugin 'raises' failed: ZeroDivisionError: division by zero" in baseline["warnings"]


def test_a_failure_gives_status_1_and_still_a_report(faulty):
    project, done = faulty
    assert done.returncode == 1
    assert (project.folder / "out/report.json").read_text() == done.stdout
    assert (project.processes(), project.scratch_folders()) == ([], [])


def test_the_listing_survives_broken_backends(faulty):
    done = faulty[0].run("backends --format json")
    listed = {entry["name"]: entry for entry in json.loads(done.stdout)}
    assert done.returncode == 0
    assert listed["fatal"]["status"].startswith("broken")
    assert listed["lacking"]["status"] == "needs absent_library: pip install absent-library"
    assert (listed["prints"]["package"], listed["prints"]["version"]) == ("backends_prints", "1.0")
    assert "kernel" in [option["name"] for option in listed["sparse"]["options"]]


def test_a_hang_times_out_and_takes_its_children_along(project):
    project.install("backends", "hangs", backend_that(ORPHAN, HANG))
    done = project.run("bench linear --backends hangs --shapes 8x8 --m 1,2 --timeout 3 --format json")
    failed = [row for row in json.loads(done.stdout)["results"] if row["variant"] == "hangs"]
    assert [row["case"]["m"] for row in failed] == [1, 2]
    assert all("timed out after 3 s" in row["reason"] for row in failed)
    assert done.returncode == 1
    assert project.processes() == []


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=lambda sent: sent.name)
def test_an_interrupted_run_keeps_its_rows_and_leaves_no_process(project, sent):
    project.install("backends", "hangs", backend_that(ORPHAN, "open('stuck', 'w')", HANG))
    runner = project.start(f"run --model {MODEL} --backends hangs --repeats 1 --format json --out out")
    wait_until((project.folder / "stuck").exists)
    runner.send_signal(sent)
    output, errors = runner.communicate()
    assert list(rows((project.folder / "out/report.json").read_text())) == ["baseline"]
    if sent == signal.SIGINT:
        assert runner.returncode == 130
        assert list(rows(output)) == ["baseline"]
        assert "Traceback" not in errors
        assert project.processes() == []
    wait_until(lambda: not project.processes() and not project.scratch_folders())


def test_a_model_that_differs_between_workers_is_caught(project):
    source = (project.folder / "model.py").read_text()
    project.write("model.py", source.replace("    return", "    torch.seed()\n    return"))
    done = project.call(f"run --model {MODEL} --backends dense --repeats 1 --format json")
    assert rows(done.stdout)["dense"]["reason"].startswith("the weight 0.weight differs from the baseline's")


def test_a_model_that_cannot_run_fails_once(project):
    project.write("model.py", (project.folder / "model.py").read_text().replace("16, 64", "16, 63"))
    done = project.call(f"run --model {MODEL} --backends dense --format json")
    baseline, dense = rows(done.stdout).values()
    assert "the uncompressed model fails on its inputs" in baseline["reason"]
    assert (dense["status"], dense["reason"], done.returncode) == ("skipped", "the baseline failed", 1)
