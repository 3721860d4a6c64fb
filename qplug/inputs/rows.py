"""Reads data row by row: each row's one or more texts, and its right answer. This imports no torch."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from qplug.errors import UsageError
from qplug.inputs.columns import read_record
from qplug.inputs.conversations import Conversation
from qplug.inputs.files import SAME_DATA, TextSource
from qplug.inputs.text_files import normalized

QUERY = ("query", "positive")
PAIRS = (("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"))
TARGET = "target"
_NEGATIVE = "negative"
# Separate data sets repeat a short row now and then, but not a tenth of them.
_MAX_SHARED = 0.1


@dataclass(frozen=True)
class Columns:
    """Names the columns that a task reads.

    forms: the sets of columns that may hold a row's texts. A record with none of them is one text.
    answers: the columns that may hold its right answer.
    """

    forms: tuple[tuple[str, ...], ...] = ()
    answers: tuple[str, ...] = ()


@dataclass(frozen=True)
class TextRow:
    """Holds one row. `place` names it in messages, and `form` has the columns that its texts came from.

    answer_column: the one of `Columns.answers` that the row has. `answer` is its cell, or `None` if blank.
    positives: how many of the texts after a query are relevant to it. The rest are not.
    is_corpus_only: true for a row that was read only for its passages.
    """

    place: str
    texts: tuple[str, ...]
    form: tuple[str, ...] = ()
    answer_column: str | None = None
    answer: Any = None
    positives: int = 0
    is_corpus_only: bool = False


def read_rows(source: TextSource, columns: Columns) -> Iterator[TextRow]:
    """Yield the rows that are not blank. All must have the same columns."""
    known = {*itertools.chain.from_iterable(columns.forms), *columns.answers}
    first: TextRow | None = None
    for place, record in source.records(known):
        try:
            row = _row(place, record, columns, source)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
        if row is not None:
            first = first or row
            _require_same_columns(first, row)
            yield row
    if first is None:
        raise UsageError(f"{source.name} holds no text")


def refuse_shared_rows(evaluation: Sequence[TextRow], calibration: Sequence[TextRow]) -> None:
    ours, theirs = ({row.texts for row in rows} for rows in (evaluation, calibration))
    if len(ours & theirs) > _MAX_SHARED * min(len(ours), len(theirs)):
        raise UsageError(SAME_DATA)


def _row(place: str, record: Any, columns: Columns, source: TextSource) -> TextRow | None:
    if not isinstance(record, dict):
        text, reply = _text_and_reply(record, columns, source)
        return TextRow(place, (text,), answer=reply) if text else None
    if all(map(_is_blank, record.values())):
        return None
    keys = {key.strip().casefold(): key for key in record}
    left = dict(record)
    answer_column = next((name for name in columns.answers if name in keys), None)
    answer = left.pop(keys[answer_column]) if answer_column else None
    form = () if source.column else _form_of(list(keys), columns)
    cells = [_texts(left.pop(keys[name]), name, several=name == QUERY[1]) for name in form]
    if empty := [name for name, texts in zip(form, cells, strict=True) if not texts]:
        if len(form) > 1:
            raise UsageError(f"its {empty[0]!r} is empty; fill it in, or remove the row")
    elif form == QUERY and _NEGATIVE in keys:
        cells.append(_texts(left.pop(keys[_NEGATIVE]), _NEGATIVE, several=True))
    if not form:
        if not left:
            usual = "source" if answer_column == TARGET else "text"
            raise UsageError(f"it has a {answer_column!r} but no text; add the column {usual!r}")
        text, reply = _text_and_reply(left, columns, source)
        cells, answer = [[text] if text else []], answer if answer_column else reply
    elif "text" in map(str.casefold, left):
        source.warn(f"the column 'text' was left out for {form[0]!r}; --column picks what is read")
    if not cells[0]:
        source.warn("rows without any text were left out")
        return None
    return TextRow(
        place,
        tuple(itertools.chain.from_iterable(cells)),
        form,
        answer_column,
        None if _is_blank(answer) else answer,
        len(cells[1]) if form == QUERY else 0,
    )


def _form_of(names: list[str], columns: Columns) -> tuple[str, ...]:
    if whole := [form for form in columns.forms if set(form) <= set(names)]:
        return whole[0]
    for form in columns.forms if "text" not in names else ():
        if given := [name for name in form if name in names]:
            missing = next(name for name in form if name not in names)
            raise UsageError(
                f"it has the column {given[0]!r} but not {missing!r}; add that, or pick one with --column"
            )
    return ()


def _text_and_reply(record: Any, columns: Columns, source: TextSource) -> tuple[str, str | None]:
    """Join a chat's turns. For a model that writes, its last one is the right answer and no input."""
    document = read_record(record, source.column, source.warn)
    if not isinstance(document, Conversation):
        return normalized(document).strip(), None
    texts = [normalized(str(turn["content"])).strip() for turn in document.turns]
    has_reply = TARGET in columns.answers and len(texts) > 1 and document.turns[-1]["role"] == "assistant"
    reply = texts.pop() if has_reply else None
    return "\n\n".join(texts), reply


def _texts(cell: Any, name: str, *, several: bool) -> list[str]:
    value = _as_list(cell) if several else cell
    items = [
        each for each in (value if several and isinstance(value, list) else [value]) if not _is_blank(each)
    ]
    if not all(isinstance(each, str | int | float) for each in items):
        raise UsageError(f"its {name!r} is not text, but {cell!r:.40}")
    return [normalized(str(each)).strip() for each in items]


def _as_list(cell: Any) -> Any:
    """Read a list that a table's cell holds as JSON, or as pandas writes it. Leave any other cell."""
    if isinstance(cell, str) and cell.startswith(("['", '["', "[]")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(cell)
    return cell


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _require_same_columns(first: TextRow, row: TextRow) -> None:
    for one, other in ((row, first), (first, row)):
        own = (*one.form, one.answer_column, "text", None)
        if missing := [name for name in (*other.form, other.answer_column) if name not in own]:
            raise UsageError(
                f"{one.place}: it lacks the column {missing[0]!r}, which other rows have; add it"
            )
