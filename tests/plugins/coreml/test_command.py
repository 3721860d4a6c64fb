import sys

import pytest
from command_line import MODEL, Project, rows, values
from coreml_framework import lookups
from coreml_models import mixer_workload

import qplug
from qplug.variants.resolve import missing_libraries
from qplug_coreml.hooks import qplug_describe_backend


@pytest.mark.skipif(sys.platform == "darwin", reason="checks the simulated row")
def test_run_adds_the_reference_and_keeps_packages_that_can_be_compared_again(tmp_path):
    project = Project(tmp_path)
    run = project.call(f"run --model {MODEL} --backends coreml:nbits=4 --format json --out out")
    assert run.returncode == 0, run.stderr
    results = rows(run.stdout)
    assert list(results) == ["baseline", "coreml:nbits=none", "coreml:nbits=4"]
    palettized = results["coreml:nbits=4"]
    assert palettized["layers"]["quantized"] == 2
    assert palettized["metrics"]["psnr_db"]["simulated"]
    assert not values(palettized).keys() & {"latency_ms", "load_s", "speedup"}

    small, plain = sorted(package.relative_to(tmp_path) for package in tmp_path.glob("out/**/*.mlpackage"))
    assert (len(lookups(tmp_path / small)), len(lookups(tmp_path / plain))) == (2, 0)
    again = project.call(f"run --backends coreml:path={plain},coreml:path={small} --format json")
    assert again.returncode == 0, again.stderr
    ratios = [values(row)["disk_ratio"] for row in rows(again.stdout).values()]
    assert ratios == [1, pytest.approx(values(palettized)["disk_ratio"])]


def test_quantize_writes_the_package(tmp_path):
    run = Project(tmp_path).call(f"quantize --model {MODEL} --backend coreml:nbits=3:group_size=16 --out out")
    assert run.returncode == 0, run.stderr
    tables = [op.lut.shape for op in lookups(tmp_path / "out" / "model.mlpackage")]
    assert tables == [(8, 1, 8, 1), (2, 1, 8, 1)]


def test_coremltools_without_its_native_libraries_is_not_ready(tmp_path, monkeypatch):
    assert missing_libraries(qplug_describe_backend()) is None
    (tmp_path / "coremltools").mkdir()
    (tmp_path / "coremltools" / "__init__.py").write_text("raise AssertionError('listing imports nothing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "coremltools")
    assert "Python 3.13 or older" in missing_libraries(qplug_describe_backend())


def test_compare_takes_a_live_model():
    workload = mixer_workload()
    report = qplug.compare(workload.model, workload.args, ["coreml:nbits=6"])
    assert [(row.variant, row.status) for row in report.results[1:]] == [
        ("coreml:nbits=none", "ok"),
        ("coreml:nbits=6", "ok"),
    ]
    assert report.results[2].metrics["disk_ratio"].value < 1


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_trained_unet_shrinks_with_its_bits(tmp_path):
    variants = [f"coreml:nbits={nbits}" for nbits in ("none", 8, 6, 4)]
    line = f"run --model google/ddpm-cifar10-32 --backends {','.join(variants)} --format json --out out"
    run = Project(tmp_path).run(line)
    assert run.returncode == 0, run.stdout
    found = [values(rows(run.stdout)[variant]) for variant in variants]
    assert [row["disk_ratio"] for row in found] == pytest.approx([1, 0.5, 0.375, 0.25], abs=0.03)
    assert all(0.9 < row["coverage"] < 1 for row in found[1:])
    psnr = [row["psnr_db"] for row in found]
    assert psnr == sorted(set(psnr), reverse=True)
