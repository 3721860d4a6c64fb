import json
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from sample_reports import coreml_report, language_report, report_of, row, within

from qplug import Metric, Result
from qplug.report import read_report, render, write_reports
from qplug.results import Tuning

BASELINE = row("baseline", latency_ms=10.0, weight_bytes=1000)
NOTHING = "Nothing beats the baseline, so keep the model as it is."


def variant(name, speedup=1.0, weight_bytes=500, **figures):
    speedup = speedup if isinstance(speedup, tuple) else within(speedup)
    return row(name, speedup=speedup, weight_bytes=weight_bytes, **{"rel_error": 0.01} | figures)


def answer_of(report):
    return json.loads(render(report, "json")).get("answer", [])


def winners(*results):
    answer = answer_of(report_of(BASELINE, *results))
    return {goal: line["variant"] for line in answer for goal in line.get("goals", ())}


def texts(*results, **workload):
    return [line["text"] for line in answer_of(report_of(BASELINE, *results, **workload))]


def test_one_variant_for_speed_and_another_for_size():
    quick, small = variant("quick", 2.0), variant("small", 0.5, 250)
    assert winners(quick, small, variant("middling", 1.5, 400)) == {"speed": "quick", "size": "small"}
    assert texts(quick, small)[1] == (
        "For size, ship small: 0.50x ±0.01 the baseline's speed, 250 B of weights (25% of the original), "
        "rel. error 0.0100."
    )


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (variant("v", 3.0, 100, top1_agreement=0.8), "the output is badly damaged"),
        (variant("v", 3.0, 100, nonfinite=1), "the output is badly damaged"),
        (variant("v", 3.0, 960), "next to nothing was compressed"),
        (row("v", speedup=within(3.0), weight_bytes=100), "the quality was not measured"),
    ],
)
def test_what_is_never_recommended(result, reason):
    verdict, caution = texts(result)
    assert verdict == NOTHING
    assert caution.startswith(f"Do not ship v: {reason}")


@pytest.mark.parametrize(
    "speedup",
    [
        Metric("speedup", 1.2, "x", 0.95, 1.4),
        Metric("speedup", 1.2, "x", samples=(1.2,)),
        Metric("speedup", 1.04, "x", 1.02, 1.06, samples=(1.03, 1.05)),
    ],
)
def test_a_win_within_the_noise_is_none(speedup):
    result = variant("v")
    result = replace(result, metrics={**result.metrics, "speedup": speedup})
    assert winners(result) == {"size": "v"}
    assert texts(result)[0] == "For speed, nothing beats the baseline."
    tie = "In speed, the baseline ties with v: the gain is within the noise; raise --repeats."
    once = "One timing cannot show the gain in speed of v; raise --repeats."
    assert texts(result)[2] == (once if speedup.low is None else tie)


def test_decoding_decides_before_the_other_clocks():
    prefill = variant("prefill", 2.0, decode_speedup=within(1.4))
    assert winners(prefill, variant("decode", 0.9, decode_speedup=within(2.6)))["speed"] == "decode"


@pytest.mark.parametrize(
    ("figures", "fault"),
    [
        ({"decode_speedup": within(0.5)}, "decodes more slowly than the baseline"),
        ({"decode_speedup": (0.9, 0.7, 1.1)}, "decodes more slowly than the baseline"),
        ({}, "its decoding was not timed"),
    ],
)
def test_what_decodes_more_slowly_is_not_advised_for_speed(figures, fault):
    baseline = row("baseline", latency_ms=10.0, decode_step_ms=1.0, weight_bytes=1000)
    quick, level = variant("quick", 3.0, **figures), variant("level", 1.5, 600, decode_speedup=within(1.0))
    speed, _, caution = answer_of(report_of(baseline, quick))
    assert speed == {"text": "For speed, nothing beats the baseline."}
    assert caution["text"] == f"quick is quicker on a prompt, but {fault}."
    assert answer_of(report_of(baseline, quick, level))[0]["variant"] == "level"


def test_sizes_are_compared_with_the_checkpoint():
    widened = {"checkpoint_bytes": 500, "dtype": "float32"}
    large, small = variant("large", 2.0, 480, disk_bytes=550), variant("small", 0.5, 490, disk_bytes=250)
    speed, size, *cautions = texts(large, small, **widened)
    assert "ship large" in speed and "480 B of weights, 550 B on disk (110% of your checkpoint)" in speed
    assert "ship small" in size and "250 B on disk (50% of your checkpoint)" in size
    assert cautions[0] == "Beside your checkpoint of 500 B, large saves little or nothing."
    assert "--dtype auto" in cautions[1]
    assert texts(variant("v"), **widened)[0] == NOTHING
    assert "(25% of your checkpoint)" in texts(variant("v"), checkpoint_bytes=2000)[1]


@pytest.mark.parametrize(
    ("objective", "figures", "ships"),
    [
        ("eager latency", {"decode_speedup": within(0.5)}, False),
        ("eager latency", {"decode_speedup": within(1.5)}, True),
        ("size", {"weight_bytes": 500}, False),
        ("size", {"weight_bytes": 300}, True),
    ],
)
def test_a_tuned_model_is_held_to_the_same_rules(objective, figures, ships):
    report = report_of(BASELINE, variant("tuned", 2.0, **figures), checkpoint_bytes=500)
    tuning = Tuning(objective, "rel_error", 0.1, "tuned", {"*": "dense"})
    assert any("goals" in line for line in answer_of(replace(report, tuning=tuning))) == ships


