"""Turns transformers' stacked experts into separate linear layers, of which only the picked ones run."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qplug.layers.grouped import GroupedRunner
from qplug.layers.holder import Holder
from qplug.layers.label import make_layer

NOT_CAPTURED = "experts without a grouped kernel are picked on the host, which a CUDA graph cannot do"
# A replayed step runs all of a block's experts if they have no grouped kernel. With more than this many,
# their launches take longer than the host does to pick a few.
MAX_UNGROUPED_EXPERTS = 32
_GROUPED = "_qplug_grouped"


class Routing(NamedTuple):
    """Expert `experts[i]` gets `inputs[rows[i]]`. Row r of `inputs`, [R, features], is token r % `tokens`."""

    inputs: Tensor
    rows: Tensor
    experts: Tensor
    tokens: int


class Experts(Holder):
    """Serves the classes under transformers' `use_experts_implementation`. Expert 3 is the child "3"."""

    pickled_as = "experts"
    num_experts: int

    @classmethod
    def unstack(cls, module: Any) -> None:
        """Give the module a linear layer for each expert's projection, as a view of its stack."""
        names, stacks = tuple(module._parameters), module._parameters
        experts: dict[str, nn.Module] = {}
        for index in range(module.num_experts):
            experts[str(index)] = expert = nn.Module()
            for name in _projections(module):
                weight = _part(stacks[name], index, is_transposed(module))
                bias = _part(stacks[f"{name}_bias"], index, False) if f"{name}_bias" in stacks else None
                expert.add_module(name, make_layer(weight, bias, {}))
            expert.train(module.training)
        cls.adopt(module, names, experts)
        # transformers' initializers would look for the stacks.
        module._is_hf_initialized = True

    def expert(self, index: int) -> nn.Module:
        return self.get_submodule(str(index))

    def run_expert(self, index: int, inputs: Tensor) -> Tensor:
        widen, narrow = self.expert(index).children()
        output: Tensor = narrow(self._activate(widen(inputs)))
        return output

    def routing(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Routing:
        """Say which expert gets which row, given the arguments of `forward`."""
        picks, _ = _picks_and_weights(args, kwargs)
        inputs = hidden_states.flatten(0, -2)
        rows = torch.arange(picks.numel(), device=picks.device) // picks.shape[-1]
        return Routing(inputs, rows, picks.flatten(), len(inputs))

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Take [tokens, features], then each token's picks of experts and their weights, both [tokens, k]."""
        picks, weights = _picks_and_weights(args, kwargs)
        if (grouped := self._run_grouped(hidden_states, picks, weights)) is not None:
            return grouped.view(hidden_states.shape)
        return _mixed(self._run_picked(self.routing(hidden_states, *args, **kwargs)), weights, hidden_states)

    def run_all(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Give what `forward` does, by running every expert on every token. The host reads no pick."""
        routing = self.routing(hidden_states, *args, **kwargs)
        outputs = [self.run_expert(index, routing.inputs) for index in range(self.num_experts)]
        picked = torch.stack([*outputs, torch.zeros_like(outputs[0])])[routing.experts, routing.rows]
        return _mixed(picked, _picks_and_weights(args, kwargs)[1], hidden_states)

    def is_grouped(self) -> bool:
        """Return whether one runner serves all experts, on inputs of their own dtype."""
        first: Any = next(self.expert(0).children())
        return self.grouped_runner(first.weight.dtype).run is not None

    def _activate(self, widened: Tensor) -> Tensor:
        own: Any = self
        activated: Tensor = own._apply_gate(widened) if own.has_gate else own.act_fn(widened)
        return activated

    def grouped_runner(self, dtype: torch.dtype) -> GroupedRunner:
        """The one runner of all experts for inputs of this dtype. It is made anew after a change."""
        children, held = list(self.children()), vars(self).get(_GROUPED)
        if held is None or held[0] != children or not held[1].holds(dtype):
            experts, parts = list(map(self.expert, range(self.num_experts))), list(self.modules())[1:]
            # The runner must not keep its module alive.
            proxy: Any = weakref.proxy(self)
            activate = functools.partial(type(self)._activate, proxy)
            held = vars(self)[_GROUPED] = children, GroupedRunner(experts, parts, activate, dtype)
        runner: GroupedRunner = held[1]
        return runner

    def _run_grouped(self, inputs: Tensor, picks: Tensor, weights: Tensor) -> Tensor | None:
        if (
            not (inputs.is_cuda and inputs.numel())
            or torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cuda")
        ):
            return None
        return self.grouped_runner(inputs.dtype)(*(each.flatten(0, -2) for each in (inputs, picks, weights)))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # The runner would keep the old tensors on the GPU.
        vars(self).pop(_GROUPED, None)
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop(_GROUPED, None)
        return state

    def _run_picked(self, routing: Routing) -> Tensor:
        """Give [picks, features]. A pick past the last expert, as transformers masks one, gives zeros."""
        _refuse_capture(routing.inputs)
        experts, order = routing.experts.sort(stable=True)
        picked, counts = torch.stack(experts.unique_consecutive(return_counts=True)).tolist()
        inputs = routing.inputs[routing.rows[order]]
        outputs = [
            self.run_expert(index, part) if index < self.num_experts else torch.zeros_like(part)
            for index, part in zip(picked, inputs.split(counts), strict=False)
        ]
        return torch.cat(outputs)[order.argsort()] if outputs else inputs


class ScaledExperts(Experts):
    """In Llama 4 each expert is given every token times its score, which is zero unless it was picked."""

    pickled_as = "scaled experts"

    def routing(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Routing:
        _refuse_capture(hidden_states)
        inputs = hidden_states.flatten(0, -2)
        rows, tokens = inputs.ne(0).any(1).nonzero()[:, 0], len(inputs) // self.num_experts
        return Routing(inputs, rows, rows // tokens, tokens)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The input and the output are both [experts * tokens, features]."""
        inputs = hidden_states.flatten(0, -2)
        own = torch.arange(self.num_experts, device=inputs.device).repeat_interleave(
            len(inputs) // self.num_experts
        )
        picks = own.where(inputs.ne(0).any(1), self.num_experts)[:, None]
        if (grouped := self._run_grouped(inputs, picks, torch.ones_like(picks))) is not None:
            return grouped
        routing = self.routing(hidden_states)
        outputs = self._run_picked(routing)
        return outputs.new_zeros(routing.inputs.shape).index_copy_(0, routing.rows, outputs)

    def run_all(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        parts = hidden_states.flatten(0, -2).chunk(self.num_experts)
        return torch.cat([self.run_expert(index, part) for index, part in enumerate(parts)])

    def _activate(self, widened: Tensor) -> Tensor:
        gate, up = widened.chunk(2, -1)
        activated: Tensor = up * self.get_submodule("act_fn")(gate)
        return activated


class NormedExperts(Experts):
    """Each pick's output passes a norm before the picks are added up, so each runs as a token of its own."""

    pickled_as = "normed experts"
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._run_apart(super().forward, hidden_states, *_picks_and_weights(args, kwargs))

    def run_all(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._run_apart(super().run_all, hidden_states, *_picks_and_weights(args, kwargs))

    def _run_apart(
        self, run: Callable[..., Tensor], inputs: Tensor, picks: Tensor, weights: Tensor
    ) -> Tensor:
        rows, lone_picks = inputs.flatten(0, -2).repeat_interleave(picks.shape[-1], 0), picks.reshape(-1, 1)
        outputs = run(rows, lone_picks, weights.new_ones(lone_picks.shape))
        # A masked pick has given zeros, which any expert's norm leaves as they are.
        normed = self._apply_post_expert_norm(outputs, picks.flatten().clamp(max=self.num_experts - 1))
        return _mixed(normed, weights, inputs)


def kind_of_experts(module: nn.Module) -> type[Experts] | None:
    """Find the class that can take this module's place, if it holds stacked experts and does nothing more."""
    own = vars(module)
    is_scaled = _is_scaled(module)
    is_standard = {"has_gate", "has_bias", "is_transposed"} <= own.keys() and hasattr(module, "_apply_gate")
    if not (is_scaled or is_standard) or "num_experts" not in own:
        return None
    names, is_normed = _projections(module), bool(own.get("has_post_expert_norm"))
    expected = {*names, *(f"{name}_bias" for name in names if own.get("has_bias"))}
    if {name for name, _ in module.named_parameters(recurse=not is_normed)} != expected:
        return None
    if any(module.get_parameter(name).shape[:-2] != (own["num_experts"],) for name in names):
        return None
    return ScaledExperts if is_scaled else NormedExperts if is_normed else Experts


def is_transposed(experts: nn.Module) -> bool:
    """Return whether a stack is or was [experts, inputs, outputs], unlike a linear layer's weight."""
    return bool(getattr(experts, "is_transposed", _is_scaled(experts)))


def stack_of(layer: str) -> str:
    """Give the name of the module of experts, if `layer` is the name of an expert's layer."""
    return ".".join(layer.split(".")[:-2])


def uncapturable_experts(model: nn.Module) -> bool:
    """Return whether the host would have to pick some experts in a step."""
    blocks = {name: module for name, module in model.named_modules() if isinstance(module, Experts)}
    # PEFT's adapter on the stacks hooks each expert only while it is called.
    if any(name.endswith(".base_layer") for name in blocks):
        return True
    return any(each.num_experts > MAX_UNGROUPED_EXPERTS and not each.is_grouped() for each in blocks.values())


def _is_scaled(module: nn.Module) -> bool:
    return isinstance(module, ScaledExperts) or type(module).__name__ == "Llama4TextExperts"


def _projections(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _part(stack: nn.Parameter, index: int, transposed: bool) -> nn.Parameter:
    part = stack.detach()[index]
    return nn.Parameter(part.T if transposed else part, stack.requires_grad)


def _mixed(outputs: Tensor, weights: Tensor, like: Tensor) -> Tensor:
    """Add up the outputs [tokens * k, features] of each token's picks under their weights [tokens, k]."""
    weighted = outputs.view(*weights.shape, like.shape[-1]) * weights[..., None]
    return weighted.sum(-2).to(like.dtype).view(like.shape)


def _picks_and_weights(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each family has its own names for the two."""
    picks, weights = sorted((*args, *kwargs.values()), key=torch.is_floating_point)
    return picks, weights


def _refuse_capture(inputs: Tensor) -> None:
    if inputs.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(NOT_CAPTURED)
