"""The options of the `coreml` backend."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

ComputeUnits = Literal["all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"]

PACKAGE_SUFFIX = ".mlpackage"
COMPILED_SUFFIX = ".mlmodelc"


@dataclass(frozen=True)
class Options:
    nbits: Literal[8, 6, 4, 3, 2, 1] | None = field(
        default=None, metadata={"help": "bits for each weight; none keeps FP16"}
    )
    group_size: int | None = field(
        default=None, metadata={"help": "output channels that share a table; none is one table a tensor"}
    )
    compute_units: ComputeUnits = field(default="all", metadata={"help": "where Core ML may run, on macOS"})
    path: str | None = field(default=None, metadata={"help": "measure this .mlpackage or .mlmodelc as it is"})

    def __post_init__(self) -> None:
        if self.group_size is not None and self.group_size < 1:
            raise ValueError(f"group_size must be 1 or more, not {self.group_size}")
        if self.file is not None:
            if self.nbits is not None or self.group_size is not None:
                raise ValueError("path measures a file as it is; leave out nbits and group_size")
            if self.file.suffix not in (PACKAGE_SUFFIX, COMPILED_SUFFIX):
                raise ValueError(f"path must end in {PACKAGE_SUFFIX} or {COMPILED_SUFFIX}, not {self.path!r}")
            if not self.file.is_dir():
                raise ValueError(f"there is no Core ML model at {self.file}; check the path")
        elif self.group_size is not None and self.nbits is None:
            raise ValueError("group_size needs tables to group; add nbits, such as nbits=4")

    @property
    def file(self) -> Path | None:
        return None if self.path is None else Path(self.path).expanduser().absolute()
