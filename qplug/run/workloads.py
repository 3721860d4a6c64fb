"""From `--model`, `--device` and `--dtype` to a workload."""

from __future__ import annotations

import random
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from qplug.errors import PluginError, UsageError, one_line
from qplug.inputs.components import Components
from qplug.records import Context, Settings, Workload
from qplug.registry import MODELS, Plugin, load_plugin, plugin_names

_UNREPORTED = ("out", "trust_remote_code", "own_dtype", "timed")


def choose_device(name: str | None) -> torch.device:
    """The device named, which must exist here, or else a CUDA GPU if there is one."""
    if name is None:
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    try:
        device = torch.device(name.lower())
    except RuntimeError as error:
        raise UsageError(f"--device cannot be {name!r}; write cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        present = ["cpu", *(f"{device.type}:{index}" for index in range(count))]
        raise UsageError(f"--device {name} is not available to torch here; choose from {', '.join(present)}")
    return torch.device(device.type, device.index or 0)


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """Under `auto`, the dtype for a model that has none of its own."""
    if name is None or name == "auto":
        return torch.float32 if device.type == "cpu" else torch.float16
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def choose_ref(ref: str | None, device: torch.device) -> str:
    return ref or ("unet" if device.type == "cuda" else "unet-small")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def model_plugins(names: Iterable[str] | None = None) -> list[Plugin]:
    """The plugins named, or all that are installed, in the order in which they are asked."""

    def rank(plugin: Plugin) -> int:
        return sum(each.trylast - each.tryfirst for each in plugin.implementations("qplug_build_model"))

    names = plugin_names(MODELS) if names is None else names
    return sorted((load_plugin(MODELS, name) for name in names), key=rank)


def build_workload(
    ref: str, device: torch.device, dtype: torch.dtype, settings: Settings, plugins: Iterable[Plugin]
) -> Workload:
    """Ask each plugin in turn, with every common source of randomness seeded."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for plugin in plugins:
        random.seed(settings.seed)
        np.random.seed(settings.seed % 2**32)
        torch.manual_seed(settings.seed)
        try:
            workload = plugin.hook.qplug_build_model(
                ref=ref, device=device, dtype=dtype, seed=settings.seed, settings=settings
            )
        except UsageError:
            raise
        except Exception as error:
            raise PluginError(
                f"the model plugin {plugin.name!r} failed on {ref}: {one_line(error)}"
            ) from error
        if isinstance(workload, Workload) and isinstance(workload.model, nn.Module):
            return _ready(workload, plugin, ref, device)
        if workload is not None:
            raise PluginError(f"the model plugin {plugin.name!r} must return a Workload of an nn.Module")
    raise UsageError(
        f"no plugin knows the model {ref!r}; "
        "give unet, unet-small, llama-8b, org/name, a folder, file.gguf, file.safetensors or file.py:function"
    )


def _ready(workload: Workload, plugin: Plugin, ref: str, device: torch.device) -> Workload:
    """Mend or refuse the slips of a model plugin that would otherwise give wrong figures without a word."""
    places = {weight.device.type for weight in workload.model.parameters()}
    if places and device.type not in places:
        raise PluginError(
            f"the model plugin {plugin.name!r} built {ref} on {min(places)}; it must move it to `device`"
        )
    if not any("settings" in each.argnames for each in plugin.implementations("qplug_build_model")):
        reason = f"the model plugin {plugin.name!r} takes no `settings`"
        workload = replace(workload, unused_flags=dict.fromkeys(Settings.MODEL_FLAGS, reason))
    return ready_to_run(replace(workload, warnings=tuple(workload.warnings)), ref)


def ready_to_run(workload: Workload, name: str) -> Workload:
    if not (workload.calibration is None or callable(workload.calibration)):
        raise UsageError(
            f"the calibration of {name} must be a function: write lambda: qplug.Calibration(batches, source)"
        )
    # Training mode would time dropout, and let each call change the statistics of batch norms.
    workload.model.eval()
    # A bare tensor would be unpacked into its rows.
    args = (workload.args,) if isinstance(workload.args, torch.Tensor) else tuple(workload.args or ())
    return replace(workload, args=args, kwargs=workload.kwargs or {})


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """A library's own answer looks past the weights that it keeps in FP32."""
    dtypes = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    stated = getattr(next(model.children()) if isinstance(model, Components) else model, "dtype", None)
    return stated if isinstance(stated, torch.dtype) else next(dtypes, None)


def context_of(workload: Workload, device: torch.device, calibrated: bool) -> Context:
    floats = (each.dtype for each in workload.model.parameters() if each.is_floating_point())
    return Context(device, next(floats, torch.float32), calibrated, workload.random_weights)


def describe_workload(ref: str, workload: Workload, settings: Settings) -> dict[str, Any]:
    """The report's `workload` object: all that another run needs to measure the same thing."""
    dtype = dtype_of(workload.model)
    details = {
        key: value if isinstance(value, int | float) else str(value)
        for key, value in workload.details.items()
    }
    given = {name: value for name, value in vars(settings).items() if name not in _UNREPORTED}
    return {
        "model": ref,
        "dtype": dtype and dtype_name(dtype),
        "task": workload.task,
        "random_weights": workload.random_weights,
        **{name: value for name, value in given.items() if value is not None},
        **details,
    }