def test_an_export_is_weighed_against_its_own_reference():
    speed, size = answer_of(coreml_report())
    assert speed == {"text": "For speed, nothing was timed beside the baseline."}
    assert size["text"].endswith("35.8 MB on disk (25% of the original), PSNR 26.8 dB (simulated).")


def test_there_is_no_answer_without_a_comparison():
    assert texts() == texts(Result("v", "failed", "no")) == answer_of(report_of(variant("v", 2.0))) == []


def test_made_up_weights_and_inputs_are_named():
    assert "weights are random" in texts(variant("v"), random_weights=True)[-1]
    assert "on random tokens; give your own as --data" in texts(variant("v"), inputs="random tokens")[-1]
    assert "--data" not in texts(variant("v"), inputs="mine.txt", samples=8)[-1]


def test_large_tables_are_pointed_out_until_a_variant_takes_them():
    leaves = replace(variant("v", disk_bytes=400), left_bytes={"embedding tables": 300})
    assert "500 B of weights (50% of the original), 400 B on disk" in texts(leaves)[1]
    assert "add :embeddings=true" in texts(leaves)[-1]
    assert "add :embeddings=true" not in texts(leaves, variant("whole", weight_bytes=250))[-1]


def test_each_shape_has_a_verdict_and_a_common_caution_comes_once():
    results = [
        replace(result, case={"batch": batch})
        for batch, speedup in ((1, 0.8), (32, 2.0))
        for result in (BASELINE, variant("v", speedup), variant("bad", rel_error=0.9))
    ]
    answer = answer_of(report_of(*results))
    assert [(line.get("case"), line.get("goals")) for line in answer] == [
        ({"batch": 1}, None),
        ({"batch": 1}, ["size"]),
        ({"batch": 32}, ["speed", "size"]),
        (None, None),
    ]
    assert answer[2]["text"].startswith("At batch 32: For speed and for size, ship v: 2.00x")


def test_every_format_has_the_same_lines_and_the_command_whole(tmp_path):
    report = language_report()
    (line,) = answer_of(report)
    tokens = MarkdownIt().parse(render(report, "markdown"))
    prose = ["".join(child.content for child in token.children) for token in tokens if token.children]
    assert prose[1:3] == ["The answer", line["text"]]
    assert [token.content for token in tokens if token.type == "code_block"] == [line["command"] + "\n"]
    *lines, command = render(report).split("The answer\n")[1].splitlines()
    assert (" ".join(map(str.strip, lines)), command.strip()) == (line["text"], line["command"])
    write_reports(report, tmp_path)
    assert read_report(tmp_path) == report


def test_of_two_that_tie_in_speed_the_smaller_is_advised():
    large, small = variant("large", (2.1, 1.9, 2.3), 500), variant("small", (2.0, 1.8, 2.2), 300)
    assert winners(large, small) == {"speed": "small", "size": "small"}
    assert "In speed, small ties with large." in texts(large, small)


def test_at_one_size_the_quicker_is_advised_and_then_the_more_faithful():
    slow, quick = variant("slow", 0.5, 250, rel_error=0.001), variant("quick", 0.9, 250, rel_error=0.02)
    assert winners(slow, quick) == {"size": "quick"}
    assert winners(slow, quick, variant("faithful", 0.9, 252, rel_error=0.01)) == {"size": "faithful"}


def in_onnxruntime(name, latency_ms, disk_bytes, **figures):
    figures = {"rel_error": 0.01, "latency_ms": within(latency_ms), "disk_bytes": disk_bytes} | figures
    return replace(row(name, **figures), runtime="onnxruntime", command=f"write {name}")


def test_the_best_pair_of_runtime_and_variant_goes_by_the_time_itself():
    in_torch = variant("dense", 2.0, latency_ms=within(5.0))
    floats, exported = (
        in_onnxruntime("baseline", 3.0, 1000),
        in_onnxruntime("dense", 2.0, 260, speedup=within(1.5)),
    )
    verdict, rival = answer_of(report_of(BASELINE, in_torch, floats, exported))
    assert verdict["text"].startswith("For speed and for size, ship dense in onnxruntime: 1.50x")
    assert (verdict["runtime"], verdict["command"]) == ("onnxruntime", "write dense")
    assert rival["text"] == "The quickest in torch is dense, and dense in onnxruntime has 2.50x its speed."
    assert texts(in_torch, floats)[0].startswith("For speed, ship the float model in onnxruntime")
    assert winners(in_torch, in_onnxruntime("baseline", 3.0, 1000, rel_error=0.9))["speed"] == "dense"
    assert texts(in_onnxruntime("baseline", 9.9, 1000)) == [NOTHING]


@pytest.mark.parametrize(
    ("agreement", "ships", "sentence"),
    [
        ((0.875, 0.53, 0.98), False, "Do not ship v: the output may be damaged (too few samples to tell by"),
        ((1, 0.68, 1), True, "The quality of v is not certain: too few samples to tell by"),
    ],
)
def test_too_few_samples_are_no_verdict(agreement, ships, sentence):
    rows = row("baseline", weight_bytes=100), row("v", weight_bytes=30, top1_agreement=agreement)
    text = " ".join(str(report_of(*rows)).split())
    assert sentence in text and ("For size, ship v" in text) == ships and "badly" not in text


def test_one_sample_is_too_few_and_has_no_interval_to_show():
    result = variant("v", 2.0)
    cosine = Metric("cosine", 0.9995, low=-1, high=1, count=1)
    verdict, caution = texts(replace(result, metrics={**result.metrics, "cosine": cosine}))
    assert verdict.endswith("cosine 0.9995.")
    assert caution.endswith("too few samples to tell by cosine; about 30 would do.")
