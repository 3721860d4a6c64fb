"""The names of files on the hub, and of a model's file that is split into parts. This imports no torch."""

from __future__ import annotations

import glob
import re
from pathlib import Path

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>.+))?")
_PART_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.)")


def first_part(name: str) -> str:
    """Name the first part of the file that has a part of this name. A whole file's name stays as it is."""
    return _PART_NUMBER.sub("-00001", name)


def parts_pattern(name: str) -> str:
    """Give the glob that matches this name, and those of its file's other parts."""
    return _PART_NUMBER.sub("-?????", glob.escape(name))


def parts_of(file: Path) -> list[Path]:
    """List the parts that lie beside one such as NAME-00001-of-00003.gguf, or else give the file alone."""
    return sorted(file.parent.glob(parts_pattern(file.name))) if _PART_NUMBER.search(file.name) else [file]
