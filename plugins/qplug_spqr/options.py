"""The options of `spqr`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class SpqrOptions:
    threshold: float = field(
        default=0.2,
        metadata={
            "help": "the error, relative to a typical weight's, that makes an outlier; more gives fewer"
        },
    )
    layout: Literal["csr", "ptcsr"] = field(
        default="csr", metadata={"help": "how outliers are stored: by row, or 16 rows interleaved and padded"}
    )
    damping: float = field(
        default=0.1,
        metadata={"help": "the share of the Hessian's mean diagonal that is added to the diagonal"},
    )
    kernel: Literal["auto", "sm80", "reference"] = field(
        default="auto", metadata={"help": "auto is sm80, the CUDA kernels, where the GPU can run them"}
    )

    def __post_init__(self) -> None:
        if not self.threshold > 0:
            raise ValueError(f"threshold must be more than 0, not {self.threshold:g}")
        if not self.damping >= 0:
            raise ValueError(f"damping must be 0 or more, not {self.damping:g}")
