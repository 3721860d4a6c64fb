"""The entry point of the `sparse` backend."""

import qplug
from qplug_int8.layer_hooks import (
    qplug_finalize_model,
    qplug_load_layer,
    qplug_make_trainable,
    qplug_plan_backend,
    qplug_quantize_layer,
)
from qplug_int8.options import SparseOptions

__all__ = [
    "qplug_describe_backend",
    "qplug_finalize_model",
    "qplug_load_layer",
    "qplug_make_trainable",
    "qplug_plan_backend",
    "qplug_quantize_layer",
]


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend(
        "2:4 pruning, INT8 weights and activations", SparseOptions, statistics=("amax", "hessian")
    )
