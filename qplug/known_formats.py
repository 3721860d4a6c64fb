"""The weight formats that other tools have named, which backends, exports and readers all look up here."""

from collections.abc import Mapping

from qplug.weight_format import WeightFormat

E2M1 = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# Each has the name of llama.cpp's type.
KNOWN_FORMATS: Mapping[str, WeightFormat] = {
    "Q4_0": WeightFormat(range(-8, 8), 32),
    "Q4_1": WeightFormat(range(16), 32, minimums=True),
    "Q5_0": WeightFormat(range(-16, 16), 32),
    "Q5_1": WeightFormat(range(32), 32, minimums=True),
    "Q8_0": WeightFormat(range(-128, 128), 32),
    "Q2_K": WeightFormat(range(4), 16, "uint4", minimums=True),
    "Q3_K": WeightFormat(range(-4, 4), 16, "int6"),
    "Q4_K": WeightFormat(range(16), 32, "uint6", minimums=True),
    "Q5_K": WeightFormat(range(32), 32, "uint6", minimums=True),
    "Q6_K": WeightFormat(range(-32, 32), 16, "int8"),
    "IQ4_NL": WeightFormat(_IQ4, 32),
    "IQ4_XS": WeightFormat(_IQ4, 32, "int6"),
    "MXFP4": WeightFormat(E2M1, 32, "power_of_two"),
    "NVFP4": WeightFormat(E2M1, 16, "e4m3"),
}
