"""A language model's training data: the caller's text, and as much of its own as it needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qplug.compress.recovery.data import Data, split_step
from qplug.compress.recovery.memory import Estimate, free_bytes
from qplug.compress.recovery.request import Progress
from qplug.compress.recovery.teacher import copy_modules, quick_dtype
from qplug.inputs.batches import split_batch
from qplug.inputs.text import continue_text
from qplug.records import Context

# The windows of a step, and their length.
_GPU_STEP, _CPU_STEP = (48, 256), (4, 128)
_EPOCHS = 4
_MAX_WINDOWS = 6144
_OPENING_TOKENS = 16
_MAX_SAMPLING_BYTES = 14 * 2**30
# Drawing a token holds about this many FP32 copies of the logits.
_LOGIT_COPIES = 8
_TEXT_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "labels", "use_cache", "logits_to_keep"}


def writes_text(model: Any) -> bool:
    """Whether this is a causal language model of transformers."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder


def is_text(batch: Any) -> bool:
    args, kwargs = split_batch(batch)
    return bool(args or "input_ids" in kwargs) and kwargs.keys() <= _TEXT_ARGUMENTS


def blank_window(model: Any, device: torch.device) -> dict[str, Tensor]:
    return {"input_ids": torch.zeros(1, _step_shape(model, device)[1], dtype=torch.int64)}


def text_data(
    model: Any, given: Sequence[Any], steps: int, memory: Estimate, context: Context, progress: Progress
) -> Data:
    """Draws from torch's generators. The windows are on the CPU."""
    rows, length = _step_shape(model, context.device)
    per_step, rows = split_step(rows, memory.samples_at_once())
    needed = min(steps * per_step // _EPOCHS, _MAX_WINDOWS // rows)
    if memory.by_block:
        needed = min(needed, memory.batches_held(rows))
    # One step's worth more, to be held out.
    count = rows * (max(needed, per_step) + per_step)

    text = torch.cat([torch.empty(0, dtype=torch.int64), *map(_tokens, given)])
    read = text[: len(text) // length * length].view(-1, length)
    read = read[torch.randperm(len(read))[:count]]
    missing = count - len(read)
    if context.random_weights:
        # Text that random weights sample is no better than this.
        made, origin = torch.randint(_vocabulary(model), (missing, length)), "random"
    else:
        made, origin = _sample(model, text, missing, length, progress), "sampled"
    batches = [{"input_ids": part} for part in torch.cat([read, made])[torch.randperm(count)].split(rows)]
    parts = {"calibration": len(read), origin: missing}
    source = " and ".join(f"{windows} x {length} {kind} tokens" for kind, windows in parts.items() if windows)
    return Data(batches[per_step:], batches[:per_step], source, per_step, rows)


def _step_shape(model: Any, device: torch.device) -> tuple[int, int]:
    rows, length = _CPU_STEP if device.type == "cpu" else _GPU_STEP
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return rows, positions if 0 < positions < length else length


def _vocabulary(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def _tokens(batch: Any) -> Tensor:
    """A batch's rows end to end, without their padding."""
    args, kwargs = split_batch(batch)
    named = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    tokens: Tensor = named["input_ids"].cpu().long()
    mask = named.get("attention_mask")
    return tokens[mask.cpu().bool()] if mask is not None and mask.shape == tokens.shape else tokens.flatten()


def _sample(model: Any, text: Tensor, count: int, length: int, progress: Progress) -> Tensor:
    """[count, length]. Half go on from passages of `text`, in its manner, and half from a random token."""
    opening = min(_OPENING_TOKENS, length // 2)
    starts = [torch.randint(_vocabulary(model), (count, 1))]
    if len(text) >= length:
        passages = text.unfold(0, opening, 1)
        starts = [starts[0][count // 2 :], passages[torch.randint(len(passages), (count // 2,))]]
    writer = copy_modules(model, quick_dtype(model.device, model.dtype))
    # A cache that grows would leave the allocator with blocks of every size, until the card is full.
    cache = {"cache_implementation": "static"} if getattr(model, "_can_compile_fullgraph", False) else {}
    room = min(_MAX_SAMPLING_BYTES, free_bytes(model.device) // 3)
    at_once = max(1, room // _bytes_to_sample(writer, length))
    windows = torch.empty(0, length, dtype=torch.int64)
    for part in (part for group in starts if len(group) for part in group.chunk(-(-len(group) // at_once))):
        progress("sampling text to recover on", len(windows), count)
        windows = torch.cat([windows, continue_text(writer, part.to(model.device), length, **cache).cpu()])
    return windows


def _bytes_to_sample(model: Any, length: int) -> int:
    """For one window: its keys and values, one layer's again for every head, and its logits."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    cache = 2 * length * width * (config.num_hidden_layers * shared + heads) * model.dtype.itemsize
    return int(cache) + 4 * _LOGIT_COPIES * _vocabulary(model)
