"""Reads as much as is needed of the text of `--data` and `--calibration`. This imports no torch."""

from __future__ import annotations

import filecmp
import io
import itertools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from qplug.errors import UsageError, printable
from qplug.inputs.columns import names_a_column, read_record
from qplug.inputs.conversations import Conversation
from qplug.inputs.csv_rows import read_csv
from qplug.inputs.dataset_splits import DatasetName
from qplug.inputs.json_records import read_records
from qplug.inputs.tables import Rows, read_parquet
from qplug.inputs.text_files import (
    HALF_CHARACTER,
    IMAGE_SUFFIXES,
    MAX_CHARACTERS,
    SOUND_SUFFIXES,
    list_files,
    normalized,
    read_lines,
    read_pieces,
)
from qplug.records import Settings

# Far from the seeds that people try, so that one run's calibration is not the next run's evaluation.
CALIBRATION_SEED_OFFSET = 1_000_003
SAME_DATA = "--calibration repeats the data of --data, which would flatter every variant; give other data"

_READERS: dict[str, Callable[[Path], Rows]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_records),
    ".parquet": read_parquet,
}
_PARQUET_ENDINGS = (".pq", ".parq", ".parquet.gzip", ".parquet.snappy", ".parquet.zstd")
_CSV = (".csv", ".tsv")
_IN_FOLDERS = (".txt", ".md", ".rst", *_CSV, *_READERS)
_OTHER_TABLES = (".arrow", ".ods", ".xls", ".xlsx")
_EVALUATION_SPLITS = ("test", "validation", "train")
_CALIBRATION_SPLITS = ("train",)
_MAX_WARNINGS = 8


def check_data_paths(settings: Settings) -> None:
    """Refuse a missing path, and one file or folder given for both evaluation and calibration."""
    paths = []
    for flag, path in (("--data", settings.data), ("--calibration", settings.calibration)):
        # One data set may serve both flags with two of its splits. What they share shows once they are read.
        if path is None or DatasetName.parse(str(path)):
            continue
        if not Path(path).exists():
            raise UsageError(f"{flag}: {path} does not exist")
        if not (Path(path).is_file() or Path(path).is_dir()):
            raise UsageError(
                f"{flag}: {path} is a stream, which only one worker could read; save it to a file"
            )
        paths.append(path)
    if len(paths) == 2 and (
        Path(paths[0]).samefile(paths[1]) or filecmp.cmp(paths[0], paths[1], shallow=False)
    ):
        raise UsageError(SAME_DATA)


def is_data_file(file: Path) -> bool:
    """Tell whether any of qplug's own readers opens this file, if it lies in a folder of data."""
    return _suffix(file) in (*_IN_FOLDERS, *IMAGE_SUFFIXES, *SOUND_SUFFIXES, ".arrow")


