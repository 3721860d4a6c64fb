"""The built-in backends of this family. Each is a format, and an entry point names it."""

import qplug
from qplug_weight_only.backend import WeightOnlyBackend

int4 = WeightOnlyBackend(
    "4-bit weights in groups, 16-bit activations", qplug.WeightFormat(range(-8, 8)), True
)
