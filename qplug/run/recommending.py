"""Says which variant to ship for speed and which for size, what each costs, and why others are not named."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qplug.measure.judge import damage, deciding_quality, doubt, is_past_limit
from qplug.measure.metrics import DECODE, DEVICE, EAGER, LABELLED, label, percent, ratio, show, size
from qplug.records import Metric
from qplug.report.columns import value
from qplug.report.document import Advice
from qplug.results import BASELINE, Result
from qplug.run.lineup import CHOSEN
from qplug.run.ranking import (
    CLOCKS_IN_ORDER,
    MAX_BYTES_KEPT,
    best_in_each_runtime,
    bytes_kept,
    decoding_fault,
    is_reference,
    is_slower,
    quickest,
    served_time,
    size_metric,
    smallest,
)
from qplug.runtime import TORCH, row_name

# Of a variant's bytes. A tied table counts as the head.
_MUCH_IN_TABLES = 0.3
_LEFT_IN_TABLES = ("embedding tables", "protected output head")


def recommend(results: Sequence[Result], workload: Mapping[str, Any]) -> list[Advice]:
    """Say what to ship, of the rows of one shape."""
    usable = _usable(results)
    if not _compared(results) and len({row.runtime for row in usable}) < 2:
        return []
    checkpoint = checkpoint_bytes(workload)
    for_speed = next(iter(quickest(usable, results)), None)
    for_size = smallest([row for row in usable if beats_checkpoint(row, checkpoint)], results)
    if for_speed is None and for_size is None:
        return [Advice("Nothing beats the baseline, so keep the model as it is.")]
    if for_speed is for_size:
        return [_ship(("speed", "size"), for_speed, results, checkpoint)]
    return [
        _ship(("speed",), for_speed, results, checkpoint),
        _ship(("size",), for_size, results, checkpoint),
    ]


def caution(results: Sequence[Result], workload: Mapping[str, Any]) -> Iterator[str]:
    """Why variants of one shape were passed over, and what the verdict rests on that may not hold."""
    objections: dict[str | None, list[Result]] = defaultdict(list)
    for result in _compared(results):
        objections[_objection(result, results)].append(result)
    usable = objections.pop(None, [])
    yield from _rivals(results)
    yield from _speed_cautions(usable, results)
    yield from checkpoint_cautions(usable, results, workload)
    for reason, rows in objections.items():
        yield f"Do not ship {_names(rows, 'or')}: {reason}."
    for text in dict.fromkeys(filter(None, map(doubt, usable))):
        names = _names([row for row in usable if doubt(row) == text], "and")
        yield f"The quality of {names} is not certain: {text}."
    if usable and all(map(_leaves_much_in_tables, usable)):
        yield "Much of this model is embedding tables; add :embeddings=true to a variant to shrink them."
    if not (usable or objections):
        return
    if chosen := workload.get(CHOSEN):
        yield f"qplug chose {chosen.replace(',', ', ')} for this model; name others as --backends."
    if workload.get("random_weights"):
        yield "The weights are random, so judge quality on a trained model."
    elif "inputs" in workload and "samples" not in workload:
        yield f"Quality was measured on {workload['inputs']}; give your own as --data."


def _rivals(results: Sequence[Result]) -> Iterator[str]:
    """Say what ties with the quickest row, and how far behind it the other runtimes are."""
    usable = _usable(results)
    if not (leaders := quickest(usable, results)):
        return
    winner, *level = leaders
    if level:
        yield f"In speed, {_name(winner)} ties with {_names(level, 'and')}."
    for rival, *_ in best_in_each_runtime(usable, results).values():
        own, theirs = served_time(winner), served_time(rival)
        if own and theirs and rival.runtime != winner.runtime and is_slower(rival, winner):
            yield (
                f"The quickest in {rival.runtime} is {_called(rival)}, "
                f"and {_name(winner)} has {ratio(theirs.value / own.value)} its speed."
            )


def _speed_cautions(usable: Sequence[Result], results: Sequence[Result]) -> Iterator[str]:
    gaining = [
        row for row in usable if any((value(row, clock.speedup) or 0) > 1 for clock in CLOCKS_IN_ORDER)
    ]
    for row in gaining:
        if fault := decoding_fault(row, results):
            yield f"{_name(row)} is quicker on a prompt, but {fault}."
    eligible = [row for row in gaining if not decoding_fault(row, results)]
    if not eligible or best_in_each_runtime(eligible, results):
        return
    names = _names(eligible, "and")
    if all(metric.low is None for row in eligible for metric in row.metrics.values() if metric.unit == "x"):
        yield f"One timing cannot show the gain in speed of {names}; raise --repeats."
    else:
        yield f"In speed, the baseline ties with {names}: the gain is within the noise; raise --repeats."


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


def _compared(results: Sequence[Result]) -> list[Result]:
    """The variants that ran, if a reference did too."""
    ran = [result for result in results if result.status == "ok"]
    return [result for result in ran if not is_reference(result)] if any(map(is_reference, ran)) else []


def _usable(results: Sequence[Result]) -> list[Result]:
    """List the rows that could be shipped, with the float model in each runtime that computes it rightly."""
    baselines = [row for row in results if row.variant == BASELINE and row.status == "ok" and not damage(row)]
    return baselines + [row for row in _compared(results) if not _objection(row, results)]


def _leaves_much_in_tables(result: Result) -> bool:
    left = sum(result.left_bytes.get(reason, 0) for reason in _LEFT_IN_TABLES)
    return left > _MUCH_IN_TABLES * (value(result, "weight_bytes") or math.inf)


def _names(results: Sequence[Result], conjunction: str) -> str:
    return f" {conjunction} ".join(map(_name, results))


def _name(result: Result) -> str:
    return row_name(_called(result), result.runtime)


def _called(result: Result) -> str:
    return "the float model" if result.variant == BASELINE else result.variant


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
        elif not checkpoint and each == name and (kept := bytes_kept(result, results, name)):
            fact += f" ({percent(kept)} of the original)"
        facts.append(fact)
    names = [metric.name for metric in deciding_quality(result)]
    names += [name + ending for name in LABELLED for ending in ("", "_change")]
    quality = [result.metrics[name] for name in dict.fromkeys(names) if name in result.metrics]
    return ", ".join([*facts, *map(_spelled, quality)])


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
    text = f"{purpose}, ship {_name(winner)}: {costs_of(winner, results, checkpoint)}."
    runtime = None if winner.runtime == TORCH else winner.runtime
    return Advice(text, goals, winner.variant, winner.command, runtime=runtime)


def _objection(result: Result, results: Sequence[Result]) -> str | None:
    if cause := damage(result):
        return f"the output is badly damaged ({cause})"
    if not deciding_quality(result):
        return "the quality was not measured"
    if is_past_limit(result) and (text := doubt(result)):
        return f"the output may be damaged ({text})"
    # Either size will do, since a quick variant may hold a second copy of small weights.
    shares = [bytes_kept(result, results, name) for name in ("weight_bytes", "disk_bytes")]
    if min(filter(None, shares), default=0) > MAX_BYTES_KEPT:
        return "next to nothing was compressed"
    return None