class TextSource:
    """The value of `--data` or `--calibration`. Reading it fills in the attributes.

    name: the path, and for a data set the split that was read.
    has_chats: whether any record was a conversation.
    warnings: what was left out, or read otherwise than one might think.
    """

    def __init__(self, path: str | Path, column: str | None = None, *, calibration: bool = False) -> None:
        self.name = self._path = str(path)
        self.has_chats = False
        self.warnings: tuple[str, ...] = ()
        self.column = column
        self._splits = _CALIBRATION_SPLITS if calibration else _EVALUATION_SPLITS

    def beginnings(self, shortest: int, longest: int, tokenizer: Any = None) -> Iterator[str]:
        """The text's first `shortest` characters, then twice as many and so on, and at last all of it.

        Chats go through the template of `tokenizer`. Going on past `longest` is refused.
        """
        read, size = io.StringIO(), shortest
        for piece in self._stream(tokenizer):
            read.write(piece)
            while read.tell() > size:
                yield _tidy(read.getvalue()[:size])
                if size >= longest:
                    raise UsageError(
                        f"{self.name} has too few tokens in its first {size:,} characters; give ordinary text"
                    )
                size *= 2
        if not (text := _tidy(read.getvalue())):
            raise UsageError(f"{self.name} holds no text")
        yield text

    def prompts(self, count: int) -> list[str]:
        """Up to `count` of the first that are not blank: the lines of text files, and one for each record."""
        texts = itertools.chain.from_iterable(
            read_lines(part) if isinstance(part, Path) else self._texts(part, self._first_request)
            for part in self._parts()
        )
        prompts = list(itertools.islice(filter(None, (_tidy(text).lstrip() for text in texts)), count))
        if not prompts:
            raise UsageError(f"{self.name} holds no text")
        return prompts

    def records(self, columns: Collection[str]) -> Rows:
        """Yield each record, or line of plain text, with its place. `columns` may head a table too."""
        for part in self._parts(columns):
            if isinstance(part, Path):
                yield from (
                    (f"{part}, line {number}", line) for number, line in enumerate(read_lines(part), 1)
                )
            else:
                yield from part

    def _stream(self, tokenizer: Any) -> Iterator[str]:
        """All the text. A blank line follows each file and each record, but a template ends its own chats."""
        for part in self._parts():
            if isinstance(part, Path):
                yield from _with_blank_line(read_pieces(part))
            else:
                yield from self._texts(part, lambda chat: chat.render(tokenizer, self.warn))

    def _texts(self, rows: Rows, write: Callable[[Conversation], str]) -> Iterator[str]:
        for place, record in rows:
            try:
                document = read_record(record, self.column, self.warn)
                if isinstance(document, Conversation):
                    self.has_chats = True
                    text = write(document)
                else:
                    text = document.strip() and document.rstrip() + "\n\n"
            except UsageError as error:
                raise UsageError(f"{place}: {error}") from error
            if HALF_CHARACTER.search(text):
                self.warn("halves of characters, such as a cut emoji leaves, were left out")
            yield text

    def _first_request(self, chat: Conversation) -> str:
        self.warn("the prompt is each chat's first user turn, and its other turns were left out")
        return next((str(turn["content"]) for turn in chat.turns if turn["role"] == "user"), "")

    def _parts(self, columns: Collection[str] = ()) -> Iterator[Path | Rows]:
        """Each plain text file as its path, and anything else as its records."""

        def is_header(names: list[str]) -> bool:
            is_known = self.column is None and any(name.strip().casefold() in columns for name in names)
            return is_known or names_a_column(names, self.column)

        if dataset := DatasetName.parse(self._path):
            self.name, rows = dataset.open(self._splits)
            yield rows
            return
        path = Path(self._path)
        for file in self._files_in(path) if path.is_dir() else [path]:
            if reader := _READERS.get(_suffix(file)):
                yield reader(file)
            elif _suffix(file) in _CSV:
                yield read_csv(file, is_header, self.warn)
            elif _suffix(file) in _OTHER_TABLES:
                raise UsageError(f"{file} is a table that qplug does not read; save it as CSV or Parquet")
            else:
                if self.column is not None:
                    self.warn("plain text has no columns, so --column was not used for it")
                yield file

    def _files_in(self, folder: Path) -> Iterator[Path]:
        found = False
        for file in list_files(folder, set()):
            if file.stem.upper() == "README":
                self.warn(f"{file.name} was left out")
            elif _suffix(file) not in _IN_FOLDERS:
                self.warn(
                    f"files with {f'the suffix {file.suffix}' if file.suffix else 'no suffix'} were left out"
                )
            elif not file.is_file():
                raise UsageError(f"{file} is a stream or a link that leads nowhere; mend or remove it")
            else:
                found = True
                yield file
        if not found:
            raise UsageError(
                f"{folder} holds no text files ({', '.join(_IN_FOLDERS)}), which this model reads"
            )

    def warn(self, text: str) -> None:
        """Note something about this source for the report, once."""
        warning = printable(f"{self.name}: {text}")
        if len(self.warnings) >= _MAX_WARNINGS and warning not in self.warnings:
            warning = printable(f"{self.name}: still more was left out")
        if warning not in self.warnings:
            self.warnings += (warning,)


def _suffix(file: Path) -> str:
    return ".parquet" if file.name.lower().endswith(_PARQUET_ENDINGS) else file.suffix.lower()


def _with_blank_line(pieces: Iterator[str]) -> Iterator[str]:
    """Ends a file's text as a record's is ended: with one blank line in the place of its last white space."""
    space, has_text = "", False
    for piece in pieces:
        # An endless run of white space must not be held back whole.
        if (text := piece.rstrip()) or len(space) > MAX_CHARACTERS:
            yield space + text
            space, has_text = "", True
        space += piece[len(text) :]
    if has_text:
        yield "\n\n"


def _tidy(text: str) -> str:
    return normalized(text.rstrip())
