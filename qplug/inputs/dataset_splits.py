"""Reads a split of a data set through `datasets`, from the hub or from a folder that it saved."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qplug.errors import UsageError, one_line, suggest
from qplug.inputs.tables import ROWS_AT_ONCE, Rows, arrow_rows, import_extra

_BEFORE_OPTION = re.compile(r":(?=\w+=)")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A full stop before letters is far likelier a file's than a data set's, whose names have versions: v1.5.
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]+")
_OPTIONS = ("config", "split")


@dataclass(frozen=True)
class DatasetName:
    """`org/name` or a saved folder, with `:config=NAME` and `:split=NAME` after it if need be."""

    name: str
    config: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, text: str) -> DatasetName | None:
        """`None` for any other file or folder, and for what looks like a mistyped path."""
        name, *given = _BEFORE_OPTION.split(text)
        if not (_is_saved(Path(name)) or _is_on_hub(name)):
            return None
        options = dict(option.split("=", 1) for option in given)
        for option in options.keys() - _OPTIONS:
            raise UsageError(f"{text}: a data set has no option {option!r}; {suggest(option, _OPTIONS)}")
        return cls(name, **options)

    def open(self, preferred: tuple[str, ...]) -> tuple[str, Rows]:
        """The name with the split that is read, and its rows. `preferred` are the splits to try, in order."""
        datasets = import_extra("datasets", self.name)
        is_saved = _is_saved(Path(self.name))
        if is_saved and self.config:
            raise UsageError(f"{self.name} is a saved data set, which has no configs; leave out config=")
        try:
            if is_saved:
                data = datasets.load_from_disk(self.name)
            else:
                data = datasets.load_dataset(self.name, self.config, streaming=True)
        except Exception as error:
            fix = "save it again" if is_saved else "give a path, or org/name[:config=NAME][:split=NAME]"
            raise UsageError(f"cannot open the data set {self.name} ({one_line(error)}); {fix}") from error
        label = f"{self.name}:config={self.config}" if self.config else self.name
        if isinstance(data, dict):
            split = self._choose(list(data), preferred)
            data, label = data[split], f"{label}:split={split}"
        elif self.split:
            raise UsageError(f"{self.name} was saved without splits; leave out split=")
        return label, _rows(data, label)

    def _choose(self, splits: list[str], preferred: tuple[str, ...]) -> str:
        for split in [self.split] if self.split else splits if len(splits) == 1 else preferred:
            if split in splits:
                return split
        raise UsageError(f"{self.name} has the splits {', '.join(splits)}; pick one with :split=NAME")


def _is_saved(folder: Path) -> bool:
    has_one_split = all((folder / name).is_file() for name in ("state.json", "dataset_info.json"))
    return has_one_split or (folder / "dataset_dict.json").is_file()


def _is_on_hub(name: str) -> bool:
    path = Path(name)
    return (
        bool(_HUB_NAME.fullmatch(name))
        and not path.parent.exists()
        and not _FILE_SUFFIX.fullmatch(path.suffix)
    )


def _rows(data: Any, label: str) -> Rows:
    try:
        # As Arrow, columns of images and sound are not decoded.
        yield from arrow_rows(data.with_format("arrow").iter(ROWS_AT_ONCE), label)
    except Exception as error:
        raise UsageError(f"cannot read {label}: {one_line(error)}") from error
