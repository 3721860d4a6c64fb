"""Checks that a layer comes back from a checkpoint as it was, and that damaged tensors are refused."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qplug.checkpoint.layers import describe_layer, find_loaders
from qplug.checkpoint.save_and_load import load, save
from qplug.layers.label import compressed_layers
from qplug.testing.harness import Case, Harness, convolution, linear, require
from qplug.testing.inputs import expect_resemblance


def save_and_load(harness: Harness) -> None:
    for case in harness.cases(linear(), linear(100, 7, bias=False).half(), convolution()):
        _round_trip(case)


def calibrated(harness: Harness) -> None:
    for case in harness.cases(calibrated=True):
        expect_resemblance(case)
        case.expect(case.random(8), "after calibration")
        _round_trip(case)


def _round_trip(case: Case) -> None:
    input = case.random(6)
    skeleton = copy.deepcopy(case.original).to("meta")
    with tempfile.TemporaryDirectory() as folder:
        save(case.model, folder)
        loaded = load(folder, copy.deepcopy(skeleton), device=input.device)
        require(torch.equal(loaded(input), case.model(input)), "the output after loading differs")
        if not input.is_cpu:
            on_cpu = load(folder, copy.deepcopy(skeleton), device="cpu")
            case.expect(input.cpu(), "saved on the GPU and loaded on the CPU", on_cpu)
            save(on_cpu, folder)
            case.expect(
                input, "saved on the CPU and loaded here", load(folder, skeleton, device=input.device)
            )


def damaged_tensors(harness: Harness) -> None:
    """On the CPU, where a read out of bounds raises and does not end the CUDA context."""
    cpu = torch.device("cpu")
    for case in harness.cases():
        ((name, layer, label),) = compressed_layers(case.model)
        loader = find_loaders({name: describe_layer(layer, label)}, {})[name]
        tensors = {key: tensor.cpu() for key, tensor in layer.state_dict().items()}
        for what, damaged, may_be_valid in _damage(tensors):
            try:
                rebuilt = loader.build(label.meta_layer(), name, damaged, cpu)
            except (KeyError, RuntimeError, ValueError):
                continue
            require(may_be_valid, f"qplug_load_layer took {what}")
            try:
                rebuilt(case.random(2).cpu())
            except (IndexError, RuntimeError, ValueError) as error:
                raise AssertionError(f"qplug_load_layer took {what}, which then fails: {error}") from error


def _damage(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, dict[str, Tensor], bool]]:
    """What was done, the result, and whether that may still be some valid layer."""
    for name, tensor in tensors.items():
        yield (
            f"tensors without {name!r}",
            {key: tensors[key] for key in tensors if key != name},
            name != "bias",
        )
        if tensor.ndim and len(tensor) > 1:
            yield f"half of {name!r}", {**tensors, name: tensor[: len(tensor) // 2].clone()}, False
        if not tensor.is_floating_point() and tensor.dtype != torch.bool:
            limits = torch.iinfo(tensor.dtype)
            for value in (limits.min, limits.max):
                yield f"{name!r} full of {value}", {**tensors, name: torch.full_like(tensor, value)}, True


CHECKS = (save_and_load, calibrated, damaged_tensors)
