"""What a format plugin finds in another tool's checkpoint. This imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qplug.codes import Codes

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class StoredModel:
    """A model of transformers or diffusers whose tensors are still in their files.

    config: the float model's configuration, whose `architectures` names its class. For diffusers it is a
        dictionary, whose "_class_name" does.
    tensors: for each name that a float checkpoint would have, a function that reads its tensor, or its
        `Codes` [N, K]. Stacked experts may come one at a time, as "experts.3.gate_proj.weight".
    generation_config: transformers' settings for generating text, if the checkpoint has any.
    companions: a function that builds the tokenizer and its like, by role. Without one they are looked for in
        the checkpoint's folder.
    warnings: what the user should know once the model is loaded, such as a tensor that was left out.
    dtype: that of the float tensors, unless the configuration has one. With neither, the model is FP32 on a
        CPU and BF16 elsewhere.
    """

    config: Any
    tensors: Mapping[str, Callable[[], Tensor | Codes]]
    generation_config: Any = None
    companions: Callable[[], Mapping[str, Any]] | None = None
    warnings: tuple[str, ...] = ()
    dtype: torch.dtype | None = None
