import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import COPYING_BACKEND, MODEL, rows, values

from qplug.cli.bench import linear_grid
from qplug.cli.session import exit_status
from qplug.results import Report, Result

EXAMPLE_PLUGIN = Path(__file__).resolve().parents[3] / "docs" / "example-plugin"
MODEL_BYTES = 4 * (64 * 128 + 128 + 128 * 32 + 32)
EXPORTER = """
    import dataclasses, qplug

    @dataclasses.dataclass
    class Options:
        bits: int = 16
        path: str | None = None

    @qplug.hookimpl
    def qplug_describe_backend():
        return qplug.Backend(options=Options)

    @qplug.hookimpl
    def qplug_plan_export(options):
        return qplug.ExportPlan(needs_model=False) if options.path else qplug.ExportPlan("bits=16")

    @qplug.hookimpl
    def qplug_export_model(workload, options, destination, scratch):
        with (scratch / "calls").open("a") as calls:
            calls.write("x")
        if workload is not None:
            (destination / "product").write_bytes(bytes(options.bits))
        turn = qplug.Metric("turn", (scratch / "calls").stat().st_size)
        return qplug.Export(str(destination), "elsewhere", (turn,), absent={"latency_ms": "no runtime"})
"""


@pytest.mark.extended
def test_the_example_package_adds_a_backend_a_model_and_a_metric(project):
    install = f"-m pip install --quiet --no-deps --no-index --no-build-isolation --target {project.site}"
    subprocess.run([sys.executable, *install.split(), EXAMPLE_PLUGIN], check=True)
    done = project.run(
        "run --model example-mlp --backends example:bits=4 --repeats 7 --format json --out out"
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert {"device", "torch", "qplug"} <= report["environment"].keys()
    assert report["workload"].items() >= {"model": "example-mlp", "dtype": "float32", "seed": 0}.items()
    baseline, row = report["results"]
    assert (row["variant"], row["implementation"]) == ("example:bits=4", "reference")
    assert row["layers"] == {"quantized": 2, "skipped": {}}
    assert values(baseline)["agreement"] == 100
    assert 50 < values(row)["agreement"] <= 100
    assert 0.01 < values(row)["rel_error"] < 0.2
    assert values(row)["weight_bytes"] == 256 * 512 + 512 * 10 + 2 * 4 * (512 + 10)
    assert values(row)["weight_bytes"] < values(row)["disk_bytes"] < values(baseline)["disk_bytes"]
    speedup = row["metrics"]["speedup"]
    assert len(speedup["samples"]) == 7
    assert speedup["low"] <= speedup["value"] <= speedup["high"]
    assert any("random weights" in warning for warning in row["warnings"])
    written = {path.name for path in (project.folder / "out").iterdir()}
    assert written >= {"report.json", "report.md", "report.csv", "baseline.log", "example_bits=4.log"}


def test_a_quantized_folder_runs_as_a_model(project):
    project.write("recipe", '[layers]\n"0" = "dense:kernel=reference"')
    done = project.call(f"quantize --model {MODEL} --recipe recipe --out saved --format json")
    assert done.returncode == 0, done.stderr
    row = rows(done.stdout)["recipe"]
    assert row["layers"] == {"quantized": 1, "skipped": {"left alone by the recipe": 1}}
    assert any("there are only random inputs" in warning for warning in row["warnings"])
    assert values(row)["disk_bytes"] == sum(
        file.stat().st_size for file in (project.folder / "saved").iterdir()
    )

    project.write(
        "loaded.py",
        """
        import model, qplug

        def build():
            skeleton, args = model.build()
            return qplug.load("saved", skeleton), args
        """,
    )
    done = project.call("run --model loaded.py:build --backends dense:include=0 --repeats 1 --format json")
    baseline, again = rows(done.stdout).values()
    assert baseline["implementation"] == "reference"
    assert baseline["layers"] == {"quantized": 1, "skipped": {"not compressed in the model as given": 1}}
    assert values(baseline)["weight_bytes"] < MODEL_BYTES / 1.5
    assert (again["status"], done.returncode) == ("skipped", 1)
    assert "already quantized" in again["reason"]


def test_calibration_data_is_made_once_for_all_variants(project):
    project.write(
        "calibrated.py",
        """
        import model, qplug, torch

        def calibration():
            print("x", end="", file=open("made", "a"))
            return qplug.Calibration([torch.randn(8, 64)], "my batches")

        def build():
            return qplug.Workload(*model.build(), calibration=calibration)
        """,
    )
    done = project.call(
        "run --model calibrated.py:build --backends dense,dense:min_k=1 --repeats 1 --format json"
    )
    _, first, second = rows(done.stdout).values()
    assert (project.folder / "made").read_text() == "x"
    assert "calibrated on my batches" in second["notes"]
    assert values(first)["rel_error"] == values(second)["rel_error"]


def test_an_export_gets_its_reference_first_and_no_torch_time(project):
    project.install("backends", "exporter", EXPORTER)
    done = project.call(f"run --model {MODEL} --backends exporter:bits=4 --format json --out out")
    found = rows(done.stdout)
    assert done.returncode == 0
    assert {name: values(row) for name, row in found.items()} == {
        "baseline": {"weight_bytes": MODEL_BYTES, "coverage": 0},
        "exporter:bits=16": {"turn": 1},
        "exporter:bits=4": {"turn": 2},
    }
    assert (project.folder / "out/exports/exporter_bits=4/product").stat().st_size == 4


def test_a_variant_that_measures_a_file_builds_no_model(project):
    project.install("backends", "exporter", EXPORTER)
    done = project.call("run --backends exporter:path=a --format json")
    assert (done.returncode, list(rows(done.stdout))) == (0, ["exporter:path=a"])
    refused = project.call(f"run --model {MODEL} --backends exporter:path=a")
    assert refused.returncode == 2 and "leave out --model" in refused.stderr


def test_quantize_writes_an_export_and_never_overwrites_one(project):
    project.install("backends", "exporter", EXPORTER)
    line = f"quantize --model {MODEL} --backend exporter:bits=4 --out saved"
    assert [project.call(line).returncode for _ in range(2)] == [0, 2]
    assert [path.name for path in (project.folder / "saved").iterdir()] == ["product"]


def test_bench_gives_every_cell_a_row_and_a_terminal_its_bars(project):
    project.install("backends", "copy", COPYING_BACKEND)
    screen, terminal = pty.openpty()
    line = "bench linear --backends copy --shapes 48x16 --m 1,5 --repeats 3 --format json"
    runner = project.start(line, stderr=terminal)
    os.close(terminal)
    drawn = b""
    # Linux ends a closed terminal with an error.
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
        while chunk := stream.read(4096):
            drawn += chunk
    report = json.loads(runner.communicate()[0])
    assert "━".encode() in drawn
    assert [(row["variant"], row["case"]) for row in report["results"]] == [
        (variant, {"k": 48, "n": 16, "m": m}) for m in (1, 5) for variant in ("baseline", "copy")
    ]
    last = values(report["results"][-1])
    assert last["tops"] == pytest.approx(2 * 5 * 48 * 16 / (last["latency_ms"] * 1e9))
    assert (last["rel_error"], last["weight_bytes"], runner.returncode) == (0, 4 * 49 * 16, 0)


def test_shapes_are_picked_by_a_dimension_or_given_outright():
    assert len(linear_grid(None, "32,128,512,1024,4096").cells) == 40
    cells = linear_grid("1280,3072x12288,1280X1280", "7").cells
    shapes = [(cell.case["k"], cell.case["n"]) for cell in cells]
    assert shapes == [(1280, 1280), (1280, 5120), (5120, 1280), (3072, 12288)]


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [("ok", 0), ("ok ok skipped", 0), ("ok ok failed", 1), ("ok skipped", 1), ("failed", 1)],
)
def test_exit_status(statuses, expected):
    results = tuple(map(Result, ["baseline", "a", "b"], statuses.split()))
    assert exit_status(Report({}, {}, results)) == expected


def test_an_export_that_fails_leaves_the_earlier_runs_product(project):
    exporter = """
        import pathlib, qplug

        @qplug.hookimpl
        def qplug_export_model(destination):
            name = pathlib.Path("name").read_text()
            (destination / name).touch()
            assert name != "half"
            return qplug.Export(str(destination), "mine")
    """
    project.install("backends", "mine", exporter)
    for name, status, kept in [("first", 0, "first"), ("half", 1, "first"), ("second", 0, "second")]:
        project.write("name", name)
        assert project.call(f"run --model {MODEL} --backends mine --out out").returncode == status
        assert [path.name for path in project.folder.glob("out/exports/*/*")] == [kept]
