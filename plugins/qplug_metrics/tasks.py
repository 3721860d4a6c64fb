"""Scores a language model with lm-eval, question by question, so that two models can be paired."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import datasets
import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from torch import Tensor, nn

import qplug
from qplug_metrics.intervals import accuracies

# lm-eval's scores that call each answer right or wrong. A task is judged by the first that it has.
_SCORES = ("acc", "exact_match", "acc_norm")
_GPU_BATCH = 16

# By model, and then by task and limit. A run at several shapes asks for the same scores at each.
_known: WeakKeyDictionary[nn.Module, dict[tuple[str, int | None], Tensor]] = WeakKeyDictionary()


def check_tasks(settings: qplug.Settings) -> None:
    """Loads each task's data, so that one which cannot be had stops the command before any wait."""
    for name in [name for name, questions in qplug.read_tasks(settings).items() if questions is None]:
        manager = _manager(with_own_tasks=True)
        if name not in manager.all_tasks:
            near = difflib.get_close_matches(name, manager.all_tasks, 1)
            fix = f"did you mean {near[0]!r}?" if near else "`lm-eval ls tasks` lists them"
            raise qplug.UsageError(f"--tasks: lm-eval has no task {name!r}, nor is it a .jsonl file; {fix}")
        try:
            parts = manager.load([name])["tasks"]
        except Exception as error:
            reason = " ".join(str(error).split())
            raise qplug.UsageError(f"--tasks: lm-eval cannot load {name!r}: {reason}") from error
        if not all(part.aggregation().keys() & _SCORES for part in parts.values()):
            raise qplug.UsageError(
                f"--tasks: {name!r} has no right and wrong answers; give its text as --data"
            )


def task_metrics(
    subject: nn.Module, baseline: nn.Module, tokenizer: Any, settings: qplug.Settings
) -> list[qplug.Metric]:
    """Over all questions together, and for each task too where there are several."""
    ours, theirs = _scores(subject, tokenizer, settings), {}
    if subject is not baseline:
        with qplug.baseline_in_place(subject, baseline):
            theirs = _scores(baseline, tokenizer, settings)
    metrics = accuracies(torch.cat([*ours.values()]), torch.cat([*theirs.values()]) if theirs else None)
    if len(ours) > 1:
        # A file's folder differs between the machines of a cluster, so it is named only to tell two apart.
        stems = [Path(name).name for name in ours]
        for name, stem in zip(ours, stems, strict=True):
            metrics += accuracies(
                ours[name], theirs.get(name), f":{stem if stems.count(stem) == 1 else name}"
            )
    return metrics


def _scores(model: nn.Module, tokenizer: Any, settings: qplug.Settings) -> dict[str, Tensor]:
    """For each task, float64 [questions]: 1 for a right answer, and 0 for a wrong one."""
    known, limit = _known.setdefault(model, {}), settings.task_samples
    tasks = qplug.read_tasks(settings)
    for name, questions in tasks.items():
        if (name, limit) not in known:
            known[name, limit] = _evaluate(
                model, tokenizer, name if questions is None else _task(questions), limit
            )
    return {name: known[name, limit] for name in tasks}


def _evaluate(model: nn.Module, tokenizer: Any, task: str | dict[str, Any], limit: int | None) -> Tensor:
    batch = 1 if qplug.model_device(model).type == "cpu" else _GPU_BATCH
    # lm-eval gives the tokenizer a padding token.
    wrapped = HFLM(model, tokenizer=copy.deepcopy(tokenizer), backend="causal", batch_size=batch)
    manager = _manager(with_own_tasks=isinstance(task, str))
    results = lm_eval.simple_evaluate(
        wrapped, tasks=[task], limit=limit, bootstrap_iters=0, task_manager=manager
    )
    scores = [score for _, answers in sorted(results["samples"].items()) for score in _by_question(answers)]
    return torch.tensor(scores, dtype=torch.float64)


def _by_question(answers: Sequence[Mapping[str, Any]]) -> list[float]:
    """A task that extracts its answers in several ways is judged by the first of them."""
    first = answers[0]
    score = next(name for name in _SCORES if name in first)
    return [float(answer[score]) for answer in answers if answer["filter"] == first["filter"]]


def _task(questions: Sequence[Any]) -> dict[str, Any]:
    """The configuration of an lm-eval task. The model sees a question as it is, a space and then a choice."""
    split = datasets.Dataset.from_list([dataclasses.asdict(question) for question in questions])
    return {
        "task": "questions",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=split),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


@functools.cache
def _manager(with_own_tasks: bool) -> Any:
    """Listing lm-eval's own thousands of tasks takes seconds."""
    return TaskManager(include_defaults=with_own_tasks)
