"""Lets PEFT's `target_parameters` adapt stacked experts that have become separate layers.

PEFT adds its update to the stack before each call. Here each expert's layer adds its part to its output.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn

from qplug.errors import UsageError
from qplug.layers.experts import Experts, is_transposed
from qplug.layers.stacks import stacks_of


def register(lora_layers: ModuleType) -> None:
    wrapper = lora_layers.ParamWrapper
    inject = BaseTuner._inject_parameters
    get_param, activate, merge = wrapper.get_param, wrapper._activate_lora, wrapper.merge

    @functools.wraps(inject)
    def inject_parameters(tuner: Any, peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _stacks_listed(model):
            return inject(tuner, peft_config, model, *args, **kwargs)

    @functools.wraps(get_param)
    def get_stack(adapter: Any) -> Any:
        base = adapter.get_base_layer()
        return stacks_of(base)[adapter.parameter_name] if isinstance(base, Experts) else get_param(adapter)

    @functools.wraps(activate)
    def activate_lora(adapter: Any, names: list[str]) -> Any:
        return (_updating if isinstance(adapter.get_base_layer(), Experts) else activate)(adapter, names)

    @functools.wraps(merge)
    def merge_unless_separate(adapter: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(adapter.get_base_layer(), Experts):
            raise UsageError("compressed experts are read-only; merge an adapter before quantizing them")
        return merge(adapter, *args, **kwargs)

    BaseTuner._inject_parameters = inject_parameters
    wrapper.get_param, wrapper._activate_lora, wrapper.merge = get_stack, activate_lora, merge_unless_separate


@contextmanager
def _stacks_listed(model: nn.Module) -> Iterator[None]:
    """PEFT finds its targets among the parameters."""
    separate: list[Any] = [module for module in model.modules() if isinstance(module, Experts)]
    for experts in separate:
        experts._parameters.update(stacks_of(experts))
    try:
        yield
    finally:
        for experts in separate:
            for name in experts.former_parameters:
                del experts._parameters[name]


@contextmanager
def _updating(adapter: Any, names: list[str]) -> Iterator[None]:
    experts = adapter.get_base_layer()
    with ExitStack() as hooks:
        for name in (name for name in names if name in adapter.lora_A):
            # The stack changes by `scaling * left @ right`, and each has an axis of experts first.
            left, right, scaling = adapter.get_delta_factors(name)
            narrow, widen = (left, right) if is_transposed(experts) else (right.mT, left.mT)
            for index in range(experts.num_experts):
                layer = experts.expert(index).get_submodule(adapter.parameter_name)
                update = functools.partial(_add_update, narrow, widen, scaling, index)
                hooks.enter_context(layer.register_forward_hook(update))
        yield


def _add_update(
    narrow: Tensor, widen: Tensor, scaling: float, index: int, _: nn.Module, args: Any, output: Tensor
) -> Tensor:
    inputs: Tensor = args[0]
    return output + scaling * (inputs @ narrow[index].to(inputs) @ widen[index].to(inputs))
