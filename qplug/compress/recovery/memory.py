"""Estimates what training needs, and from that how much goes into a batch, and whether to go by block."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from qplug.compress.calibration.blocks import find_blocks
from qplug.compress.calibration.placement import streamed
from qplug.compress.recovery.teacher import autocast
from qplug.inputs.batches import model_device, run_batch
from qplug.measure.metrics import size
from qplug.measure.outputs import tensors_in
from qplug.records import Context

# In FP32 the value, its gradient, Adam's two moments and the weight that it makes, and then the 16-bit
# weight and the compressed one.
_BYTES_A_WEIGHT = 24
# What the backward pass needs, over the outputs of all the innermost modules.
_KEPT_FOR_BACKWARD = 2.5
# Between blocks a batch is held for both models, each time with what came before the first block.
_HELD_BETWEEN_BLOCKS = 8
_USABLE_SHARE = 0.8
# Caps, so that a seed gives the same batches wherever there is plenty of room.
_MAX_BATCH_BYTES, _MAX_DATA_BYTES = 24 * 2**30, 16 * 2**30
# Each waits on two threads, and a thread has a cuBLAS workspace of its own.
_MAX_BATCHES_HELD = 64


@dataclass(frozen=True)
class Estimate:
    """Bytes to train the whole model, or its largest block. A sample is the batch that was probed."""

    free: int
    weights: int
    sample: int
    block_weights: int
    block_sample: int
    held_sample: int
    forced: bool

    @property
    def by_block(self) -> bool:
        return self.forced or self.weights + self.sample > _USABLE_SHARE * self.free

    def samples_at_once(self) -> int:
        weights, sample = (
            (self.block_weights, self.block_sample) if self.by_block else (self.weights, self.sample)
        )
        return max(1, min(_MAX_BATCH_BYTES, (self.free - weights) // 2) // max(sample, 1))

    def batches_held(self, samples: int) -> int:
        """How many batches of so many samples can wait between blocks."""
        room = min(_MAX_DATA_BYTES, self.free // 4)
        return max(1, min(_MAX_BATCHES_HELD, room // max(samples * self.held_sample, 1)))

    def __str__(self) -> str:
        whole, block = size(self.weights + self.sample), size(self.block_weights + self.block_sample)
        return f"the whole model needs at least {whole} and a block {block}, of {size(self.free)} free"


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def estimate_memory(
    model: nn.Module, names: Collection[str], sample: Any, context: Context, by_block: bool
) -> Estimate:
    """For training the named layers of a float model. It runs `sample` once, and counts what comes out."""
    layers = {name: model.get_submodule(name) for name in names}
    blocks = find_blocks(model, layers)
    made: Counter[nn.Module] = Counter()

    def count(module: nn.Module, args: Any, output: Any) -> None:
        made[module] += sum(tensor.nbytes for tensor in tensors_in(output))

    # A model that waits off the device visits it a block at a time, and computes there in between.
    offloaded = torch.empty(0, device=context.device).device != model_device(model)
    with contextlib.ExitStack() as stack, torch.no_grad():
        if not offloaded:
            stack.enter_context(autocast(context.device, context.dtype))
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(count))
        with streamed(model, blocks, context.device):
            run_batch(model, sample)

    kept = functools.partial(_kept_bytes, made)
    weights = {
        name: _BYTES_A_WEIGHT * sum(map(torch.numel, layer.parameters())) for name, layer in layers.items()
    }
    trained = {model.get_submodule(block.name): block.layers for block in blocks if block.layers}
    return Estimate(
        free_bytes(context.device),
        sum(weights.values()),
        kept(model),
        max(sum(weights[name] for name in inside) for inside in trained.values()),
        max(map(kept, trained)),
        _HELD_BETWEEN_BLOCKS * max(made[module] for module in trained),
        forced=by_block or offloaded,
    )


def _kept_bytes(made: Mapping[nn.Module, int], module: nn.Module) -> int:
    return int(_KEPT_FOR_BACKWARD * sum(made[part] for part in module.modules() if not list(part.children())))
