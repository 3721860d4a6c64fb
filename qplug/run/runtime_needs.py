"""Fits a workload to the other runtimes of a run, so that all rows can be compared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from qplug.errors import UsageError
from qplug.inputs.text import PASSAGE
from qplug.records import Workload
from qplug.run.decode_timing import timed_prompt
from qplug.runtime import Runtime

# The built-in text fills a few windows of this length, which give an interval.
_PASSAGE_WINDOW = 64


def check_tasks(runtimes: Mapping[str, Runtime], workload: Workload, ref: str) -> None:
    for name, runtime in runtimes.items():
        if workload.task not in runtime.tasks:
            raise UsageError(
                f"{name} runs models for the tasks {', '.join(runtime.tasks)}, and the task of {ref} is "
                f"{workload.task}; leave it out of --runtime"
            )


def scored_alike(workload: Workload, runtimes: Mapping[str, Runtime]) -> Workload:
    """Have every row score the same tokens. A server gives no logits, so it needs a text without `--data`."""
    if workload.task != "causal-lm" or not runtimes:
        return workload
    share = max(runtime.context_share for runtime in runtimes.values())
    evaluation = workload.evaluation or [{"input_ids": each[None]} for each in _built_in_windows(workload)]
    return replace(workload, evaluation=evaluation, details={**workload.details, "context_share": share})


def _built_in_windows(workload: Workload) -> Tensor:
    """Return int64 [count, length]. The timed call repeats its text, which makes its end easy to predict."""
    timed = timed_prompt(workload)
    if (tokenizer := workload.companions.get("tokenizer")) is None:
        return timed
    tokens = torch.tensor(tokenizer(PASSAGE, add_special_tokens=False)["input_ids"], device=timed.device)
    length = min(_PASSAGE_WINDOW, timed.shape[1])
    return tokens[: len(tokens) // length * length].view(-1, length)
