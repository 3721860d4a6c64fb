"""One recovery: its data is made while the model is still float, and it trains once that is compressed."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.calibration.blocks import Block, find_blocks
from qplug.compress.calibration.gather import calibration_mode
from qplug.compress.calibration.placement import streamed
from qplug.compress.recovery import text, trajectories
from qplug.compress.recovery.by_block import train_by_block
from qplug.compress.recovery.data import Data, given_data
from qplug.compress.recovery.job import Job, mean_loss
from qplug.compress.recovery.memory import Estimate, estimate_memory
from qplug.compress.recovery.request import Recovery
from qplug.compress.recovery.student import CompressedSite, restore, states_of
from qplug.compress.recovery.teacher import copy_modules
from qplug.compress.replace import PlannedVariant
from qplug.compress.summary import Recovered, Summary
from qplug.compress.walk import Site
from qplug.errors import QplugError, UsageError, one_line
from qplug.inputs.batches import forked_rng, run_batch
from qplug.inputs.files import CALIBRATION_SEED_OFFSET
from qplug.inputs.sampling import sample_pipeline
from qplug.inputs.text import text_workload
from qplug.layers.base import decoded_weights
from qplug.methods.distillation import divergence, squared_error
from qplug.records import Calibration, Context

# A whole model bears smaller steps on a squared error than on a KL.
_SQUARED_ERROR_RATE = 0.35
_SECONDS_BETWEEN_LINES = 5


def own_calibration(model: nn.Module, recovery: Recovery) -> Calibration:
    """For a model that is to recover, and came with no data."""
    if recovery.pipeline is not None:
        samples = sample_pipeline(recovery.pipeline, model, recovery.settings, calibration=True)
        return Calibration(samples.calls, "the pipeline's own trajectories")
    if not text.writes_text(model):
        raise UsageError(
            f"recover= needs inputs, which a {type(model).__name__} cannot sample for itself; "
            "pass calibration=, or for a denoiser recovery=qplug.Recovery(pipeline)"
        )
    sample = text_workload(copy_modules(model), None, recovery.settings).calibration
    assert sample is not None
    return sample()


class Session:
    """Make it before any layer is replaced. It keeps the float layers until it is dropped."""

    def __init__(
        self,
        model: nn.Module,
        work: Mapping[str, PlannedVariant],
        given: Sequence[Any],
        recovery: Recovery,
        context: Context,
    ) -> None:
        self._model, self._recovery, self._context = model, recovery, context
        self._work = {name: planned for name, planned in work.items() if planned.resolved.core.recover}
        self._steps = max(planned.resolved.core.recover for planned in self._work.values())
        self._progress = recovery.progress or _Lines()
        self._predicts_text = text.writes_text(model)
        try:
            self._teacher: nn.Module = copy_modules(model)
            with self._seeded(), calibration_mode(self._teacher):
                self._memory, self._data = self._prepare(given)
        except (QplugError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UsageError(f"recover= cannot copy and run the float model: {one_line(error)}") from error

    def recover(self, sites: Mapping[str, Site], summary: Summary) -> None:
        """Train the compressed layers, keep the better of before and after, and say so in the summary."""
        names = [name for name in summary.quantized if name in self._work]
        if not names:
            return
        layers = {name: CompressedSite(sites[name], self._work[name]) for name in names}
        seed = self._recovery.settings.seed
        job = Job(
            self._model, self._teacher, layers, self._data, self._steps, seed, self._context, self._progress
        )
        blocks = find_blocks(self._teacher, {name: self._teacher.get_submodule(name) for name in names})
        states, kept = states_of(layers.values()), False
        with self._seeded(), _ready_to_train(self._model), _ready_to_train(self._teacher):
            try:
                before = self._held_out_loss(blocks)
                by_block = self._train(job, blocks, summary)
                loss = "KL" if self._predicts_text else "relative squared error"
                result = Recovered(
                    self._steps, by_block, job.data.source, loss, before, self._held_out_loss(blocks)
                )
                kept = result.kept
            finally:
                if not kept:
                    restore(states)
        summary.recovered = result
        summary.notes += (str(result),)
        summary.notes += tuple(
            f"recovery left {count} of the layers as they were: {reason}"
            for reason, count in Counter(job.left.values()).items()
        )

    def _prepare(self, given: Sequence[Any]) -> tuple[Estimate, Data]:
        teacher, recovery, context = self._teacher, self._recovery, self._context

        def estimate(sample: Any) -> Estimate:
            return estimate_memory(teacher, self._work, sample, context, recovery.by_block)

        if recovery.pipeline is not None:
            memory = estimate(trajectories.one_call(recovery, teacher))
            arguments = (teacher, given, self._steps, memory, context, self._progress)
            return memory, trajectories.trajectory_data(recovery, *arguments)
        if self._predicts_text and all(map(text.is_text, given)):
            memory = estimate(text.blank_window(teacher, context.device))
            return memory, text.text_data(teacher, given, self._steps, memory, context, self._progress)
        data = given_data([_without_cache(batch) for batch in given])
        return estimate(data.training[0]), data

    def _train(self, job: Job, blocks: Sequence[Block], summary: Summary) -> bool:
        """Whether it went block by block."""
        if self._memory.by_block:
            summary.notes += (f"recovered block by block: {self._memory}",)
        else:
            share = 1 if self._predicts_text else _SQUARED_ERROR_RATE
            with contextlib.suppress(torch.OutOfMemoryError):
                job.train(job.layers, job.data.training, self._loss, "recovering", share)
                return False
            summary.notes += ("recovered block by block, since training the whole model ran out of memory",)
        train_by_block(job, blocks, max(job.data.per_step, self._memory.batches_held(job.data.samples)))
        return True

    def _loss(self, batch: Any) -> Tensor:
        with torch.no_grad():
            target = run_batch(self._teacher, batch)
        return (divergence if self._predicts_text else squared_error)(run_batch(self._model, batch), target)

    def _held_out_loss(self, blocks: Sequence[Block]) -> float:
        """Of the compressed layers themselves, in the model's own dtype."""
        self._progress("checking on held-out inputs", 0, len(self._data.held_out))
        device = self._context.device
        with streamed(self._model, blocks, device), streamed(self._teacher, blocks, device):
            return mean_loss(self._loss, self._data.held_out)

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        with forked_rng(self._context.device), torch.inference_mode(False), torch.no_grad():
            torch.manual_seed(self._recovery.settings.seed + 2 * CALIBRATION_SEED_OFFSET)
            yield


def _without_cache(batch: Any) -> Any:
    """A block that is run many times would fill one."""
    return {**batch, "use_cache": False} if isinstance(batch, Mapping) and batch.get("use_cache") else batch


@contextlib.contextmanager
def _ready_to_train(model: nn.Module) -> Iterator[None]:
    """As in calibration, and with no gradients for the model's own parameters."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        with calibration_mode(model), decoded_weights(model, "on every call"):
            yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


class _Lines:
    """Writes progress to standard error every few seconds."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, doing: str, done: int, total: int) -> None:
        if time.monotonic() - self._last >= _SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            print(f"qplug: {doing} ({done}/{total})", file=sys.stderr, flush=True)
