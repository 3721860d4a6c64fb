"""Finds the captions of a folder's images or sounds, in text files beside them or in a table of all."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from qplug.errors import UsageError
from qplug.inputs.csv_rows import read_csv
from qplug.inputs.json_records import read_records
from qplug.inputs.tables import Rows, read_parquet
from qplug.inputs.text_files import normalized, read_pieces

# The table of an image folder of Hugging Face's `datasets`, and its column that names each image.
_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_FILE_NAME = "file_name"
_CAPTIONS = ("text", "caption", "prompt", "transcription", "transcript", "sentence")


class Captions:
    """Those of some images in `root`. Nothing is read until one is asked for."""

    def __init__(self, root: Path, images: Sequence[Path]) -> None:
        self._root, self._images = root, images

    def of(self, image: Path) -> str:
        """Give the image's caption, or an empty text."""
        names = (f"{stem}.{suffix}" for stem in (image.stem, image.name) for suffix in ("txt", "TXT"))
        file = next(filter(Path.exists, map(image.with_name, names)), None)
        text = "".join(read_pieces(file)) if file else self._in_tables.get(image, "")
        return normalized(text).strip()

    @functools.cached_property
    def _in_tables(self) -> dict[Path, str]:
        folders = {
            each for image in self._images for each in image.parents if each.is_relative_to(self._root)
        }
        found: dict[Path, str] = {}
        for table in filter(Path.is_file, (folder / name for folder in sorted(folders) for name in _TABLES)):
            wanted = {image for image in self._images if image.is_relative_to(table.parent)} - found.keys()
            for place, record in _rows(table) if wanted else ():
                image, caption = _entry(place, record)
                if (path := table.parent / image) in wanted:
                    found[path] = caption
                    wanted.remove(path)
                if not wanted:
                    break
        return found


def _rows(table: Path) -> Rows:
    if table.suffix == ".csv":
        return read_csv(table, lambda names: _FILE_NAME in map(_plain, names), lambda _: None)
    return read_records(table) if table.suffix == ".jsonl" else read_parquet(table)


def _entry(place: str, record: object) -> tuple[str, str]:
    """Give the image that a row names and its caption. A table may hold only labels, or something else."""
    cells = {_plain(name): cell for name, cell in record.items()} if isinstance(record, dict) else {}
    image = cells.get(_FILE_NAME)
    caption = next(filter(None, map(cells.get, _CAPTIONS)), "")
    if not isinstance(image, str):
        return "", ""
    if not isinstance(caption, str):
        raise UsageError(f"{place}: the caption {caption!r:.40} is not text; give each file one text")
    return PureWindowsPath(image.strip()).as_posix(), caption


def _plain(name: str) -> str:
    return name.strip().casefold()
