"""A chain in plain torch, for any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.chains.chain import Chain, Read, Value
from qplug_kernels.formulas import reference

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: function for name, function in reference.FUNCTIONS.items() if not name.endswith("_mean")},
    "exp": torch.exp,
    "softplus": functional.softplus,
    "copy": lambda x: x,
    "logical_not": torch.logical_not,
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
}


def run_chain(chain: Chain, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Do what `launch.run_chain` does."""
    given, device = iter(inputs), outputs[0].device
    tensors: list[Tensor] = []

    def view(argument: Read | float) -> Tensor:
        if not isinstance(argument, Read):
            return torch.tensor(argument, dtype=torch.float32, device=device)
        tensor = tensors[argument.value]
        offset = tensor.storage_offset() + argument.offset
        return tensor.as_strided(argument.shape, argument.strides, offset).float()

    for value in chain.values:
        if value.operation == "input":
            tensors.append(next(given))
        else:
            result = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=device)
            tensors.append(result.copy_(_compute(value, *map(view, value.arguments))))
    for number, output in zip(chain.outputs, outputs, strict=True):
        output.as_strided(tensors[number].shape, tensors[number].stride()).copy_(tensors[number])


def _compute(value: Value, x: Tensor, *others: Tensor) -> Tensor:
    match value.operation:
        case "sum":
            return x.sum(-1, keepdim=True)
        case "amax":
            return x.amax(-1, keepdim=True)
        case "stage":
            return x
        case "rank":
            return x.argsort(dim=-1, descending=True, stable=True)[..., : value.shape[-1]]
        case "gather":
            return x.gather(-1, others[0].long())
        case "scatter":
            return x.scatter(-1, others[0].long(), others[1].expand_as(others[0]))
        case "cat":
            return torch.cat([x, *others], value.axis)
    return FUNCTIONS[value.operation](x, *others)
