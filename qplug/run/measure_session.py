"""Scores and times a model that is open in another runtime, at one shape."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qplug.measure.clocks import Effort, Samples, time_eager, time_whole
from qplug.measure.metrics import DECODE, EAGER, Clock
from qplug.measure.outputs import output_metrics
from qplug.measure.sessions import LanguageSession, Session
from qplug.measure.statistics import median_metric
from qplug.records import Metric, Settings, Workload
from qplug.registry import Plugin
from qplug.run.decode_timing import RATE_PROMPT_TOKENS, positions_of, timed_prompt
from qplug.run.row import Row
from qplug.run.scoring import Scorer
from qplug.workers.events import Send, Stage

Times = Mapping[Clock, Samples]

_HOST = torch.device("cpu")
_STEPS = {"cpu": 8, "cuda": 32}
_RATE_STEPS = 32


class SessionMeter(Scorer):
    """The workload's model and inputs are on the CPU, so that the runtime has the device to itself."""

    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        device: torch.device,
        metric_plugins: Sequence[Plugin],
        repeats: int | None,
        send: Send,
    ) -> None:
        # lm-eval runs only in torch.
        super().__init__(workload, replace(settings, tasks=None), _HOST, metric_plugins, send)
        self._effort = Effort.on(device, repeats)
        self._steps = _STEPS.get(device.type, _STEPS["cuda"])

    @torch.no_grad()
    def time(self, sessions: Sequence[Session]) -> Times:
        """Time the sessions in turn."""
        self._send(Stage("timing"))
        if not isinstance(sessions[0], LanguageSession):
            # An output of another shape raises here and fails the row. In a metric plugin it would only warn.
            output_metrics(self._output(sessions[0]), self._reference)
            return {EAGER: time_eager([self._call(each) for each in sessions], _HOST, self._effort)}
        # One call times a prompt and its steps, and the clock keeps only some of the calls.
        prompt_ms: dict[float, float] = {}

        def step_ms(session: LanguageSession) -> float:
            prompt, step = session.time(self._prompts(), self._steps)
            prompt_ms[step] = prompt
            return step

        clocks = [functools.partial(step_ms, each) for each in sessions if isinstance(each, LanguageSession)]
        steps = time_whole(clocks, _HOST, self._effort)
        return {EAGER: [[prompt_ms[step] for step in each] for each in steps], DECODE: steps}

    def complete(self, row: Row, session: Session, times: Times) -> None:
        """`times` has the session's own samples, and then those of the float model in the same runtime."""
        row.random_weights = self._workload.random_weights
        row.implementation = session.implementation
        for clock, samples in times.items():
            row.add_times(clock, *samples)
        if (peak := session.peak_bytes()) is None:
            row.absent["peak_memory_bytes"] = "the runtime does not report it"
        else:
            row.add(Metric("peak_memory_bytes", peak, "B"))
        if isinstance(session, LanguageSession):
            self._add_rates(row, session, times[EAGER][0])
        self.add_plugin_metrics(row, session)
        row.notes += session.notes

    def _add_rates(self, row: Row, session: LanguageSession, prompt_ms: Sequence[float]) -> None:
        prompts = self._prompts()
        rates = [1e3 * prompts.numel() / each for each in prompt_ms]
        row.add(median_metric("prompt_tokens_per_s", rates, "tokens/s"))
        # As in torch, this rate is the one after a short prompt.
        short = prompts[:, :RATE_PROMPT_TOKENS]
        steps = [session.time(short, _RATE_STEPS)[1] for _ in range(min(3, len(prompt_ms)))]
        rates = [1e3 * len(short) / each for each in steps]
        row.add(Metric("decode_tokens_per_s", statistics.median(rates), "tokens/s", samples=tuple(rates)))

    def _prompts(self) -> Tensor:
        """Return the timed call's tokens [batch, length], with room for the steps after them."""
        tokens, positions = timed_prompt(self._workload), positions_of(self._workload)
        return tokens[:, : positions - self._steps - 1] if positions else tokens
