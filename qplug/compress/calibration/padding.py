"""Which positions of a batch are padding, by the masks that the model is called with."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qplug.inputs.batches import Call
from qplug.inputs.components import Components

# Hugging Face's masks mark what counts, and torch's mark what does not.
_MARKS_KEPT = re.compile(r"\w*(attention|hidden_states)_mask")
_MARKS_PADDING = re.compile(r"\w*padding_mask")


def position_masks(model: nn.Module, call: Call) -> list[Tensor]:
    """Bool [batch, positions] for each of the call's masks that hides something: true where data is."""
    args, kwargs = call
    if isinstance(model, Components):
        return [
            mask for name in kwargs if name in model for mask in position_masks(model[name], kwargs[name])
        ]
    named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    masks = []
    for name, mask in named.items():
        if not (isinstance(mask, Tensor) and mask.ndim == 2):
            continue
        if _MARKS_KEPT.fullmatch(name):
            is_additive = bool((mask < 0).any())
            masks.append(mask == 0 if is_additive else mask != 0)
        elif _MARKS_PADDING.fullmatch(name):
            # torch's layers put the positions first unless they are told otherwise.
            parts = (part for part in model.modules() if isinstance(part, nn.MultiheadAttention))
            masks.append((mask if all(part.batch_first for part in parts) else mask.T) == 0)
    return [mask for mask in masks if not mask.all()]


def without_padding(tensor: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """The rows [kept, K] that masks of its shape leave of a linear layer's input, or else all of it."""
    kept = _kept(tensor, masks)
    return tensor if kept is None else tensor[kept]


def first_rows(tensor: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """[sequences, K]: where each sequence of [batch, positions, K] begins. Other shapes have none."""
    if tensor.ndim != 3:
        return tensor.new_empty(0, tensor.shape[-1])
    kept = _kept(tensor, masks)
    return tensor[:, 0] if kept is None else tensor[kept & (kept.cumsum(1) == 1)]


def _kept(tensor: Tensor, masks: Sequence[Tensor]) -> Tensor | None:
    """Where several masks fit, as for an encoder and a decoder of one length, a row must pass them all."""
    shape = tensor.shape[:-1]
    fitting = [mask for mask in masks if shape in (mask.shape, (mask.numel(),))]
    fitting = fitting or [mask.T for mask in masks if shape == mask.T.shape]
    shaped = [mask.reshape(shape).to(tensor.device) for mask in fitting]
    return functools.reduce(torch.logical_and, shaped) if shaped else None
