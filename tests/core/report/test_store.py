import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import sample_reports
from sample_reports import report_of, row, run_report

from qplug import Metric, QplugError, Result, UsageError
from qplug.report import read_report, render, write_reports
from qplug.report.store import decode_result, encode_result

FILES = ["report.csv", "report.html", "report.json", "report.md"]


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("make", sample_reports.ALL)
def test_a_report_survives_the_disk(make, tmp_path):
    write_reports(make(), tmp_path / "new")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == FILES
    assert read_report(tmp_path / "new" / "report.json") == read_report(tmp_path / "new") == make()


def test_every_field_of_a_result_survives():
    metric = Metric("mine", 2.0, "ms", 1.0, 3.0, 0.5, (1.0, 3.0), simulated=True)
    result = replace(
        run_report().results[1], metrics={"mine": metric}, absent={"kl": "no data"}, notes=("a",)
    )
    assert decode_result(strict(json.dumps(encode_result(result)))) == result


def test_the_documented_form():
    document = strict(render(run_report(), "json"))
    assert document["schema"] == 1
    assert document["workload"] == {"model": "unet", "dtype": "float16", "seed": 0, "batch": 6}
    _, dense, _, _, failed, _ = document["results"]
    assert dense["layers"] == {
        "quantized": 250,
        "skipped": {"protected": 26, "fewer than 640 input features": 6},
    }
    assert dense["metrics"]["speedup"] == pytest.approx({"value": 1.05, "low": 1.0395, "high": 1.0605})
    assert (failed["status"], failed["reason"]) == ("failed", "the worker died of SIGSEGV")
    assert "implementation" not in failed


def test_what_was_not_measured_is_absent():
    result = row("dense", rel_error=math.nan, speedup=(1.0, 0.5, math.inf))
    report = replace(report_of(result), environment={"git_sha": None, "load": math.nan})
    document = strict(render(report, "json"))
    assert document["environment"] == {}
    assert document["results"][0]["metrics"] == {"speedup": {"value": 1.0, "low": 0.5}}
    assert list(document["results"][0]["absent"]) == ["rel_error"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_minimal_report_with_unknown_fields_is_read(encoding, tmp_path):
    entry = {"variant": "baseline", "status": "ok", "later": 1}
    document = {"schema": 1, "environment": {}, "workload": {}, "results": [entry], "later": {}}
    (tmp_path / "a.json").write_text(json.dumps(document), encoding)
    assert read_report(tmp_path / "a.json").results == (Result("baseline", "ok"),)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema": 1', '"schema": 2', "has schema 2.*upgrade qplug"),
        ('"schema": 1', '"other": 1', "schema is missing"),
        ('"schema": 1', '"schema" 1', "is not JSON"),
        ('"failed"', '"lost"', r"results\[4\].status must be one of ok, skipped, failed"),
        ('"value": 40.0', '"value": NaN', r"results\[0\].metrics.latency_ms.value must be a finite number"),
        ('"value": 40.0', '"value": 1' + "0" * 400, "must be a finite number"),
        ('"value": 40.0', '"value": "40"', "must be a finite number"),
        ('"quantized": 250', '"quantized": -1', "quantized must be a whole number"),
        ('"results": [', '"results": 3, "other": [', "results must be a list"),
    ],
)
def test_a_damaged_file_is_refused_by_field(old, new, message, tmp_path):
    (tmp_path / "a.json").write_text(render(run_report(), "json").replace(old, new))
    with pytest.raises(UsageError, match=message):
        read_report(tmp_path / "a.json")


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\x00\xfe", b"[" * 100_000])
def test_other_files_are_refused(content, tmp_path):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(UsageError, match=r"a\.json is not"):
        read_report(tmp_path / "a.json")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*report\.json: No such file"):
        read_report(tmp_path)


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_reports(run_report(), tmp_path)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(QplugError, match=r"cannot write .*No space left"):
        write_reports(report_of(), tmp_path)
    assert read_report(tmp_path) == run_report()
    assert sorted(path.name for path in tmp_path.iterdir()) == FILES


def test_reports_import_no_torch():
    code = "import sys, qplug.cli.report, qplug.variants.recipe; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
