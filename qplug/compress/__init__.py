"""Walks a model, calibrates it, and has backends replace its layers."""

import sys
from types import SimpleNamespace

from qplug.layers import foreign_linear, label

# Old pickles hold these names, whose modules are gone.
_PICKLED_NAMES = {
    "adoption": SimpleNamespace(_new_adopted=foreign_linear._new_drop_in),
    "origin": SimpleNamespace(Origin=label.LayerLabel),
}
sys.modules.update({f"{__name__}.{old}": names for old, names in _PICKLED_NAMES.items()})  # type: ignore[misc]
