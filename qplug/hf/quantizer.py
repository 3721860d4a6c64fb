"""What the quantizers for transformers and for diffusers have in common."""

from __future__ import annotations

from typing import Any

from qplug.compress.summary import Summary
from qplug.hf.float_layers import FloatLayers
from qplug.hf.saved_layers import SavedLayers


class SharedQuantizer:
    """summary: what was done to a float model that was compressed while it loaded."""

    is_trainable = True
    is_compileable = True
    pre_quantized: bool
    summary: Summary | None = None
    _saved: SavedLayers
    _float: FloatLayers

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # The model keeps its quantizer, and must stay fit for copying and pickling.
        if self.pre_quantized:
            vars(self).pop("_saved").finish(model)
        else:
            self.summary = self._float.summary
            vars(self).pop("_float").finish()
        # That mark would forbid casts, which compressed layers take.
        model.is_quantized = False
        return model
