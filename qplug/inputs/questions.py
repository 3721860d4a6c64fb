"""Reads the multiple-choice questions of a `--tasks` file. This imports no torch."""

from __future__ import annotations

import itertools
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qplug.errors import UsageError
from qplug.inputs.json_records import read_records
from qplug.records import Settings

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ANSWER_FIELDS = ("answer", "label", "gold")
_EXAMPLE = '{"question": "2 + 2 =", "choices": ["3", "4"], "answer": 1}'


@dataclass(frozen=True)
class Question:
    """`answer` is the index of the right choice."""

    question: str
    choices: tuple[str, ...]
    answer: int


def read_tasks(settings: Settings) -> dict[str, list[Question] | None]:
    """Each item of `--tasks`, with its first `--task-samples` questions if it is a file and else `None`."""
    if settings.tasks is None:
        if settings.task_samples:
            raise UsageError("--task-samples limits the questions of --tasks; give that too")
        return {}
    if not (names := task_names(settings.tasks)):
        raise UsageError("--tasks names no task; give lm-eval's names or a .jsonl file of questions")
    return {
        name: _read(Path(name), settings.task_samples) if is_question_file(name) else None for name in names
    }


def task_names(tasks: str) -> list[str]:
    return [name.strip() for name in tasks.split(",") if name.strip()]


def is_question_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _read(path: Path, most: int | None) -> list[Question]:
    questions = [_question(place, record) for place, record in itertools.islice(read_records(path), most)]
    if not questions:
        raise UsageError(f"{path} holds no questions; give each a line such as {_EXAMPLE}")
    return questions


def _question(place: str, record: Any) -> Question:
    fields = record if isinstance(record, dict) else {}
    text, choices = fields.get("question"), fields.get("choices")
    answer = next((fields[name] for name in _ANSWER_FIELDS if name in fields), None)
    if not (isinstance(text, str) and isinstance(choices, list)) or answer is None:
        raise UsageError(f"{place}: write a question as {_EXAMPLE}")
    if len(choices) < 2 or not all(isinstance(choice, str) and choice.strip() for choice in choices):
        raise UsageError(f'{place}: "choices" must hold two or more texts, each in quotes and none empty')
    # A choice's own text comes last, so that it wins where it is a letter too.
    spellings = [*zip(string.ascii_uppercase, range(len(choices)), strict=False)]
    spellings += [(choice, index) for index, choice in enumerate(choices)]
    index = dict(spellings).get(answer) if isinstance(answer, str) else answer
    # A table's writer may have made a float of it.
    if index is None or isinstance(index, bool) or index not in range(len(choices)):
        raise UsageError(
            f"{place}: the answer {answer!r} is none of the choices; give its text, its capital letter, "
            f"or a number from 0 to {len(choices) - 1} without quotes"
        )
    return Question(text, tuple(choices), int(index))
