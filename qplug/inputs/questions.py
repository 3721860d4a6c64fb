"""Reads the multiple-choice questions of a `--tasks` file. This imports no torch."""

from __future__ import annotations

import itertools
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qplug.errors import UsageError
from qplug.inputs.json_records import read_records
from qplug.inputs.text_files import normalized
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
    entries = [_entry(place, record) for place, record in itertools.islice(read_records(path), most)]
    if not entries:
        raise UsageError(f"{path} holds no questions; give each a line such as {_EXAMPLE}")
    # A file writes its answers in one way, so the plain ones settle those that can be read in two.
    ways = [set(entry.readings) for entry in entries if isinstance(entry.answer, str)]
    common = set.intersection(*ways) if ways else set()
    return [Question(entry.question, entry.choices, _right_index(entry, common)) for entry in entries]


@dataclass(frozen=True)
class _Entry:
    """`readings` has the index that `answer` means as "an index", "a letter" or "a text", where it can."""

    place: str
    question: str
    choices: tuple[str, ...]
    answer: Any
    readings: dict[str, int]


def _entry(place: str, record: Any) -> _Entry:
    fields = (
        {key.strip().casefold(): each for key, each in record.items()} if isinstance(record, dict) else {}
    )
    text, choices = fields.get("question"), fields.get("choices")
    answer = next((fields[name] for name in _ANSWER_FIELDS if fields.get(name) is not None), None)
    if not (isinstance(text, str) and isinstance(choices, list)) or answer is None:
        lacking = "question" if not isinstance(text, str) else "answer" if answer is None else "choices"
        raise UsageError(
            f'{place}: "{lacking}" is missing or of another type; write a question as {_EXAMPLE}'
        )
    if len(choices) < 2 or not all(isinstance(choice, str) and choice.strip() for choice in choices):
        raise UsageError(f'{place}: "choices" must hold two or more texts, each in quotes and none empty')
    texts = tuple(map(normalized, choices))
    if not (readings := _readings(answer, texts)):
        raise UsageError(
            f"{place}: the answer {answer!r} is none of the choices; give its text, its letter, "
            f"or a number from 0 to {len(choices) - 1}"
        )
    return _Entry(place, normalized(text), texts, answer, readings)


def _readings(answer: Any, choices: tuple[str, ...]) -> dict[str, int]:
    indices = range(len(choices))
    if not isinstance(answer, str):
        # A table's writer may have made a float of it.
        return {"an index": int(answer)} if answer in indices and not isinstance(answer, bool) else {}
    written = normalized(answer).strip()
    spellings = {
        "a text": [choice.strip() for choice in choices],
        "a letter": list(string.ascii_uppercase[: len(choices)]),
        "an index": [f"{index}.0" if written.endswith(".0") else str(index) for index in indices],
    }
    readings = {way: each.index(written) for way, each in spellings.items() if written in each}
    # Choices may differ only in their spaces.
    if answer in choices:
        readings["a text"] = choices.index(answer)
    if not readings and (letter := written.strip("().").upper()) in spellings["a letter"]:
        return {"a letter": spellings["a letter"].index(letter)}
    return readings


def _right_index(entry: _Entry, common: set[str]) -> int:
    readings = {way: index for way, index in entry.readings.items() if way in common} or entry.readings
    if len(indices := set(readings.values())) > 1:
        meanings = ", and ".join(f"{entry.choices[index]!r} as {way}" for way, index in readings.items())
        raise UsageError(
            f"{entry.place}: the answer {entry.answer!r} means {meanings}; "
            "give the right choice's index from 0, without quotes"
        )
    return indices.pop()
