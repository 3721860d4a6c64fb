"""Says which variant to ship for speed and which for size, what each costs, and why others are not named."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qplug.measure.judge import SLOWER_BELOW, damage, deciding_quality
from qplug.measure.metrics import DECODE, DEVICE, EAGER, Clock, label, percent, show, size
from qplug.measure.statistics import MIN_SAMPLES
from qplug.records import Metric
from qplug.report.columns import value
from qplug.report.document import Advice
from qplug.results import BASELINE, Result

# The clock nearest to how a model is served comes first.
CLOCKS_IN_ORDER = (DECODE, DEVICE, EAGER)
# A model that keeps more of its bytes than this is not worth the change.
MAX_BYTES_KEPT = 0.9
# The range of a few timings is no 95% interval, so such a win must be this large in each of them.
_CLEAR_WIN = 1.1
# Of a variant's bytes. A tied table counts as the head.
_MUCH_IN_TABLES = 0.3
_LEFT_IN_TABLES = ("embedding tables", "protected output head")


def is_reference(result: Result) -> bool:
    """Whether the row is the one that others are compared with: the baseline, or an uncompressed export."""
    return result.variant == BASELINE or value(result, "disk_ratio") == 1


def size_metric(results: Sequence[Result]) -> str:
    """Exported models have a size on disk only, and that is then the one size that all rows share."""
    return "disk_bytes" if any("disk_ratio" in result.metrics for result in results) else "weight_bytes"


def recommend(results: Sequence[Result], workload: Mapping[str, Any]) -> list[Advice]:
    """Say what to ship, of the rows of one shape."""
    if not (variants := _compared(results)):
        return []
    usable = [result for result in variants if not _objection(result, results)]
    checkpoint = checkpoint_bytes(workload)
    fastest = _fastest([result for result in usable if not decoding_fault(result, results)])
    smallest = _smallest([result for result in usable if beats_checkpoint(result, checkpoint)], results)
    if fastest is None and smallest is None:
        return [Advice("Nothing beats the baseline, so keep the model as it is.")]
    if fastest is smallest:
        return [_ship(("speed", "size"), fastest, results, checkpoint)]
    return [_ship(("speed",), fastest, results, checkpoint), _ship(("size",), smallest, results, checkpoint)]


def caution(results: Sequence[Result], workload: Mapping[str, Any]) -> Iterator[str]:
    """Why variants of one shape were passed over, and what the verdict rests on that may not hold."""
    objections: dict[str | None, list[Result]] = defaultdict(list)
    for result in _compared(results):
        objections[_objection(result, results)].append(result)
    usable = objections.pop(None, [])
    yield from _speed_cautions(usable, results)
    yield from checkpoint_cautions(usable, results, workload)
    for reason, rows in objections.items():
        yield f"Do not ship {_names(rows, 'or')}: {reason}."
    if usable and all(map(_leaves_much_in_tables, usable)):
        yield "Much of this model is embedding tables; add :embeddings=true to a variant to shrink them."
    if not (usable or objections):
        return
    if workload.get("random_weights"):
        yield "The weights are random, so judge quality on a trained model."
    elif "inputs" in workload and "samples" not in workload and workload.get("task") != "speech":
        yield f"Quality was measured on {workload['inputs']}; give your own as --data."


def _speed_cautions(usable: Sequence[Result], results: Sequence[Result]) -> Iterator[str]:
    gaining = [
        row for row in usable if any((value(row, clock.speedup) or 0) > 1 for clock in CLOCKS_IN_ORDER)
    ]
    for row in gaining:
        if fault := decoding_fault(row, results):
            yield f"{row.variant} is quicker on a prompt, but {fault}."
    eligible = [row for row in gaining if not decoding_fault(row, results)]
    if eligible and not _fastest(eligible):
        yield f"The gain in speed of {_names(eligible, 'and')} is within the noise; raise --repeats."


def checkpoint_cautions(
    usable: Sequence[Result], results: Sequence[Result], workload: Mapping[str, Any]
) -> Iterator[str]:
    """Say which variants are hardly smaller than the user's checkpoint, and what made them so."""
    checkpoint = checkpoint_bytes(workload)
    if checkpoint and (large := [row for row in usable if not beats_checkpoint(row, checkpoint)]):
        yield f"Beside your checkpoint of {size(checkpoint)}, {_names(large, 'or')} saves little or nothing."
    was_widened = any(
        (value(row, "weight_bytes") or 0) > (checkpoint or math.inf) for row in results if is_reference(row)
    )
    if usable and was_widened and workload.get("dtype") == "float32":
        yield "The model was widened to float32; with --dtype auto, what is not compressed keeps its size."


def checkpoint_bytes(workload: Mapping[str, Any]) -> float | None:
    """Return the size of the user's checkpoint, which is stated only where the baseline's differs."""
    stated = workload.get("checkpoint_bytes")
    return stated if isinstance(stated, int | float) and stated > 0 else None


def beats_checkpoint(result: Result, checkpoint: float | None) -> bool:
    stored = value(result, "disk_bytes") or value(result, "weight_bytes") or 0
    return checkpoint is None or stored <= MAX_BYTES_KEPT * checkpoint


