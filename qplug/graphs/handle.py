"""`qplug.graphed`: a second handle on a model, whose calls are replayed from CUDA graphs."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from qplug.compress.walk import require_module
from qplug.errors import UsageError
from qplug.graphs.forward import GraphedForward

Model = TypeVar("Model", bound=nn.Module)


def graphed(model: Model, max_graphs: int = 8) -> Model:
    """A second handle on `model` whose calls are replayed from CUDA graphs, for inference.

    It has the model's class, layers and weights, so it can take its place, as in
    `pipeline.unet = qplug.graphed(pipeline.unet)`. Calls to `model` itself stay eager.

    The first call with new input shapes or other constant arguments captures a graph, and the `max_graphs`
    most recently used ones are kept. Outputs are copies, which later calls leave alone. A model that has been
    moved, quantized or given an adapter or a hook is captured again. Off the GPU it warns, and runs eagerly.
    """
    require_module(model)
    if max_graphs < 1:
        raise UsageError(f"max_graphs must be 1 or more, not {max_graphs}")
    # A wrapper module would fail the `isinstance` checks of pipelines, and rename the `state_dict()` keys.
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    if isinstance(vars(twin).get("forward"), GraphedForward):
        del twin.forward
    forward = GraphedForward(twin, twin.forward, max_graphs)
    vars(twin).update(forward=forward, _apply=forward.apply_to_model)
    return twin
