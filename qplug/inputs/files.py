"""Reads as much as is needed of the text files of `--data` and `--calibration`. This imports no torch."""

from __future__ import annotations

import filecmp
import io
import itertools
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from qplug.errors import UsageError
from qplug.inputs.json_records import MOST_CHARACTERS, TOO_LONG, read_records
from qplug.records import Settings

# Far from the seeds that people try, so that one run's calibration is not the next run's evaluation.
CALIBRATION_SEED_OFFSET = 1_000_003
SAME_DATA = "--calibration repeats the data of --data, which would flatter every variant; give other data"

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".arrow", ".csv", ".parquet", ".tsv", ".xlsx"}
_TEXT_FIELDS = ("text", "prompt", "caption", "content")
_PIECE = 2**16


def check_data_paths(settings: Settings) -> None:
    """Refuse a missing path, and one file or folder given for both evaluation and calibration."""
    for flag, path in (("--data", settings.data), ("--calibration", settings.calibration)):
        if path is None:
            continue
        if not Path(path).exists():
            raise UsageError(f"{flag}: {path} does not exist")
        if not (Path(path).is_file() or Path(path).is_dir()):
            raise UsageError(
                f"{flag}: {path} is a stream, which only one worker could read; save it to a file"
            )
    if settings.data is None or settings.calibration is None:
        return
    if Path(settings.data).samefile(settings.calibration) or filecmp.cmp(
        settings.data, settings.calibration, shallow=False
    ):
        raise UsageError(SAME_DATA)


def read_beginnings(path: str, shortest: int, longest: int) -> Iterator[str]:
    """The text's first `shortest` characters, then twice as many and so on, and at last all of it.

    The texts of a JSON Lines file get a blank line between them. Going on past `longest` is refused.
    """
    file, size = Path(path), shortest
    pieces: Iterator[str]
    if _is_json(file):
        pieces = ("\n\n" * bool(index) + text for index, text in enumerate(_documents(file)))
    else:
        pieces = _pieces(file)
    read = io.StringIO()
    for piece in pieces:
        read.write(piece)
        while read.tell() > size:
            yield _tidy(read.getvalue()[:size])
            if size >= longest:
                raise UsageError(
                    f"{path} has too few tokens in its first {size:,} characters; give ordinary text"
                )
            size *= 2
    if not (text := _tidy(read.getvalue())):
        raise UsageError(f"{path} holds no text")
    yield text


def read_prompts(path: str, count: int) -> list[str]:
    """Up to `count` of a text file's first lines that are not blank, or of a JSON Lines file's texts."""
    file = Path(path)
    texts = _documents(file) if _is_json(file) else _lines(file)
    prompts = list(itertools.islice(filter(None, (_tidy(text).lstrip() for text in texts)), count))
    if not prompts:
        raise UsageError(f"{path} holds no text")
    return prompts


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def _tidy(text: str) -> str:
    # An accent saved apart from its letter looks the same, but most tokenizers cut it differently.
    return unicodedata.normalize("NFC", text.rstrip())


def _pieces(path: Path) -> Iterator[str]:
    """The file's lines, long ones in several pieces. Each line ending becomes a line feed."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder, but this model reads a text or JSON Lines file")
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise UsageError(f"{path} is a table; export its text column as plain text or JSON Lines")
    try:
        with path.open("rb") as start:
            # Tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte order mark.
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding) as file:
            while piece := file.readline(_PIECE):
                if "\0" in piece:
                    raise UsageError(
                        f"{path} holds NUL characters, so it is not plain text; save it as UTF-8"
                    )
                # Files that were joined together have byte order marks in the middle.
                yield piece.replace("\ufeff", "")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error


def _lines(path: Path) -> Iterator[str]:
    line, number = "", 1
    for piece in _pieces(path):
        line += piece
        if len(line.removesuffix("\n")) > MOST_CHARACTERS:
            raise UsageError(f"{path}, line {number}: the prompt {TOO_LONG}; put each on a line of its own")
        if line.endswith("\n"):
            yield line
            line, number = "", number + 1
    yield line


def _documents(path: Path) -> Iterator[str]:
    """The texts of a JSON Lines file that are not blank."""
    for line, record in read_records(_pieces(path), path):
        if isinstance(record, dict):
            record = next((record[field] for field in _TEXT_FIELDS if field in record), None)
        if not isinstance(record, str):
            raise UsageError(f'{path}, line {line}: each record must be a string or have a "text" string')
        if document := record.rstrip():
            yield document
