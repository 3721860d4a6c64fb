"""Walks a model, calibrates it, and has backends replace its layers."""

import sys
from types import SimpleNamespace

from qplug.layers import foreign_linear, label

# The names by which models that release 0.1 pickled, as `torch.save(model)` does, find their classes.
_PICKLED_NAMES = {
    "adoption": SimpleNamespace(_new_adopted=foreign_linear._new_drop_in),
    "origin": SimpleNamespace(Origin=label.LayerLabel),
}
sys.modules.update({f"{__name__}.{old}": names for old, names in _PICKLED_NAMES.items()})  # type: ignore[misc]