def decoding_fault(result: Result, results: Sequence[Result]) -> str | None:
    """Say why a model that writes is no choice for speed, whatever it gains on a prompt."""
    if (speedup := value(result, DECODE.speedup)) is not None:
        return "decodes more slowly than the baseline" if speedup < SLOWER_BELOW else None
    return "its decoding was not timed" if value(_reference_of(result, results), DECODE.time) else None


def _compared(results: Sequence[Result]) -> list[Result]:
    """The variants that ran, if a reference did too."""
    ran = [result for result in results if result.status == "ok"]
    return [result for result in ran if not is_reference(result)] if any(map(is_reference, ran)) else []


def _leaves_much_in_tables(result: Result) -> bool:
    left = sum(result.left_bytes.get(reason, 0) for reason in _LEFT_IN_TABLES)
    return left > _MUCH_IN_TABLES * (value(result, "weight_bytes") or math.inf)


def _names(results: Sequence[Result], conjunction: str) -> str:
    return f" {conjunction} ".join(result.variant for result in results)


def costs_of(result: Result, results: Sequence[Result], checkpoint: float | None = None) -> str:
    """Give its speed, its size and its quality, as a sentence without an ending.

    checkpoint: the bytes of the user's own, where they differ from the baseline's.
    """
    facts = _speeds(result)
    name = size_metric(results)
    # A model may hold more to run than it stores.
    sizes = {each: held for each in (name, "disk_bytes") if (held := value(result, each))}
    for each, held in sizes.items():
        fact = f"{size(held)} {'on disk' if each == 'disk_bytes' else 'of weights'}"
        if checkpoint and each == list(sizes)[-1]:
            fact += f" ({percent(held / checkpoint)} of your checkpoint)"
        elif not checkpoint and each == name and (kept := _bytes_kept(result, results, name)):
            fact += f" ({percent(kept)} of the original)"
        facts.append(fact)
    accuracies = [result.metrics[name] for name in ("accuracy", "accuracy_change") if name in result.metrics]
    return ", ".join([*facts, *map(_spelled, [*deciding_quality(result), *accuracies])])


def _speeds(result: Result) -> list[str]:
    """Each clock's speed-up, with what a user must do to get it."""
    loop = " through qplug.graphed" if "graphed_tokens_per_s" in result.metrics else ""
    call = " on a prompt" if DECODE.speedup in result.metrics else ""
    mode = " in eager mode" if DEVICE.speedup in result.metrics else ""
    ways = {DECODE: f" in decoding{loop}", DEVICE: f"{call} under graph replay", EAGER: call + mode}
    speeds: list[str] = []
    for clock in CLOCKS_IN_ORDER:
        if speedup := result.metrics.get(clock.speedup):
            speeds.append(show(speedup) + ("" if speeds else " the baseline's speed") + ways[clock])
    return speeds


def _spelled(metric: Metric) -> str:
    name, decibels, _ = label(metric.name).partition(" dB")
    return f"{name} {show(metric).removesuffix('*')}{decibels}{' (simulated)' * metric.simulated}"


def _ship(
    goals: tuple[str, ...], winner: Result | None, results: Sequence[Result], checkpoint: float | None
) -> Advice:
    purpose = f"For {' and for '.join(goals)}"
    if winner is None:
        is_timed = any(clock.speedup in result.metrics for result in results for clock in CLOCKS_IN_ORDER)
        is_known = is_timed or goals != ("speed",)
        return Advice(
            f"{purpose}, {'nothing beats' if is_known else 'nothing was timed beside'} the baseline."
        )
    text = f"{purpose}, ship {winner.variant}: {costs_of(winner, results, checkpoint)}."
    return Advice(text, goals, winner.variant, winner.command)


def _objection(result: Result, results: Sequence[Result]) -> str | None:
    if cause := damage(result):
        return f"the output is badly damaged ({cause})"
    if not deciding_quality(result):
        return "the quality was not measured"
    # Either size will do, since a quick variant may hold a second copy of small weights.
    shares = [_bytes_kept(result, results, name) for name in ("weight_bytes", "disk_bytes")]
    if min(filter(None, shares), default=0) > MAX_BYTES_KEPT:
        return "next to nothing was compressed"
    return None


def _fastest(usable: Sequence[Result]) -> Result | None:
    for clock in CLOCKS_IN_ORDER:
        if winners := [result for result in usable if _beats_the_noise(result, clock)]:
            return max(winners, key=lambda result: result.metrics[clock.speedup].value)
    return None


def _beats_the_noise(result: Result, clock: Clock) -> bool:
    speedup = result.metrics.get(clock.speedup)
    if speedup is None or speedup.low is None:
        return False
    return speedup.low > (_CLEAR_WIN if 0 < len(speedup.samples) < MIN_SAMPLES else 1)


def _smallest(usable: Sequence[Result], results: Sequence[Result]) -> Result | None:
    name = size_metric(results)
    smaller = [result for result in usable if (_bytes_kept(result, results, name) or 1) <= MAX_BYTES_KEPT]
    return min(smaller, key=lambda result: result.metrics[name].value, default=None)


def _reference_of(result: Result, results: Sequence[Result]) -> Result | None:
    is_export = "disk_ratio" in result.metrics
    return next(
        (row for row in results if is_reference(row) and ("disk_ratio" in row.metrics) == is_export), None
    )


def _bytes_kept(result: Result, results: Sequence[Result], name: str) -> float | None:
    own, whole = value(result, name), value(_reference_of(result, results), name)
    return own / whole if own and whole else None
