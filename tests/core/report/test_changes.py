import json
from dataclasses import replace

import pytest
from sample_reports import bsr_report, report_of, row, run_report, within

from qplug import Metric, Result
from qplug.cli import main
from qplug.measure.metrics import STYLES
from qplug.report import read_report, render, write_reports
from qplug.report.changes import Change, compare_reports

STEADY = row("dense", "sm90", latency_ms=within(10.0))


@pytest.fixture
def qplug_report(tmp_path, capsys):
    """Runs the command with reports in the place of their files. Gives the status and both outputs."""

    def run(*arguments):
        words = []
        for index, argument in enumerate(arguments):
            if not isinstance(argument, str):
                write_reports(argument, tmp_path / str(index))
                argument = str(tmp_path / str(index) / "report.json")
            words.append(argument)
        with pytest.raises(SystemExit) as stop:
            main(["report", *words])
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_stored_report_is_rendered_again(qplug_report, tmp_path):
    assert qplug_report(run_report()) == (0, render(run_report()), "")
    status, text, _ = qplug_report(bsr_report(), "--format", "csv", "--out", str(tmp_path / "again"))
    assert (status, text) == (0, render(bsr_report(), "csv"))
    assert read_report(tmp_path / "again") == bsr_report()


@pytest.mark.parametrize("make", [run_report, bsr_report])
def test_a_report_does_not_differ_from_itself(qplug_report, make):
    status, text, _ = qplug_report(make(), make(), "--fail-if-slower", "0")
    assert status == 0
    assert "no figure changed beyond the noise" in text
    assert "Warnings" not in text


def test_only_changes_beyond_the_noise_are_listed():
    def report(latency, speedup, load, error, kl):
        result = row(
            "dense", latency_ms=within(latency, 0.1), speedup=within(speedup), load_s=load, rel_error=error
        )
        return report_of(replace(result, metrics={**result.metrics, "kl": Metric("kl", kl, stderr=0.01)}))

    comparison = compare_reports(report(10, 1.5, 1.0, 0.02, 0.05), report(11, 1.2, 1.1, 0.01, 0.07))
    assert comparison.changes == [
        Change("dense", "speedup", 1.5, 1.2, "worse"),
        Change("dense", "rel_error", 0.02, 0.01, "better"),
    ]


def test_another_machine_or_workload_is_warned_of_and_another_commit_is_not():
    before = report_of(STEADY, batch=6)
    after = replace(
        report_of(STEADY, batch=1), environment={**before.environment, "device": "cpu", "git_sha": "d"}
    )
    workload, machine = compare_reports(before, after).warnings
    assert workload.endswith("comparable: batch was 6 and is 1")
    assert machine.endswith("comparable: device was Example GPU and is cpu")


@pytest.mark.parametrize(
    ("after", "expected_status", "message"),
    [
        (row("dense", "sm90", latency_ms=within(10.4)), 0, "+4.0%"),
        (row("dense", "sm90", latency_ms=within(11.0)), 1, "latency ms rose by 10.0%, over the limit of 5%"),
        (row("dense", "sm90", latency_ms=within(11.0, 0.2)), 0, "within the noise; raise --repeats"),
        (row("dense", "reference", latency_ms=within(5.0)), 0, "ran sm90, and now runs reference"),
        (Result("dense", "failed", "timed out"), 1, "was ok, and is now failed: timed out"),
        (row("other", latency_ms=1.0), 1, "dense: the second report has no latency ms"),
    ],
)
def test_the_check_for_ci(qplug_report, after, expected_status, message):
    status, text, _ = qplug_report(report_of(STEADY), report_of(after), "--fail-if-slower", "5")
    assert status == expected_status
    assert message in text
    assert qplug_report(report_of(STEADY), report_of(after))[0] == 0


def check(before, after):
    reports = (report_of(Result("dense", "ok", metrics={each.name: each})) for each in (before, after))
    return compare_reports(*reports, fail_if_slower=5)


@pytest.mark.parametrize("name", [name for name, style in STYLES.items() if style.group == "speed"])
def test_the_check_covers_every_speed_figure(name):
    def taking(time):
        value = time if STYLES[name].better == "lower" else 1 / time
        return Metric(name, value, low=0.999 * value, high=1.001 * value)

    (failure,) = check(taking(1), taking(1.051)).failures
    assert STYLES[name].label in failure
    assert "5.1%" in failure
    assert not check(taking(1), taking(1.049)).failures
    assert not check(taking(1), taking(0.5)).failures
    assert check(taking(1), Metric("kl", 1)).failures


def test_the_check_leaves_other_figures_alone():
    before, after = (report_of(row("dense", latency_ms=1.0, load_s=x, kl=x, mine=x)) for x in (1.0, 9.0))
    assert not compare_reports(before, after, fail_if_slower=5).failures


def test_samples_stand_in_for_a_missing_interval():
    def decoding(rate, spread):
        return Metric("decode_tokens_per_s", rate, samples=(rate - spread, rate, rate + spread))

    assert check(decoding(100, 1), decoding(90, 1)).failures
    noisy = check(decoding(100, 9), decoding(90, 9))
    assert not noisy.failures
    assert "within the noise" in noisy.warnings[0]


@pytest.mark.parametrize(("tops", "fails"), [(90, False), (70, True), (0, True)])
def test_a_single_reading_fails_the_check_only_by_a_large_move(tops, fails):
    comparison = check(Metric("tops", 100), Metric("tops", tops))
    assert (bool(comparison.failures), bool(comparison.warnings)) == (fails, not fails)


def test_a_check_with_nothing_to_compare_fails(qplug_report):
    assert qplug_report(report_of(), report_of(STEADY), "--fail-if-slower", "5")[0] == 1


def test_comparisons_come_in_every_format(qplug_report):
    pair = (report_of(STEADY), report_of(row("dense", "sm90", latency_ms=20.0)), "--fail-if-slower", "5")
    change = {"row": "dense", "metric": "latency_ms", "before": 10.0, "after": 20.0, "verdict": "worse"}
    assert json.loads(qplug_report(*pair, "--format", "json")[1])["changes"] == [change]
    assert "### Check failed" in qplug_report(*pair, "--format", "markdown")[1]
    _, text, errors = qplug_report(*pair, "--format", "csv")
    assert text == "row,metric,before,after,verdict\ndense,latency_ms,10.0,20.0,worse\n"
    assert "rose by 100.0%" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "cannot read missing.json"),
        ([report_of(), "--fail-if-slower", "5"], "needs two reports"),
        ([report_of(), report_of(), "--fail-if-slower", "nan"], "a percentage of 0 or more"),
        ([report_of(), report_of(), "--wins-only"], "take one report"),
    ],
)
def test_a_wrong_call_gets_one_line(qplug_report, arguments, message):
    status, text, errors = qplug_report(*arguments)
    assert (status, text, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_rows_are_told_apart_by_their_runtime():
    def report(there_ms):
        there = replace(row("dense", latency_ms=within(there_ms)), runtime="onnxruntime", notes=("a note",))
        return report_of(STEADY, there)

    (change,) = compare_reports(report(4.0), report(8.0)).changes
    assert (change.row, change.before, change.after) == ("dense in onnxruntime", 4, 8)
    assert "  dense in onnxruntime: a note" in render(report(4.0))
    assert [line.split(",")[-1] for line in render(report(4.0), "csv").split()[:2]] == ["runtime", "torch"]
