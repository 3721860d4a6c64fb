"""Imports the user's file, calls their function, and places what it returns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import qplug
from qplug_models.checkpoint_size import state_bytes, with_checkpoint_bytes

_RETURNS = "(model, args), (model, kwargs) or a qplug.Workload"


@functools.cache
def import_file(name: str) -> ModuleType:
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise qplug.UsageError(f"the model file {name} does not exist")
    # As for `python file.py`, so that the file can import its neighbours.
    sys.path.insert(0, str(path.parent))
    # Under its own name if that is free, so that a neighbour which imports it gets the same classes.
    module_name = f"qplug_user_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    with _reported(name):
        spec.loader.exec_module(module)
    return module


def user_workload(
    file: str, name: str, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    module = import_file(file)
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in inspect.getmembers(module, inspect.isfunction)
            if value.__module__ == module.__name__
        ]
        problem = f"{file} has no function {name!r}" if name else f"name a function, as in {file}:function"
        raise qplug.UsageError(f"{problem}; it defines {', '.join(own) or 'none'}")

    offered = {"device": device, "dtype": dtype, "seed": seed, "settings": settings}
    accepted = inspect.signature(function).parameters
    torch.manual_seed(seed)
    with _reported(file):
        returned = function(**{key: value for key, value in offered.items() if key in accepted})
    needs_no_inputs = isinstance(returned, nn.Module) and not settings.timed
    workload = qplug.Workload(returned) if needs_no_inputs else _as_workload(returned, f"{file}:{name}")
    if "settings" not in accepted:
        reason = f"{name} takes no `settings` argument to find flags in"
        unused = dict.fromkeys(qplug.Settings.MODEL_FLAGS, reason)
        workload = dataclasses.replace(workload, unused_flags=unused)
    # A function that takes the dtype has applied it, perhaps to only some tensors.
    if "dtype" in accepted or settings.own_dtype:
        return _placed(workload, device, None)
    own_bytes = state_bytes(workload.model)
    return with_checkpoint_bytes(_placed(workload, device, dtype), own_bytes)


@contextlib.contextmanager
def _reported(file: str) -> Iterator[None]:
    """Turns a fault in the user's code into one line that says where it is."""
    try:
        yield
    except qplug.QplugError:
        raise
    except (Exception, SystemExit) as error:
        path = str(Path(file).expanduser().resolve())
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
        ]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise qplug.UsageError(f"{place}: {type(error).__name__}: {' '.join(str(error).split())}") from error


def _as_workload(returned: Any, ref: str) -> qplug.Workload:
    match returned:
        case qplug.Workload():
            return returned
        case (nn.Module() as model, Mapping() as kwargs):
            return qplug.Workload(model, kwargs=dict(kwargs))
        case (nn.Module() as model, tuple() | list() as args):
            return qplug.Workload(model, tuple(args))
        case (nn.Module() as model, torch.Tensor() as tensor):
            return qplug.Workload(model, (tensor,))
    parts = returned if isinstance(returned, tuple) else (returned,)
    raise qplug.UsageError(
        f"{ref} must return {_RETURNS}, not {', '.join(type(part).__name__ for part in parts)}"
    )


def _placed(workload: qplug.Workload, device: torch.device, dtype: torch.dtype | None) -> qplug.Workload:
    def place(batch: Any) -> Any:
        return tree_map_only(
            torch.Tensor,
            lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None),
            dict(batch) if isinstance(batch, Mapping) else batch,
        )

    make_calibration = workload.calibration

    def placed_calibration() -> qplug.Calibration:
        assert make_calibration is not None
        calibration = make_calibration()
        return dataclasses.replace(calibration, batches=[place(batch) for batch in calibration.batches])

    return dataclasses.replace(
        workload,
        model=workload.model.to(device=device, dtype=dtype).eval(),
        args=place(workload.args),
        kwargs=place(workload.kwargs),
        evaluation=[place(batch) for batch in workload.evaluation],
        calibration=placed_calibration if callable(make_calibration) else make_calibration,
    )
