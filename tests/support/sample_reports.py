"""Made-up reports of every kind, for the tests of the writers."""

from dataclasses import replace
from itertools import product

from qplug import Metric, Report, Result
from qplug.measure.judge import judge
from qplug.results import Generation, LayerCounts, LayerError, Tuning

MACHINE = {"device": "Example GPU", "torch": "2.13.0", "qplug": "0.1.0", "git_sha": "abc"}
MARKUP = "<img src=x onerror=document.title='ran'> | *a* _b_ `c` [d](e) ~~f~~ &amp; $g$ \\ </td></script>"


def row(variant, implementation=None, *, case=None, layers=None, **figures):
    """A good row. A figure is a value, or (value, low, high)."""
    metrics = {
        name: Metric(name, figure[0], low=figure[1], high=figure[2])
        if isinstance(figure, tuple)
        else Metric(name, figure)
        for name, figure in figures.items()
    }
    return Result(variant, "ok", implementation=implementation, layers=layers, metrics=metrics, case=case)


def report_of(*results, kind="run", **workload):
    return Report(MACHINE, {"model": "unet", "dtype": "float16", "seed": 0, **workload}, results, kind)


def within(value, share=0.01):
    return (value, value * (1 - share), value * (1 + share))


def run_report():
    def variant(name, implementation, quantized, eager, device, weights, error, psnr):
        clocks = {"latency_ms": within(40 / eager), "speedup": within(eager)}
        if device:
            clocks |= {"device_ms": within(20 / device), "device_speedup": within(device)}
        result = row(
            name,
            implementation,
            layers=LayerCounts(
                quantized, {"protected": 26, "fewer than 640 input features": 256 - quantized}
            ),
            weight_bytes=weights,
            peak_memory_bytes=weights + 900_000_000,
            rel_error=error,
            psnr_db=psnr,
            nonfinite=0,
            **clocks,
        )
        return judge(result, random_weights=True)

    return report_of(
        row("baseline", "torch", latency_ms=within(40.0), device_ms=within(20.0), weight_bytes=1_730_000_000),
        variant("dense", "sm90", 250, 1.05, 1.6, 900_000_000, 0.012, 52.0),
        variant(
            "sparse:layers=linear:protect=false:min_k=640", "sm90", 170, 1.1, 1.8, 620_000_000, 0.31, 21.0
        ),
        variant("bnb", "bitsandbytes", 194, 0.22, None, 1_450_000_000, 0.02, 47.0),
        Result("other", "failed", reason="the worker died of SIGSEGV"),
        Result("missing", "skipped", reason="needs a library: pip install library"),
        batch=6,
    )


def tune_report():
    worst = tuple(
        LayerError(f"up_blocks.{index}.resnets.0.conv_shortcut", "dense", share, chosen)
        for index, (share, chosen) in enumerate([(0.9, "baseline"), (0.06, "baseline"), (0.01, "dense")])
    )
    recipe = {"*": "dense", "up_blocks.[01].*.conv_shortcut": "baseline"}
    uniform = run_report()
    tuned = row(
        "tuned", "sm90", latency_ms=39.0, speedup=within(1.03), weight_bytes=910_000_000, rel_error=0.004
    )
    tuning = Tuning("size", "rel_error", 0.005, "tuned", recipe, worst)
    return Report(MACHINE, uniform.workload, (*uniform.results, tuned), tuning=tuning)


def language_report():
    """All that a language model on a GPU can have, with two tasks."""

    def variant(name, gain, kl):
        figures = {"kl": within(kl), "top1_agreement": within(0.9), "rel_error": 0.1, "psnr_db": 30.0}
        for time, speedup in (("latency_ms", ""), ("device_ms", "device_"), ("decode_step_ms", "decode_")):
            figures |= {time: 20 / gain, f"baseline_{time}": 20.0, f"{speedup}speedup": within(gain)}
        for task in ("", ":hellaswag", ":arc_challenge"):
            figures |= {f"accuracy{task}": within(0.5), f"accuracy_change{task}": (-0.11, -0.25, 0.13)}
        figures |= dict.fromkeys(["graphed_tokens_per_s", "decode_tokens_per_s", "first_token_ms"], 400.0)
        figures |= dict.fromkeys(["weight_bytes", "disk_bytes", "peak_memory_bytes"], int(16e9 / gain))
        result = row(name, "sm90", perplexity=9.0, coverage=0.9, load_s=1.0, quantize_s=90.0, **figures)
        command = f"qplug quantize --model org/name --backend {name} --prompt 'two  spaces' --out {'a' * 90}"
        return replace(result, command=command, generations=(Generation("Why?", f"{MARKUP}\n  by {name}"),))

    baseline = row("baseline", "torch", latency_ms=20.0, decode_step_ms=20.0, weight_bytes=int(16e9))
    return report_of(
        replace(baseline, generations=(Generation("Why?", "Because."),)),
        variant("dense", 1.5, 0.002),
        variant("int4:method=nearest:embeddings=true:group=64", 2.6, 0.1),
        variant("int4:method=nearest:embeddings=true:group=32", 2.45, 0.095),
    )


