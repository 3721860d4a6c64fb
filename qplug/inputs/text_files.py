"""Reads a text file a little at a time, and lists the files of a folder."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from qplug.errors import UsageError

Warn = Callable[[str], None]

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SOUND_SUFFIXES = {".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".sph", ".wav"}
MAX_CHARACTERS = 2**24
TOO_LONG = f"is longer than {MAX_CHARACTERS:,} characters, which is the limit"
# What is left of an emoji when a program cuts a text by UTF-16 units. No tokenizer takes it.
HALF_CHARACTER = re.compile("[\ud800-\udfff]")

_PIECE = 2**16


def read_pieces(path: Path) -> Iterator[str]:
    """The file's lines, long ones in several pieces. Each line ending becomes a line feed."""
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


def read_lines(path: Path) -> Iterator[str]:
    line, number = "", 1
    for piece in read_pieces(path):
        line += piece
        if len(line.removesuffix("\n")) > MAX_CHARACTERS:
            raise UsageError(
                f"{path}, line {number}: it {TOO_LONG}; give each prompt or row a line of its own"
            )
        if line.endswith("\n"):
            yield line
            line, number = "", number + 1
    yield line


def normalized(text: str) -> str:
    """Give a record's text as a text file would give it, with its accents composed."""
    text = HALF_CHARACTER.sub("", text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", ""))
    # An accent saved apart from its letter looks the same, but most tokenizers cut it differently.
    return unicodedata.normalize("NFC", text)


def list_files(folder: Path, seen: set[Path], *, once: bool = True) -> Iterator[Path]:
    """In the order of their names, through links, and without hidden ones or the folders in `seen`.

    Unless `once`, a folder that several links lead to is listed under each of its names.
    """
    seen.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        for path in paths:
            if not path.is_dir():
                yield path
            elif path.resolve() not in seen:
                yield from list_files(path, seen if once else set(seen), once=once)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
