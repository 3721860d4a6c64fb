"""The `quantization_config` that transformers and diffusers take."""

from __future__ import annotations

import enum
import os
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from qplug.checkpoint.library_form import METHOD


class Method(enum.StrEnum):
    """diffusers needs a method's name to be a member of an enumeration."""

    QPLUG = METHOD


class QplugConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Has `from_pretrained` compress a float model while it loads.

    variant: one that needs no calibration, such as "int4" or "dense:min_k=640", or the path of a recipe.
    The other arguments are those of a saved model's config.

    With no calibration, `int4` rounds to the nearest code and `dense` does not smooth. Experts arrive a block
    at a time. Embedding tables come last, and stay float under a device map with several devices. In
    diffusers, so do layers that a device map offloads. `model.hf_quantizer.summary` says what was done.
    """

    def __init__(self, variant: str | os.PathLike[str] | None = None, **saved: Any) -> None:
        self.__dict__.update(saved, quant_method=Method.QPLUG)
        if variant is not None:
            self.variant = os.fspath(variant)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "quant_method": METHOD}