def cell(variant, implementation, case, baseline_ms, speedup, **figures):
    """One case of a grid, in which eager time gains half as much as device time."""
    clocks = {"latency_ms": 2 * baseline_ms / speedup, "device_ms": baseline_ms / speedup}
    if variant != "baseline":
        clocks |= {"speedup": within(speedup / 2), "device_speedup": within(speedup)}
    return judge(row(variant, implementation, case=case, **clocks, **figures))


def linear_report():
    results = []
    for (k, n), (m, speedup) in product([(1280, 5120), (640, 640)], [(32, 0.5), (4096, 8.0)]):
        case = {"k": k, "n": n, "m": m}
        results += [
            cell("baseline", "torch", case, 0.08, 1, weight_bytes=2 * k * n, tops=600.0),
            cell("dense", "sm90", case, 0.08, speedup, weight_bytes=k * n, tops=900.0, rel_error=0.01),
        ]
    return report_of(*results, kind="linear")


def bsr_report():
    """Ours wins at 50% by chance, loses at 70%, and wins from 80% on. torch's never does."""
    results = []
    for block, (sparsity, speedup) in product([32, 64], [(0.5, 1.1), (0.7, 0.9), (0.8, 1.5), (0.99, 6.0)]):
        case = {"size": 4096, "batch": 64, "seq_len": 256, "block": block, "sparsity": sparsity}
        results += [
            cell("baseline", "torch", case, 0.75, 1),
            cell("bsr:kernel=torch", "torch BSR", case, 0.75, speedup / 8, rel_error=3e-4),
            cell("bsr:kernel=sparse", "sm90", case, 0.75, speedup, rel_error=2e-4),
        ]
    return report_of(*results, kind="bsr")


def matvec_report():
    results = []
    for tensor, n, time in [("self_attn.q_proj", 4096, 0.016), ("mlp.gate_proj", 11008, 0.036)]:
        case = {"layer": 0, "tensor": tensor, "n": n, "k": 4096, "outliers": 0.0104}
        results.append(cell("baseline", "torch", case, time, 1))
        for variant, speedup in [("spqr:layout=csr", 2.0), ("spqr:layout=ptcsr", 2.5), ("bnb:kind=nf4", 1.4)]:
            results.append(cell(variant, "cuda", case, time, speedup, rel_error=3e-4))
    return report_of(*results, kind="matvec")


def coreml_report():
    def variant(bits, share, psnr):
        metrics = [Metric("disk_bytes", int(143e6 * share)), Metric("disk_ratio", share, "x")]
        metrics.append(Metric("psnr_db", psnr, simulated=True))
        absent = dict.fromkeys(["latency_ms", "load_s"], "Core ML predicts only on macOS")
        by_name = {metric.name: metric for metric in metrics}
        return judge(Result(f"coreml:nbits={bits}", "ok", None, "mlpackage", metrics=by_name, absent=absent))

    return report_of(variant("none", 1.0, 100.0), variant(4, 0.25, 26.8))


def markup_report():
    """Markup, formulas and terminal escapes in every place that takes a user's or a plugin's text."""
    good = row(MARKUP, MARKUP, latency_ms=1.0, speedup=2.0, weight_bytes=10, rel_error=0.1, **{MARKUP: 1.0})
    results = (
        row("baseline", latency_ms=2.0, weight_bytes=20),
        good,
        Result("=1+1", "failed", reason=f"@SUM(A1)\n\x1b[2J{MARKUP}"),
        Result("1. item", "skipped", reason="see https://example.invalid/ or www.example.invalid"),
    )
    tuning = Tuning("size", "kl", 0.1, MARKUP, {MARKUP: MARKUP}, (LayerError(MARKUP, MARKUP, 1.0, MARKUP),))
    return Report({"device": MARKUP}, {"model": MARKUP}, results, warnings=(MARKUP,), tuning=tuning)


ALL = [
    run_report,
    language_report,
    tune_report,
    linear_report,
    bsr_report,
    matvec_report,
    coreml_report,
    markup_report,
    report_of,
]
