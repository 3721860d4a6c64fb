"""Several of a pipeline's models as one, so that a variant compresses them together."""

from __future__ import annotations

import copy
import operator
from typing import Any

from torch import nn

from qplug.inputs.batches import Call


class Components(nn.ModuleDict):
    """Models by their names in a pipeline. A checkpoint of the pipeline has the first as its model."""

    def forward(self, **calls: Call) -> dict[str, Any]:
        """Makes each call, `(args, kwargs)`, to what its name says: "text_encoder", or "vae.decode"."""
        return {
            name: operator.attrgetter(name)(self)(*args, **kwargs) for name, (args, kwargs) in calls.items()
        }


def with_model(pipeline: Any, model: nn.Module) -> Any:
    """A shallow copy of the pipeline, with these components or this denoiser in the place of its own."""
    denoiser = "unet" if getattr(pipeline, "unet", None) is not None else "transformer"
    changed = copy.copy(pipeline)
    for name, part in model.items() if isinstance(model, Components) else [(denoiser, model)]:
        setattr(changed, name, part)
    return changed
