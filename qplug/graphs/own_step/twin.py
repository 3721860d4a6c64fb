"""A second tree of modules over a model's weights, which is fitted for replay in the model's stead."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qplug.graphs.own_step.attention import Expansion, attend
from qplug.graphs.shallow_twin import shallow_twin
from qplug.layers.base import QuantizedLayer
from qplug.layers.experts import Experts
from qplug.layers.hub_kernels import own_code_of
from qplug.registry import FUSIONS, load_plugin, plugin_names


def twin_of(module: Any) -> Any:
    """Copy the modules without hooks or hub kernels. Compressed layers and experts call their originals."""
    twin = shallow_twin(module, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    if isinstance(module, QuantizedLayer | Experts):
        vars(twin).update(forward=module.forward, qplug_runs_whole=True)
    else:
        children = {name: None if each is None else twin_of(each) for name, each in module._modules.items()}
        vars(twin).update(own_code_of(twin), _modules=children, _buffers=dict(module._buffers))
    return twin


def own_modules(twin: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that the twin does not share with the model, by name."""
    yield name, twin
    if "qplug_runs_whole" not in vars(twin):
        for attribute, child in twin.named_children():
            yield from own_modules(child, f"{name}.{attribute}".lstrip("."))


def step_twin(model: Any, cache: Any, is_quick: bool) -> Any:
    """Give a twin for steps of one token, to be called within `StepFunctions`. `cache` holds a prompt.

    A quick one leaves shared and latent keys as they lie in the cache, and is handed to the fusion plugins.
    """
    twin, dtype = twin_of(model), model.dtype
    # Only Hopper's kernel for grouped products takes its offsets from the GPU.
    has_grouped_kernel = (
        dtype == torch.bfloat16
        and model.device.type == "cuda"
        and torch.cuda.get_device_capability(model.device)[0] == 9
    )
    for _, module in own_modules(twin):
        settings = vars(module)
        if isinstance(module, Experts) and not (original := settings["forward"].__self__).is_grouped():
            settings["forward"] = original.run_all
        if _frequency_limit(module) is not None:
            settings["rope_type"] = "default"
            module._buffers["inv_freq"] = module._buffers["original_inv_freq"]
        if "has_gate" in settings and "config" in settings:
            config = settings["config"] = copy.copy(settings["config"])
            kind = "grouped_mm" if is_quick and has_grouped_kernel else "batched_mm"
            if config._experts_implementation in (None, "eager", "grouped_mm"):
                config._experts_implementation_internal = kind
        if is_quick and getattr(settings.get("config"), "_attn_implementation", None) == "sdpa":
            if "num_key_value_groups" in settings:
                settings["num_key_value_groups"] = 1
            if Expansion.suits(module, cache):
                settings["expand_kv"] = Expansion(module, dtype)
    if is_quick:
        vars(twin)["qplug_runs_steps"] = True
        for name in plugin_names(FUSIONS):
            load_plugin(FUSIONS, name).hook.qplug_fuse_model(model=twin)
    return twin


def frequency_limit(model: nn.Module) -> int | None:
    """Give the length up to which the rotary frequencies stay as they are, if they ever change."""
    return min(filter(None, map(_frequency_limit, model.modules())), default=None)


def _frequency_limit(module: Any) -> int | None:
    """transformers compares the positions with this on the host, which a step must not do."""
    kind = vars(module).get("rope_type")
    if kind not in ("dynamic", "longrope") or "original_inv_freq" not in module._buffers:
        return None
    if kind == "dynamic":
        return int(module.original_max_seq_len)
    return int(module.config.rope_parameters["original_max_position_embeddings"])


class StepFunctions(TorchFunctionMode):
    """Replaces the torch functions that a capture forbids, and in a quick step those that are slow.

    `slot` and `capacity` are those of the step's cache.
    """

    def __init__(self, is_quick: bool, slot: Tensor, capacity: int) -> None:
        super().__init__()
        self._is_quick, self._slot, self._capacity = is_quick, slot, capacity

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            # transformers makes its masks' zero so, which copies it from the host.
            return torch.full((), args[0], **kwargs)
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            if _is_last_row(args[0], args[1], self._capacity):
                row = args[0].index_select(2, self._slot)
                return nn.functional.pad(row, (0, self._capacity - row.shape[3]))
            args = args[0], _without_lone_list(args[1])
        is_attention = self._is_quick and func is nn.functional.scaled_dot_product_attention
        output = attend(*args, **kwargs) if is_attention else None
        return func(*args, **kwargs) if output is None else output


def _is_last_row(table: Tensor, index: tuple[Any, ...], capacity: int) -> bool:
    """Older models hold a mask for each position, and take that of the last key, which they think is new."""
    if table.dtype != torch.bool or table.ndim != 4 or not all(type(each) is slice for each in index):
        return False
    wanted = [(None,) * 3, (None,) * 3, (capacity - 1, capacity, None), (None, capacity, None)]
    bounds = [(each.start, each.stop, each.step) for each in index]
    return not any(isinstance(bound, Tensor) for each in bounds for bound in each) and bounds == wanted


def _without_lone_list(index: tuple[Any, ...]) -> tuple[Any, ...]:
    """Falcon takes a head with `[..., [-2], :]`, which copies the list from the host."""
    picks = [each for each in index if not (each is ... or isinstance(each, slice))]
    if len(picks) != 1 or type(picks[0]) is not list or list(map(type, picks[0])) != [int]:
        return index
    return tuple(slice(each[0], each[0] + 1 or None) if each is picks[0] else each for each in index)
