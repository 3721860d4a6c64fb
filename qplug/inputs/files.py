"""Reads the text files that `--data` and `--calibration` name. Importing this imports no torch."""

from __future__ import annotations

import filecmp
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qplug.errors import UsageError
from qplug.records import Settings

# Far from the seeds that people try, so that one run's calibration is not the next run's evaluation.
CALIBRATION_SEED_OFFSET = 1_000_003
SAME_DATA = "--calibration repeats the data of --data, which would flatter every variant; give other data"

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".arrow", ".csv", ".parquet", ".tsv", ".xlsx"}
_TEXT_FIELDS = ("text", "prompt", "caption", "content")
_VALUE_START = re.compile(r"\S")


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


def read_text(path: str) -> str:
    """A text file up to its last word, or the texts of a JSON Lines file with a blank line between them."""
    return "\n\n".join(_read_documents(Path(path)))


def read_prompts(path: str) -> list[str]:
    """The lines of a text file that are not blank, or the texts of a JSON Lines file."""
    documents = _read_documents(Path(path))
    lines = documents if _is_json(Path(path)) else documents[0].split("\n")
    return [line.strip() for line in lines if line.strip()]


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def _read_documents(path: Path) -> list[str]:
    text = _decode(path)
    documents = list(_json_documents(text, path)) if _is_json(path) else [text]
    # An accent saved apart from its letter looks the same, but most tokenizers cut it differently.
    documents = [unicodedata.normalize("NFC", each.rstrip()) for each in documents if each.strip()]
    if not documents:
        raise UsageError(f"{path} holds no text")
    return documents


def _decode(path: Path) -> str:
    if path.is_dir():
        raise UsageError(f"{path} is a folder, but this model reads a text or JSON Lines file")
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise UsageError(f"{path} is a table; export its text column as plain text or JSON Lines")
    try:
        with path.open("rb") as file:
            # Tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte order mark.
            encoding = json.detect_encoding(file.read(4))
        text = path.read_text(encoding)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    if "\0" in text:
        raise UsageError(f"{path} holds NUL characters, so it is not plain text; save it as UTF-8")
    # Files that were joined together have byte order marks in the middle.
    return text.replace("\ufeff", "")


def _json_documents(text: str, path: Path) -> Iterator[str]:
    """Reads value after value and not line after line, so indented records and one big array work too."""
    decoder = json.JSONDecoder()
    position = 0
    while start := _VALUE_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
        for record in value if isinstance(value, list) else [value]:
            document = _text_of(record)
            if document is None:
                line = text.count("\n", 0, start.start()) + 1
                raise UsageError(f'{path}, line {line}: each record must be a string or have a "text" string')
            yield document


def _text_of(record: Any) -> str | None:
    if isinstance(record, dict):
        record = next((record[field] for field in _TEXT_FIELDS if field in record), None)
    return record if isinstance(record, str) else None
