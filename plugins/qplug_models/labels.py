"""The right classes of images that lie in folders named for a classifier's labels."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any


def is_classifier(model: Any) -> bool:
    return type(model).__name__.endswith(("ForImageClassification", "WithTeacher"))


class FolderLabels:
    """A folder may have a whole label or, as ImageNet's are lists such as "tabby, tabby cat", one item of it.

    Case is ignored, and an underscore stands for a space. A name that fits several labels fits none.
    """

    def __init__(self, model: Any, data: str | None) -> None:
        self._root = Path(data or "")
        self._labels: dict[int, str] = model.config.id2label if is_classifier(model) and data else {}
        folders = self._root.iterdir() if self._labels and self._root.is_dir() else ()
        self._classes = {
            folder.name: self._class_of(folder.name)
            for folder in sorted(folders)
            if folder.is_dir() and not folder.name.startswith(".")
        }

    def __bool__(self) -> bool:
        return any(index is not None for index in self._classes.values())

    def of(self, paths: Sequence[Path]) -> list[int | None]:
        """Return each image's class, or `None` where its folder is named for none."""
        return [self._classes.get(path.relative_to(self._root).parts[0]) for path in paths]

    def warnings(self) -> tuple[str, ...]:
        unknown = [name for name, index in self._classes.items() if index is None]
        if not unknown:
            return ()
        return (
            f"accuracy leaves out {len(unknown)} of the folders of {self._root}, such as {unknown[0]!r}; "
            f"name each for one of the model's labels, such as {next(iter(self._labels.values()))!r}",
        )

    def _class_of(self, folder: str) -> int | None:
        name = _plain(folder)
        whole = [index for index, label in self._labels.items() if _plain(label) == name]
        found = whole or [
            index for index, label in self._labels.items() if name in map(_plain, label.split(","))
        ]
        return int(found[0]) if len(found) == 1 else None


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
