"""`qplug.graphed`: a second handle on a model, whose calls are replayed from CUDA graphs."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from torch import nn

from qplug.compress.walk import require_module
from qplug.errors import UsageError
from qplug.graphs.forward import GraphedForward
from qplug.graphs.generation import GraphedGenerate
from qplug.graphs.shallow_twin import shallow_twin

Model = TypeVar("Model", bound=nn.Module)


def graphed(model: Model, max_graphs: int = 8) -> Model:
    """A second handle on `model` whose calls are replayed from CUDA graphs, for inference.

    It has the model's class, layers and weights, so it can take its place, as in
    `pipeline.unet = qplug.graphed(pipeline.unet)`. Calls to `model` itself stay eager.

    The first call with new input shapes or other constant arguments captures a graph, and the `max_graphs`
    most recently used ones are kept. Outputs are copies, which later calls leave alone. A model that has been
    moved, quantized or given an adapter or a hook is captured again. Off the GPU it warns, and runs eagerly.

    A capture runs the model's Python code twice, and fails for a model that reads a value back from the GPU.
    All graphs share their working memory, and see a float weight that is changed in place. Padded or packed
    batches get a graph of their own, and a switch between those and plain ones costs one extra replay. So a
    call to a transformers text model waits for its replay, to check that the graph had the right mask.

    A language model's `generate` takes and returns what it did, and replays each step as one graph. Where it
    cannot, it says why in one warning. The handle keeps the cache and the graph of its last batch size until
    `generate.release()`. With `return_dict_in_generate=True` the result has a copy, as a `DynamicCache`.
    """
    require_module(model)
    if max_graphs < 1:
        raise UsageError(f"max_graphs must be 1 or more, not {max_graphs}")
    # A wrapper module would fail the `isinstance` checks of pipelines, and rename the `state_dict()` keys.
    twin: Model = shallow_twin(model)
    if isinstance(vars(twin).get("forward"), GraphedForward):
        del twin.forward, twin._apply
    if isinstance(earlier := vars(twin).get("generate"), GraphedGenerate):
        del twin.generate
        vars(twin).update(earlier.own)
    own: dict[str, Any] = {name: vars(twin)[name] for name in ("forward", "generate") if name in vars(twin)}
    forward = GraphedForward(twin, twin.forward, max_graphs)
    vars(twin).update(forward=forward, _apply=forward.apply_to_model)
    if hasattr(twin, "generate"):
        vars(twin).update(generate=GraphedGenerate(twin, own), _apply=functools.partial(_apply, twin))
    return twin


def _apply(twin: Any, *args: Any, **kwargs: Any) -> Any:
    """Serves `.to()` and its like. The cache and its graph would keep the old tensors on the GPU."""
    twin.generate.release()
    return twin.forward.apply_to_model(*args, **kwargs)
