"""Builds and measures the models of a search, in a worker. Each finished step goes in the journal."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from torch import nn

from qplug.compress.calibration.placement import block_by_block
from qplug.compress.holders import opened
from qplug.compress.planning import takes_embeddings
from qplug.compress.summary import Summary, implementation_of
from qplug.errors import UsageError
from qplug.export_format import ExportFormat
from qplug.inputs.batches import run_batch
from qplug.measure.capture import CaptureError
from qplug.measure.memory import held_bytes, stored_bytes
from qplug.measure.metrics import DECODE, DEVICE, EAGER, Clock
from qplug.records import Calibration, Metric, Workload
from qplug.registry import METRICS, load_plugin
from qplug.report.store import decode_result, encode_result
from qplug.results import BASELINE, Result
from qplug.run.compressing import compress, variant_of
from qplug.run.inspection import Candidate
from qplug.run.measure_model import ModelMeter
from qplug.run.piecewise import Piecewise, sharing_files
from qplug.run.quantizing import described_format
from qplug.run.row import Row, unchanged
from qplug.run.scoring import check_settings
from qplug.run.workloads import choose_device
from qplug.tune.effects import estimate_effects, judged_batches
from qplug.tune.estimates import loss_metric
from qplug.tune.goal import Limit, LimitMetric
from qplug.tune.job import TUNED, Tune
from qplug.tune.journal import Journal
from qplug.tune.reach import reached_layers
from qplug.tune.savings import LayerCalls, bytes_saved
from qplug.tune.strategy import Attempt, Survey, holds, milliseconds_gained, rank
from qplug.variants.recipe import Recipe
from qplug.workers.events import Send, Stage, Turn

_THIN_MARGIN = "it keeps to the limit by so little that other inputs may not"


@dataclass(frozen=True)
class _Built:
    """A compressed copy of the baseline."""

    candidate: Candidate
    model: nn.Module
    summary: Summary
    started_row: Row

    def row(self, name: str) -> Row:
        return replace(copy.deepcopy(self.started_row), variant=name)


class Evaluator:
    """Holds the baseline and at most one compressed model. `clock` is `None` for the size objective.

    `calibration` is what backends calibrate on, and what layers are chosen on. It never measures quality.
    `large` is given for a model that is too large to copy, whose blocks are then held one at a time.
    """

    def __init__(
        self,
        job: Tune,
        workload: Workload,
        calibration: Calibration,
        journal: Journal,
        send: Send,
        large: Piecewise | None = None,
    ) -> None:
        self.large = large
        self._job = job
        self._workload = workload
        self._calibration = calibration
        self._journal = journal
        self._send = send
        self._subject = BASELINE
        self._built: _Built | None = None
        self._meter = self._new_meter(*job.metrics, decoding=True, generations=True)
        self.baseline = self._remembered(BASELINE, self._measure_baseline)
        self.clock = self._choose_clock()

    @functools.cached_property
    def _quick_meter(self) -> ModelMeter:
        """Mixes are judged by the limit's metric alone: others, such as sampled images, can take minutes."""
        goal = self._job.goal
        return self._new_meter(*goal.limit.plugins, decoding=goal.objective == "decode", generations=False)

    @functools.cached_property
    def _format(self) -> ExportFormat | None:
        return described_format(self._job.goal.export, self._workload)

    @functools.cached_property
    def layer_calls(self) -> LayerCalls:
        with self.layers_shown():
            return LayerCalls(self._workload)

    @functools.cached_property
    def effect_metric(self) -> LimitMetric:
        """Name the metric by which the layers' effects are estimated."""
        own: list[LimitMetric] = [
            name for name in get_args(LimitMetric) if name == self._job.goal.limit.metric
        ]
        return own[0] if own else loss_metric(self._workload, self._calibration)

    @property
    def estimates_limit(self) -> bool:
        """Tell whether the effects are on the limit's scale. Pooling makes an output's error smaller."""
        examples = self._workload.examples
        is_pooled = examples is not None and examples.kind == "embedding"
        return self.effect_metric == self._job.goal.limit.metric and not is_pooled

    def anchored(self, limit: Limit) -> Limit:
        """Return the limit with what an unchanged model scores, and refuse one that cannot be kept."""
        # A language model's agreement is known without the minutes that its windows may take.
        if not limit.is_on_task or (limit.metric == "top1_agreement" and self._workload.task == "causal-lm"):
            return limit
        # A shallow copy shares the baseline's layers, and is measured as any variant is.
        same = copy.copy(self._workload.model)
        row = self._remembered("unchanged", lambda: self._untimed(Row(TUNED), same, self._quick_meter))
        return limit.anchored(row.metrics)

    def layers_shown(self) -> contextlib.AbstractContextManager[None]:
        """Gives the baseline the layers that variants make of experts and tables. Time no row meanwhile."""
        return opened(self._workload.model, tables=any(map(takes_embeddings, self._job.variants)))

    def survey(self, variant: str) -> Survey:
        """Measure a variant on the whole model, and then on each layer."""
        self._begin(variant, blame=variant)
        result = self._remembered(f"row {variant}", lambda: self._uniform(variant))
        if result.status != "ok":
            return Survey(result, {}, {})
        savings = None
        if self.clock is None or self.clock.speedup in result.metrics:
            with contextlib.suppress(CaptureError):
                savings = self._journal.step(f"savings {variant}", lambda: self._savings(variant, result))
        if savings is None:
            missing = "decode time" if self.clock is DECODE else "device time; --clock eager takes it in"
            warning = f"left out of the search, for it has no {missing}"
            return Survey(replace(result, warnings=(*result.warnings, warning)), {}, {})
        effects = self._journal.step(f"effects {variant}", lambda: self._effects(variant))
        if unreached := [name for name in savings if name not in effects]:
            warning = (
                f"the data never reaches {len(unreached)} of its layers, such as {unreached[0]!r}, so its "
                "quality figures leave them out, and the search leaves them as they are"
            )
            result = replace(result, warnings=(*result.warnings, warning))
        return Survey(result, effects, {name: savings[name] for name in effects}, unreached)

    def check(self, recipe: Recipe) -> Result:
        """The figures that judge a mix: the limit's metric, and its size or its speed."""

        def measure() -> Result:
            built = self._build(self._candidate(recipe))
            row, model = built.row(TUNED), built.model
            if self.clock:
                return self._quick_meter.measure(row, model)
            return self._untimed(row, model, self._quick_meter)

        self._begin("a mix")
        return self._remembered(f"mix {recipe.to_toml()}", measure)

    def finish(self, recipe: Recipe) -> tuple[Result, nn.Module]:
        """The whole row of a winner. Timing it anew removes the luck that may have made it win."""
        self._begin(TUNED)
        built = self._build(self._candidate(recipe))
        if not self._job.goal.is_timed:
            return self._untimed(built.row(TUNED), built.model, self._meter), built.model
        result = self._meter.measure(built.row(TUNED), built.model)
        # The model may have been called already, when it was checked.
        metrics = {name: metric for name, metric in result.metrics.items() if name != "first_call_s"}
        return replace(result, metrics=metrics), built.model

    def confirm(self, attempts: Sequence[Attempt], limit: Limit) -> tuple[Recipe, nn.Module, Result] | None:
        """The best model whose own row keeps to the limit, and that row."""
        for attempt in rank(attempts, self.baseline, self.clock):
            result, model = self.finish(attempt.recipe)
            if holds(limit, result):
                thin = [_THIN_MARGIN] if limit.cautious_load(result.metrics) > 1 else []
                notes = (f"this is {attempt.name}", *result.notes)
                return attempt.recipe, model, replace(result, warnings=(*result.warnings, *thin), notes=notes)
        return None

    def build(self, recipe: Recipe) -> tuple[nn.Module, str | None]:
        """The model of a recipe, which `finish` then takes as it is, and its calibration data's source."""
        self._begin(TUNED)
        built = self._build(self._candidate(recipe))
        if not built.summary.quantized:
            raise UsageError(built.summary.warnings[-1])
        return built.model, built.summary.calibration_source

    def built_effects(self, variant: str, layers: Collection[str], metric: LimitMetric) -> dict[str, float]:
        """Build the variant's model, and give its effects on those of the layers that the data reaches."""
        self._begin(variant, blame=variant if variant in self._job.variants else None)
        replacements = self._replacements(variant)
        with opened(self._workload.model, tables=takes_embeddings(variant)):
            reached = self._reached_in_choosing(name for name in replacements if name in layers)
            return self._effects_of({name: replacements[name] for name in reached}, metric)

    def reached_in_checking(self, model: nn.Module, layers: Iterable[str]) -> list[str]:
        """Those of a model's layers that meet the data that checks the limit."""
        return reached_layers(model, layers, lambda: self._quick_meter.add_plugin_metrics(Row(TUNED), model))

    def _measure_baseline(self) -> Result:
        if self._job.goal.is_timed:
            return self._meter.baseline()
        plugins = [load_plugin(METRICS, name) for name in self._job.metrics]
        check_settings(plugins, self._workload, self._job.model.settings)
        return self._untimed(Row(BASELINE), self._workload.model, self._meter)

    def _untimed(self, row: Row, model: nn.Module, meter: ModelMeter) -> Result:
        row.random_weights = self._workload.random_weights
        # Asking what a model runs, or what it then holds, makes the runners of all its layers at once.
        if not self.large:
            row.name_implementation(implementation_of(model))
        # What another runtime will hold does not include the copies that torch's kernels make.
        is_stored = self._job.goal.export or self.large
        row.add(Metric("weight_bytes", (stored_bytes if is_stored else held_bytes)(model), "B"))
        row.add_bits_per_weight(model)
        with block_by_block(model) if self.large else contextlib.nullcontext():
            meter.add_plugin_metrics(row, model)
        return row.result()

    def _begin(self, subject: str, blame: str | None = None) -> None:
        self._subject = subject
        self._send(Turn(blame))

    def _relay(self, event: object) -> None:
        """Stages go on, saying whose they are. Drafts of rows do not: only finished ones are remembered."""
        if isinstance(event, Stage):
            self._send(replace(event, text=f"{event.text} ({self._subject})"))

    def progress(self, text: str) -> Callable[[int, int], None]:
        return lambda done, total: self._relay(Stage(text, done, total))

    def _new_meter(self, *metrics: str, decoding: bool, generations: bool) -> ModelMeter:
        model, plugins = self._job.model, [load_plugin(METRICS, name) for name in metrics]
        device, repeats = choose_device(model.device), self._job.repeats
        return ModelMeter(
            self._workload,
            model.settings,
            device,
            plugins,
            repeats=repeats,
            send=self._relay,
            decoding=decoding,
            generations=generations,
        )

    def _choose_clock(self) -> Clock | None:
        goal, has_device_time = self._job.goal, DEVICE.time in self.baseline.metrics
        if goal.objective == "size":
            return None
        if goal.objective == "decode":
            # Layers are credited for a step by their bytes, which holds only for a GPU's graphs.
            if "graphed_tokens_per_s" not in self.baseline.metrics:
                needs = "it needs a causal language model of transformers on a CUDA GPU"
                reason = self.baseline.absent.get("graphed_tokens_per_s", needs)
                raise UsageError(
                    f"--objective decode cannot time this model ({reason}); use --objective size"
                )
            return DECODE
        if goal.clock == "device" and not has_device_time:
            reason = self.baseline.absent.get(DEVICE.time, "it needs a CUDA GPU")
            raise UsageError(f"--clock device cannot time this model ({reason}); use --clock eager")
        return DEVICE if has_device_time and goal.clock != "eager" else EAGER

    def _remembered(self, step: str, measure: Callable[[], Result]) -> Result:
        return decode_result(self._journal.step(step, lambda: encode_result(measure())))

    def _reached(self, variant: str) -> list[str]:
        """The variant's layers that meet both the data that checks the limit and the data that chooses."""
        built = self._build(Candidate(variant))
        checked = self.reached_in_checking(built.model, built.summary.quantized)
        with self.layers_shown():
            return self._reached_in_choosing(checked)

    def _reached_in_choosing(self, layers: Iterable[str]) -> list[str]:
        def choose() -> None:
            for batch in judged_batches(self._calibration.batches):
                run_batch(self._workload.model, batch)

        return reached_layers(self._workload.model, layers, choose)

    def _candidate(self, recipe: Recipe) -> Candidate:
        """Mixes are built from files, as `--recipe` builds them, so the recipe gives the very same model."""
        text = recipe.to_toml()
        path = Path(self._job.scratch, f"{hash(text)}.toml")
        path.write_text(text, encoding="utf-8")
        return Candidate(str(path), recipe=True)

    def _build(self, candidate: Candidate) -> _Built:
        """The last model is kept for the next step, and is freed before another is built."""
        if self._built is None or self._built.candidate != candidate:
            self._built = None
            gc.collect()
            large, baseline = self.large, self._workload.model
            if large:
                large.check(self._workload, variant_of(candidate), self._format, calibrated=True)
            model = sharing_files(baseline) if large else copy.deepcopy(baseline)
            row, summary = compress(
                model,
                candidate,
                lambda: self._calibration,
                self._relay,
                random_weights=self._workload.random_weights,
                device=large.lent_to if large else None,
                journal=large.journal if large else None,
            )
            row.notes += large.notes if large else []
            self._built = _Built(candidate, model, summary, row)
        return self._built

    def _uniform(self, variant: str) -> Result:
        built = self._build(Candidate(variant))
        if not built.summary.quantized:
            return unchanged(variant, built.summary)
        return self._meter.measure(built.row(variant), built.model)

    def _replacements(self, variant: str) -> dict[str, nn.Module]:
        built = self._build(Candidate(variant))
        return {name: built.model.get_submodule(name) for name in built.summary.quantized}

    def _savings(self, variant: str, uniform: Result) -> dict[str, float]:
        replacements = self._replacements(variant)
        with self.layers_shown():
            return self._saved_by(replacements, uniform)

    def _saved_by(self, replacements: dict[str, nn.Module], uniform: Result) -> dict[str, float]:
        if self.clock is None:
            return bytes_saved(self._workload.model, replacements)
        if self.clock is DECODE:
            # A step's time goes to reading weights, and a layer that is timed alone would find them in L2.
            saved = bytes_saved(self._workload.model, replacements)
            for_each_byte = milliseconds_gained(uniform, DECODE) / (abs(sum(saved.values())) or 1)
            return {name: abs(size) * for_each_byte for name, size in saved.items()}
        return self.layer_calls.milliseconds_saved(replacements, self.clock, self.progress("timing layers"))

    def _effects(self, variant: str) -> dict[str, float]:
        replacements = self._replacements(variant)
        reached = {name: replacements[name] for name in self._reached(variant)}
        with self.layers_shown():
            return self._effects_of(reached, self.effect_metric)

    def _effects_of(self, replacements: dict[str, nn.Module], metric: LimitMetric) -> dict[str, float]:
        progress = self.progress("finding each layer's effect")
        return estimate_effects(
            self._workload.model, replacements, self._calibration.batches, metric, progress
        )
